"""How a gateway reaches the lead."""

from contextlib import suppress
from pathlib import Path

import aiohttp

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.client.elected_link import ElectedLink
from stoker_fleet.control import GatewaySpec
from stoker_fleet.gateway_notice import read_notice


def lead_link(spec: GatewaySpec, session: aiohttp.ClientSession) -> AgentLink:
    def urls() -> dict[str, str]:
        """The agent's notice also has the nodes that joined since this gateway started."""
        with suppress(StokerError):
            if notice := read_notice(Path(spec.directory)):
                return notice.nodes
        return spec.nodes

    lead_id = spec.lead or next(iter(spec.nodes))
    return ElectedLink(urls, lead_id, session) if spec.elects else AgentLink(lead_id, spec.nodes[lead_id], session)
