"""Reads and cancels requests, through the agents that run gateways."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import CALL_TIMEOUT_S, AgentLink, UnreachableError
from stoker_fleet.client.agents import Agents, each, listed, operator_name
from stoker_fleet.control import READ_PREFIX
from stoker_fleet.state import State
from stoker_fleet.tracing import RequestCancel, RequestRecord, RequestsQuery, TransferPath, selected
from stoker_fleet.trial import TRIAL_PATIENCE_S, Trial, TrialDelta

REQUESTS_PATH = f"{READ_PREFIX}requests"
TRANSFERS_PATH = f"{READ_PREFIX}transfers"
CANCEL_PATH = "/v1/requests/cancel"
TRIAL_PATH = "/v1/trial"

Item = TypeVar("Item")


class RequestClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def find(self, query: RequestsQuery) -> list[RequestRecord]:
        return (await self.find_with_gaps(query))[0]

    async def find_with_gaps(self, query: RequestsQuery) -> tuple[list[RequestRecord], list[StokerError]]:
        """Also why each gateway that is missing from them is."""
        records, gaps = await self._gather(REQUESTS_PATH, query, list[RequestRecord])
        return selected(records, query), gaps

    async def transfers(self) -> list[TransferPath]:
        return (await self.transfers_with_gaps())[0]

    async def transfers_with_gaps(self) -> tuple[list[TransferPath], list[StokerError]]:
        paths, gaps = await self._gather(TRANSFERS_PATH, None, list[TransferPath])
        return by_pair(paths), gaps

    async def cancel(self, request: RequestRecord) -> None:
        await self._agents.links[request.node].post(CANCEL_PATH, RequestCancel(request.key, operator_name()))

    async def try_prompt(self, trial: Trial) -> AsyncGenerator[TrialDelta, None]:
        """Closing the generator stops the work."""
        stream = self._best_gateway().lines(TRIAL_PATH, trial, TrialDelta, TRIAL_PATIENCE_S + CALL_TIMEOUT_S)
        async with aclosing(stream) as deltas:
            async for delta in deltas:
                if delta.error:
                    raise StokerError(delta.error)
                yield delta
                if delta.finish_reason:
                    return
        raise StokerError("the answer was cut off: its gateway or that node's agent has stopped")

    def _gateways(self) -> list[AgentLink]:
        if links := self._agents.with_gateways:
            return links
        raise StokerError("the fleet has no gateway")

    def _best_gateway(self) -> AgentLink:
        def is_ready(link: AgentLink) -> bool:
            gateway = link.status.gateway if link.status and not link.error else None
            return gateway is not None and gateway.state is State.READY

        return max(self._gateways(), key=is_ready)

    async def _gather(
        self, path: str, body: object, answer_type: type[list[Item]]
    ) -> tuple[list[Item], list[StokerError]]:
        """An agent that is known to be away would hold up every answer, so it is asked only if all are."""
        links = self._gateways()
        asked = [link for link in links if not link.error] or links
        answers, failures = await each(link.ask(path, body, answer_type) for link in asked)
        away = (link for link in links if link not in asked)
        failures += [UnreachableError(f"cannot reach {link.node_id} at {link.url}: {link.error}") for link in away]
        if not answers:
            raise StokerError(f"no gateway answers: {listed(failures)}")
        return [item for answer in answers for item in answer], failures


def by_pair(paths: list[TransferPath]) -> list[TransferPath]:
    """Several gateways may know one path."""
    pairs: dict[tuple[str, str], list[TransferPath]] = defaultdict(list)
    for path in paths:
        pairs[path.sender, path.receiver].append(path)
    return [same[0] if len(same) == 1 else TransferPath.merged(*pair, same) for pair, same in pairs.items()]
