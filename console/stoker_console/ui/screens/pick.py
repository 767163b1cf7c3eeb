"""Pick one name from a list. Nothing changes yet."""

from collections.abc import Mapping
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Vertical

from stoker_console.ui.drawing.lines import Line, text, window, wrapped
from stoker_console.ui.drawing.palette import MUTED, STRONG
from stoker_console.ui.screens.confirm import option_line
from stoker_console.ui.screens.dialog import Dialog
from stoker_console.ui.widgets.lines import LinesView

_SHOWN_ROWS = 12


class PickDialog(Dialog[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", id="pick.previous"),
        Binding("down,j", "move(1)", id="pick.next"),
        Binding("pageup", f"move({-_SHOWN_ROWS})", id="pick.page_up"),
        Binding("pagedown", f"move({_SHOWN_ROWS})", id="pick.page_down"),
        Binding("enter", "answer(True)", id="pick.choose"),
        Binding("escape,q", "answer(False)", id="pick.close"),
    ]

    def __init__(self, title: str, question: str, options: Mapping[str, Line], enter: str = "enter previews") -> None:
        self._body = LinesView()
        super().__init__(Vertical(self._body), title, f"↑↓ choose · {enter} · esc cancels")
        self._question, self._options = question, list(options.items())
        self._index = 0

    def draw(self, width: int) -> None:
        shown = window(len(self._options), self._index, _SHOWN_ROWS)
        lines = [*wrapped(self._question, width, STRONG)[:2], []]
        lines += [option_line(self._options[index][1], index == self._index, width) for index in shown]
        if len(shown) < len(self._options):
            lines.append(text(f"  {self._index + 1} of {len(self._options)}", MUTED))
        self._body.show(lines)

    def action_move(self, rows: int) -> None:
        self._index = max(0, min(self._index + rows, len(self._options) - 1))
        self.redraw()

    def action_answer(self, chosen: bool) -> None:
        if self.is_active:
            self.dismiss(self._options[self._index][0] if chosen else None)
