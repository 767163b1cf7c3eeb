"""Reads and steers the async queue, which the lead keeps."""

from msgspec.structs import replace

from stoker_fleet.client.agents import Agents, operator_name
from stoker_fleet.queue import BATCHES_PATH, CHANGE_PATH, BatchesQuery, BatchSummary, QueueChange

_TIMEOUT_S = 30.0  # a large batch may be on its way to the disk


class QueueClient:
    def __init__(self, agents: Agents) -> None:
        self._agents = agents

    async def batches(self, query: BatchesQuery) -> list[BatchSummary]:
        return await self._agents.lead.ask(BATCHES_PATH, query, list[BatchSummary], _TIMEOUT_S)

    async def change(self, change: QueueChange) -> None:
        await self._agents.lead.post(CHANGE_PATH, replace(change, actor=operator_name()), _TIMEOUT_S)
