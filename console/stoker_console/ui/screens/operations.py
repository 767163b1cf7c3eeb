"""Who changed the fleet and why, and the steps of one operation as they happen."""

import math
from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.lead import elapsed_s, operations_of
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.history import history_body
from stoker_console.ui.panels.operation import operation_lines
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_core.errors import StokerError
from stoker_fleet.operation import Operation, OperationState

_KEPT_OPERATIONS = 200


class OperationsScreen(ListScreen[int]):
    TAB = "Operations"
    ALIASES = ("ops", "changes")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,d", "describe", "all steps", tooltip="the operation in full", id="operation.details"),
        Binding("X", "change_course", "cancel it", tooltip="cancel it", id="operation.cancel"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._known: dict[int, Operation] = {}  # newest first; a view holds only the last few
        self._shown: list[Operation] = []
        self.listing = self._listing = Listing[Operation](
            lambda operation: operation.id,
            _words,
            {
                "state": lambda operation: (operation.ended_at is not None, operation.state is OperationState.DONE),
                "took": lambda operation: -elapsed_s(operation, self.desk.fleet.view.at),
                "actor": lambda operation: operation.actor,
            },
        )

    def reveal(self, subject: str) -> None:
        number = subject.removeprefix("#")
        if number.isascii() and number.isdecimal() and len(number) < 20:
            self.selected = int(number)

    def text_to_copy(self) -> str | None:
        return None if self.selected is None else str(self.selected)

    def select(self, operation: Operation) -> None:
        """It may be too new for the view."""
        self._known.setdefault(operation.id, operation)
        self.selected = operation.id

    def on_screen_resume(self) -> None:
        self.run_worker(self._read_history())

    def row_keys(self) -> list[int]:
        known = self._known | {operation.id: operation for operation in operations_of(self.desk.fleet.view)}
        self._known = {number: known[number] for number in sorted(known, reverse=True)[:_KEPT_OPERATIONS]}
        # A replay may step back to before an operation began.
        now = self.desk.fleet.view.at if self.desk.session.replay else math.inf
        self._shown = self._listing.arrange(each for each in self._known.values() if each.started_at <= now)
        return [operation.id for operation in self._shown]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        marked = [at for at, operation in enumerate(self._shown) if self._listing.is_marked(operation)]
        return history_body(self.desk.fleet.view, self._shown, index, marked, width, height)

    def action_describe(self) -> None:
        if opened := self._known.get(self.selected or 0):
            page = Page("Operation", lambda width: operation_lines(self._known.get(opened.id, opened), width))
            self.app.push_screen(page)

    def action_change_course(self) -> None:
        if operation := self._known.get(self.selected or 0):
            self.desk.controls.cancel(operation)

    async def _read_history(self) -> None:
        try:
            history = await self.desk.source.history(_KEPT_OPERATIONS)
        except StokerError:  # the ticker says that the lead is down, and the view still has the last few
            return
        self._known |= {operation.id: operation for operation in history}
        self.draw()


def _words(operation: Operation) -> str:
    parts = (operation.change.kind, operation.state, operation.actor, operation.summary, operation.reason)
    return " ".join(filter(None, (f"#{operation.id}", *parts, operation.cause)))
