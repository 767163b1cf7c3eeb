"""Who changed the fleet and why, and the steps of one operation as they happen."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.figures.lead import operations_of
from stoker_console.ui.panels.history import history_body
from stoker_console.ui.panels.operation import operation_lines
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_console.ui.screens.page import Page
from stoker_core.errors import StokerError
from stoker_fleet.operation import Operation

_KEPT_OPERATIONS = 200


class OperationsScreen(ListScreen[int]):
    TAB = "Operations"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,d", "describe", "all steps", tooltip="the operation in full", id="operation.details"),
        Binding("X", "change_course", "cancel it", tooltip="cancel it", id="operation.cancel"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self._known: dict[int, Operation] = {}  # newest first; a view holds only the last few

    def select(self, operation: Operation) -> None:
        """It may be too new for the view."""
        self._known.setdefault(operation.id, operation)
        self.selected = operation.id

    def on_screen_resume(self) -> None:
        self.run_worker(self._read_history())

    def row_keys(self) -> list[int]:
        known = self._known | {operation.id: operation for operation in operations_of(self.desk.fleet.view)}
        self._known = {number: known[number] for number in sorted(known, reverse=True)[:_KEPT_OPERATIONS]}
        return list(self._known)

    def body(self, index: int, width: int, height: int) -> list[Line]:
        return history_body(self.desk.fleet.view, list(self._known.values()), index, width, height)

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
