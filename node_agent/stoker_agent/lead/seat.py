"""Opens the lead's records, and shows in its node's status how that went."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from aiohttp import web

from stoker_agent.duty import Post
from stoker_agent.lead.election import Term
from stoker_agent.lead.lead import Lead
from stoker_agent.lead.ledger import Ledger
from stoker_agent.lead.routes import lead_routes, refusing_routes
from stoker_core.errors import StokerError
from stoker_fleet.operation import AutopilotMode, LeadStatus


@contextmanager
def seated(
    post: Post, open_records: Callable[[], AbstractContextManager[Ledger]], term: Term | None = None
) -> Iterator[tuple[Lead | None, list[web.RouteDef]]]:
    """Records that cannot be read cost the fleet its operations, and not this node its workers."""
    node, lead = post.node, None
    with ExitStack() as stack:
        try:
            lead = Lead(post.client, stack.enter_context(open_records()), node.announce, node.store.journal, term)
            node.lead_status, routes = lead.status, lead_routes(lead)
        except StokerError as error:
            refusal = f"{node.id} runs no operations: {error}"
            status = LeadStatus(AutopilotMode.OFF, [], [], str(error))
            node.lead_status, routes = lambda: status, refusing_routes(refusal)
            node.store.journal(node.id, refusal)
        yield lead, routes
