"""Reads what the agents have recorded."""

from stoker_fleet.agents import Agents
from stoker_fleet.timeline import TimelineEntry


class Past:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def timeline(self, since: float, until: float) -> list[TimelineEntry]:
        raise NotImplementedError
