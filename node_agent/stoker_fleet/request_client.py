"""Reads and cancels requests, through the agents that run gateways."""

from collections.abc import AsyncIterator

from stoker_fleet.agents import Agents
from stoker_fleet.tracing import RequestRecord, RequestsQuery
from stoker_fleet.trial import Trial, TrialDelta


class RequestClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def find(self, query: RequestsQuery) -> list[RequestRecord]:
        raise NotImplementedError

    async def cancel(self, request: RequestRecord) -> None:
        raise NotImplementedError

    def try_prompt(self, trial: Trial) -> AsyncIterator[TrialDelta]:
        raise NotImplementedError
