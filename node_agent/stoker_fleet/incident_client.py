"""Reads and triages incidents."""

from stoker_fleet.agents import Agents
from stoker_fleet.incident import Incident, IncidentsQuery, Triage


class IncidentClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def find(self, query: IncidentsQuery) -> list[Incident]:
        raise NotImplementedError

    async def triage(self, triage: Triage) -> None:
        raise NotImplementedError

    async def send_test_page(self) -> list[str]:
        raise NotImplementedError
