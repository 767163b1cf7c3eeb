"""Health is progress: a step that stands still is a stall, however well the listener answers."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STALL_AFTER_S = 7.0
_TICK_S = 1.0


class Watchdog:
    """It counts its own ticks, not the clock, so that a process which was frozen and thawed is not blamed."""

    def __init__(self, progress: Callable[[], int], on_change: Callable[[], None]) -> None:
        self._progress = progress
        self._on_change = on_change
        self._stepping = asyncio.Event()
        self._steps = 0
        self._still_s = 0.0

    @property
    def stalled_s(self) -> float | None:
        return self._still_s if self._still_s >= STALL_AFTER_S else None

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around whatever needs progress to be made. Several may overlap."""
        self._steps += 1
        self._stepping.set()
        yield
        self._steps -= 1
        if not self._steps:
            self._stepping.clear()
        self._set_still(0.0)

    async def run(self) -> None:
        while await self._stepping.wait():
            before = self._progress()
            await asyncio.sleep(_TICK_S)
            still = self._stepping.is_set() and self._progress() == before
            self._set_still(self._still_s + _TICK_S if still else 0.0)

    def _set_still(self, still_s: float) -> None:
        was_stalled = self.stalled_s is not None
        self._still_s = still_s
        if was_stalled != (self.stalled_s is not None):
            self._on_change()
