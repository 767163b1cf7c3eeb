"""Speculation, with the draft length."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.speculation import Row, speculation_body
from stoker_console.ui.screens.base import Desk, ListScreen
from stoker_fleet.speculation import speculating


class SpeculationScreen(ListScreen[str]):
    TAB = "Speculation"
    ALIASES = ("drafts",)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("L", "change_length", "draft length", tooltip="set how far the model drafts", id="speculation.length"),
    ]

    def __init__(self, desk: Desk) -> None:
        super().__init__(desk)
        self.listing = self._listing = Listing[Row](
            lambda row: row[0].id,
            lambda row: f"{row[0].id} {row[0].model} {row[0].role} {row[1].proposer}",
            {
                "drafted": lambda row: -row[1].drafted_tokens,
                "gain": lambda row: row[1].net_gain or 1.0,
                "worker": lambda row: row[0].id,
            },
        )
        self._rows: list[Row] = []

    def reveal(self, subject: str) -> None:
        self.selected = subject

    def text_to_copy(self) -> str | None:
        return self.selected

    def row_keys(self) -> list[str]:
        self._rows = self._listing.arrange(speculating(self.desk.fleet.view))
        return [worker.id for worker, _ in self._rows]

    def body(self, index: int, width: int, height: int) -> list[Line]:
        marked = [at for at, row in enumerate(self._rows) if self._listing.is_marked(row)]
        return speculation_body(self.desk.fleet.view, self._rows, index, marked, width, height)

    def supports(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "change_length" or not any(w.external for w, _ in self._rows if w.id == self.selected)

    def action_change_length(self) -> None:
        if model := next((worker.model for worker, _ in self._rows if worker.id == self.selected), None):
            self.desk.controls.change_draft_length(model)
