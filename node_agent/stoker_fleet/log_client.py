"""Reads logs across nodes."""

from stoker_fleet.agents import Agents
from stoker_fleet.logs import LogPage, LogQuery


class LogClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def read(self, query: LogQuery) -> LogPage:
        raise NotImplementedError
