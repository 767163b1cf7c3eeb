"""Drives a `TimeTravel` off the key handler, one call at a time."""

import asyncio
from collections.abc import Awaitable, Callable

from textual.app import App
from textual.notifications import SeverityLevel

from stoker_console.ui.time_travel import TimeTravel
from stoker_core.errors import StokerError

_MOST_WAITING_CALLS = 4


class Replayer:
    def __init__(
        self,
        app: App[None],
        travel: TimeTravel,
        on_change: Callable[[], None],
        tell: Callable[[str, SeverityLevel], None],
    ) -> None:
        self.travel = travel
        self._app, self._on_change, self._tell = app, on_change, tell
        self._turn = asyncio.Lock()
        self._calls = 0
        self._owed_s = 0.0  # steps pressed during a call are taken as one

    def go_to(self, when: str) -> None:
        self._start(lambda: self.travel.go_to(when), "Cannot replay")

    def step(self, seconds: float) -> None:
        """A step back from the present begins a replay."""

        async def take() -> None:
            owed_s, self._owed_s = self._owed_s, 0.0
            if self.travel.state and owed_s:
                await self.travel.step(owed_s)
            elif owed_s < 0:
                await self.travel.go_to(f"{owed_s:.0f}s")

        if self._owed_s or self._start(take, "Cannot step"):
            self._owed_s += seconds

    def tick(self) -> None:
        if not self._calls and self.travel.state:
            self._start(self.travel.tick, "Cannot play")

    def toggle_playing(self) -> None:
        self._in_turn(self.travel.toggle_playing, "Cannot play")

    def leave(self) -> None:
        self._in_turn(lambda: self.travel.leave() if self.travel.state else None, "Cannot go live")

    def export(self, file: str) -> None:
        async def write() -> None:
            self._tell(await self.travel.export(file), "information")

        if self._start(write, "Cannot export"):
            self._tell("Exporting…", "information")

    def _in_turn(self, call: Callable[[], None], failed: str) -> None:
        async def run() -> None:
            call()

        self._start(run, failed)

    def _start(self, call: Callable[[], Awaitable[None]], failed: str) -> bool:
        async def run() -> None:
            try:
                async with self._turn:
                    await call()
            except StokerError as error:
                self._tell(f"{failed}: {error}", "error")
            finally:
                self._calls -= 1
            self._on_change()

        if self._calls >= _MOST_WAITING_CALLS:
            self._tell("The recorder has yet to answer", "warning")
            return False
        self._calls += 1
        self._app.run_worker(run)  # type: ignore[arg-type]  # it takes an async function too
        return True
