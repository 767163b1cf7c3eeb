"""An answer that a screen keeps fresh while it is shown, without ever waiting for it."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from textual.worker import Worker

from stoker_console.ui.screens.base import FleetScreen
from stoker_core.errors import StokerError

Answer = TypeVar("Answer")


class Polled(Generic[Answer]):
    """It asks once for each new view of the fleet, so it stands still while the screen is frozen."""

    def __init__(self, screen: FleetScreen) -> None:
        self._screen = screen
        self.value: Answer | None = None  # the last good answer to this question
        self.error: str | None = None  # of the last try
        self._question: Hashable = None
        self._worker: Worker[None] | None = None
        self._asked_at = self._answered_at = 0.0  # by the view's clock
        self._asked_for: object = None

    @property
    def age_s(self) -> float:
        return self._screen.desk.fleet.view.at - self._answered_at

    def keep_fresh(self, question: Hashable, ask: Callable[[], Awaitable[Answer]], every_s: float = 0.0) -> None:
        """Call it from `draw`. In a replay there is nobody to ask, so there is no value."""
        screen, fleet = self._screen, self._screen.desk.fleet
        replaying = screen.desk.session.replay is not None
        if question != self._question:
            self._question, self._asked_for, self.value, self.error = question, None, None, None
            if self._worker:
                self._worker.cancel()
        elif (self._worker and not self._worker.is_finished) or 0 <= fleet.view.at - self._asked_at < every_s:
            return
        if replaying or self._asked_for is fleet or not screen.is_current:
            return

        async def fetch() -> None:
            before = self.value is None, self.error
            try:
                self.value, self.error, self._answered_at = await ask(), None, fleet.view.at
            except StokerError as error:
                self.error = str(error)
            if not every_s or before != (self.value is None, self.error):  # else the next view is soon enough
                screen.redraw()

        self._asked_for, self._asked_at = fleet, fleet.view.at
        self._worker = screen.run_worker(fetch)
