"""Takes items from the lead while there is room for them, runs them, and returns their outcomes."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from stoker_core.errors import StokerError
from stoker_fleet.queue_wire import CARRIED_BYTES, LEASE_S, MAX_HELD_ITEMS, Grant, LeasedItem, Origin, Outcome, Pull

log = logging.getLogger(__name__)

_SPACING_S = 0.05  # between pulls, each of which costs the lead a write to its disk
_IDLE_S = 0.25
_RENEW_S = LEASE_S / 10  # also how long a cancelled item may run on
_AFTER_FAILURE_S = 0.5


class _Running(NamedTuple):
    model: str
    task: asyncio.Task[None]


class Puller:
    """One pull is under way at a time. While the lead is away, items run on and their outcomes wait."""

    def __init__(
        self,
        gateway_id: str,
        ask_lead: Callable[[Pull], Awaitable[Grant]],
        room: Callable[[], dict[str, int]],
        run_item: Callable[[Origin, LeasedItem], Awaitable[Outcome]],
    ) -> None:
        """`room` says how many items it should hold, for each model that has any waiting. `run_item` never fails."""
        self._gateway_id, self._ask_lead, self._room, self._run_item = gateway_id, ask_lead, room, run_item
        self._running: dict[int, _Running] = {}  # by lease, as are the outcomes
        self._outcomes: dict[int, Outcome] = {}
        self._ended = asyncio.Event()
        self._missed_grant = False
        self.error: str | None = None

    @property
    def held(self) -> int:
        return len(self._running) + len(self._outcomes)

    async def run(self) -> None:
        now_s, pulled_s = asyncio.get_running_loop().time, 0.0
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._ended.clear()
                wanted = self._wanted()
                if wanted or self._outcomes or (self._running and now_s() - pulled_s >= _RENEW_S):
                    pulled_s = now_s()
                    await self._pull(wanted, tasks)
                    await asyncio.sleep(_AFTER_FAILURE_S if self.error else _SPACING_S)
                elif not self._running:
                    self.error = None
                with suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_S):
                        await self._ended.wait()

    def _wanted(self) -> dict[str, int]:
        running, left, wanted = Counter(each.model for each in self._running.values()), MAX_HELD_ITEMS - self.held, {}
        for model, room in self._room().items():
            if (count := min(room - running[model], left)) > 0:
                wanted[model], left = count, left - count
        return wanted

    async def _pull(self, wanted: dict[str, int], tasks: asyncio.TaskGroup) -> None:
        sent, carried_bytes, kept = [], 0, []
        for outcome in self._outcomes.values():
            if carried_bytes < CARRIED_BYTES:
                sent.append(outcome)
                carried_bytes += len(outcome.content)
            else:
                kept.append(outcome.lease)
        try:
            pull = Pull(self._gateway_id, sent, [*self._running, *kept], wanted, self._missed_grant)
            grant = await self._ask_lead(pull)
        except StokerError as error:
            if self.error is None:
                log.warning("cannot pull queued work: %s", error)
            self.error, self._missed_grant = str(error), True
            return
        self.error, self._missed_grant = None, False
        for lease in [*(outcome.lease for outcome in sent), *grant.revoked]:
            self._outcomes.pop(lease, None)
            if running := self._running.pop(lease, None):
                running.task.cancel()
        for item in grant.items:
            origin = grant.origins[item.batch]
            self._running[item.lease] = _Running(origin.model, tasks.create_task(self._see_through(origin, item)))

    async def _see_through(self, origin: Origin, item: LeasedItem) -> None:
        outcome = await self._run_item(origin, item)
        if self._running.pop(item.lease, None):
            self._outcomes[item.lease] = outcome
            self._ended.set()
