"""Whether a model's draft goes with the weights that workers are to load, and what it takes beside them."""

from collections.abc import Sequence
from contextlib import suppress

from stoker_agent.lead.crew import Crew
from stoker_agent.lead.fit import Drafted
from stoker_agent.lead.placing import Wanted
from stoker_agent.lead.proposal import served_by
from stoker_core.errors import StokerError
from stoker_core.parallel.draft_needs import NO_DRAFT, DraftNeeds
from stoker_core.parallel.layout import Layout
from stoker_core.speculation.settings import NGRAM
from stoker_fleet.sizes import about_size
from stoker_fleet.speculation import DRAFT_FIT_PATH, DraftFit, DraftQuery
from stoker_fleet.state import WorkerStatus

_MOST_NODES_ASKED = 2


async def ask_draft_needs(crew: Crew, model: str, wanted: Wanted, workers: Sequence[WorkerStatus]) -> DraftNeeds | None:
    """For the widest of `workers`. None if no node can tell. Raises `StokerError` if draft and weights do not match."""
    if not any(each.name == model and each.speculate not in (None, NGRAM) for each in crew.config.models):
        return NO_DRAFT
    reports = [worker.report for worker in workers if worker.report]
    layout = max((report.layout or Layout() for report in reports), key=lambda each: each.ranks, default=Layout())
    on_gpus = any(report.device not in (None, "cpu") for report in reports)
    query, silent = DraftQuery(model, wanted.source, wanted.version_id, layout, on_gpus), crew.silent_nodes()
    nodes = dict.fromkeys(worker.node for worker in (*workers[:1], *crew.workers(model)) if worker.node not in silent)
    for node_id in list(nodes)[:_MOST_NODES_ASKED]:
        found = DraftFit()
        with suppress(StokerError):  # the workers check again as they load
            found = await crew.client.link(node_id).ask(DRAFT_FIT_PATH, query, DraftFit)
        if found.misfit:
            raise StokerError(found.misfit)
        if found.needs:
            return found.needs
    return None


async def serving_draft(crew: Crew, model: str) -> Drafted:
    """For a change that keeps the model's draft. It is never refused here, since it may be the way out of trouble."""
    draft = None
    with suppress(StokerError):
        draft = await ask_draft_needs(crew, model, served_by(crew, model), crew.workers(model))
    return Drafted(draft, draft)


def draft_effects(needs: DraftNeeds | None) -> list[str]:
    if needs is None:
        return ["Its draft could not be read in advance, so it is neither checked nor counted here"]
    if needs == NO_DRAFT:
        return []
    return [
        f"On each worker, its draft takes {about_size(needs.fixed_bytes)} more, and {needs.kv_share:.1%} of the KV pool"
    ]


def require_no_overlap(crew: Crew, worker_id: str, model: str) -> None:
    overlaps = any(each.id == worker_id and each.overlap for node in crew.config.nodes for each in node.workers)
    if overlaps and any(each.name == model and each.speculate for each in crew.config.models):
        raise StokerError(f"{worker_id} has overlap = true, which does not go with speculate, which {model} has")
