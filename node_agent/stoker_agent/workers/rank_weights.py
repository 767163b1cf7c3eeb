"""Before a worker that spans hosts starts, the stores of its other hosts fetch what its ranks there will load."""

import aiohttp
from msgspec import Struct

from stoker_core.errors import StokerError
from stoker_core.launch import Span
from stoker_core.report import Progress
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.stored import Version

RANK_WEIGHTS_PATH = "/v1/ranks/weights"
_ASK_WAIT_S = 10.0


class RankWeights(Struct, frozen=True):
    worker: str
    model: str
    version: Version | None  # None while the worker is to find it out from its source


class Awaited(Struct, frozen=True):
    progress: Progress | None = None  # None once there is nothing to wait for


async def awaited_on(span: Span, query: RankWeights, session: aiohttp.ClientSession) -> Progress | None:
    """An agent that is silent or older is not waited for: its ranks read the source, or the worker says what failed."""
    try:
        link = AgentLink(span.node, span.agent_url, session)
        return (await link.ask(RANK_WEIGHTS_PATH, query, Awaited, _ASK_WAIT_S)).progress
    except StokerError:
        return None
