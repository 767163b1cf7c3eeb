"""A dialog of scrolling text."""

from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.screens.dialog import Dialog
from stoker_console.ui.widgets.lines import LinesView

_WIDEST_COLUMNS = 110
_REFRESH_S = 1.0


class Page(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,enter", "dismiss", id="page.close"),
        Binding("k", "scroll_text(-1)", id="page.up"),
        Binding("j", "scroll_text(1)", id="page.down"),
        Binding("g", "scroll_text(-1000000)", id="page.top"),
        Binding("G", "scroll_text(1000000)", id="page.bottom"),
    ]

    def __init__(self, title: str, lines: Callable[[int], list[Line]], widest_columns: int = _WIDEST_COLUMNS) -> None:
        """`lines` takes the width of the text."""
        self._lines = lines
        self._text = LinesView()
        super().__init__(VerticalScroll(self._text), title, "↑↓ scroll · esc closes", widest_columns)

    def on_mount(self) -> None:
        self.set_interval(_REFRESH_S, self.redraw)

    def draw(self, width: int) -> None:
        self._text.show(self._lines(width - 1))  # less the scrollbar

    def action_scroll_text(self, rows: int) -> None:
        self._frame.scroll_relative(y=rows, animate=False)
        # A scroll during the page's first layout can move the scrollbar and leave the text where it was.
        self._frame.call_after_refresh(self.refresh, layout=True)
