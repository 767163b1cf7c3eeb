"""A framed dialog over the open screen."""

from typing import TypeVar

from textual.app import ComposeResult
from textual.content import Content
from textual.screen import ModalScreen
from textual.widget import Widget

from stoker_console.formatting import plain

Answer = TypeVar("Answer")

_FRAME_COLUMNS = 6  # border and padding
_NARROWEST_TEXT_COLUMNS = 20


class Dialog(ModalScreen[Answer]):
    """It may hide the header, so its title repeats the app's `sub_title`."""

    def __init__(self, frame: Widget, title: str, hints: str, widest_columns: int = 76) -> None:
        super().__init__()
        self._frame = frame
        self._heading = title
        self._widest_columns = widest_columns
        frame.add_class("dialog")
        frame.border_subtitle = hints

    def draw(self, width: int) -> None:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield self._frame

    def on_mount(self) -> None:
        self.watch(self.app, "sub_title", self._show_title)
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def _show_title(self, labels: str) -> None:
        self._frame.border_title = Content(plain(" · ".join(filter(None, (self._heading, labels)))))

    def redraw(self) -> None:
        width = min(self.app.size.width, self._widest_columns)
        self._frame.styles.width = width
        self.draw(max(width - _FRAME_COLUMNS, _NARROWEST_TEXT_COLUMNS))
