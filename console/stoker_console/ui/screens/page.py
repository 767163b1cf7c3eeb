"""A dialog of scrolling text."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.widgets.lines import LinesView

_WIDEST_COLUMNS = 110
_FRAME_COLUMNS = 7  # border, padding and scrollbar


class Page(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,enter", "dismiss", id="page.close"),
        Binding("k", "scroll_text(-1)", id="page.up"),
        Binding("j", "scroll_text(1)", id="page.down"),
    ]

    def __init__(self, title: str, draw: Callable[[int], list[Line]], widest_columns: int = _WIDEST_COLUMNS) -> None:
        """`draw` takes the width of the text."""
        super().__init__()
        self._draw = draw
        self._widest_columns = widest_columns
        self._text = LinesView()
        self._frame = VerticalScroll(self._text, classes="dialog")
        self._frame.border_title = title
        self._frame.border_subtitle = "esc closes"

    def compose(self) -> ComposeResult:
        yield self._frame

    def on_mount(self) -> None:
        self.on_resize()

    def on_resize(self) -> None:
        width = min(self.app.size.width, self._widest_columns)
        self._frame.styles.width = width
        self._text.show(self._draw(max(width - _FRAME_COLUMNS, 20)))

    def action_scroll_text(self, rows: int) -> None:
        self._frame.scroll_relative(y=rows, animate=False)
