"""A question whose answer is No until the operator says otherwise."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button

from stoker_console.ui.drawing.lines import Line, wrapped
from stoker_console.ui.drawing.palette import MUTED, STRONG, WARNING
from stoker_console.ui.widgets.lines import LinesView
from stoker_fleet.preview import Preview

_WIDEST_COLUMNS = 68
_FRAME_COLUMNS = 6  # border and padding


def preview_lines(preview: Preview, width: int, rows: int = 0) -> list[Line]:
    """At least `rows` of them, ending with the command that does the same."""
    lines = wrapped(preview.summary, width, STRONG)[:2]
    for effect in preview.effects:
        lines += wrapped(f"• {effect}", width)
    if preview.warning:
        lines += wrapped(f"▲ {preview.warning}", width, WARNING)[:4]
    lines += [[]] * max(rows - 1 - len(lines), 0 if rows else 1)
    return lines + wrapped(f"$ {preview.command}", width, MUTED)[:2]


class ConfirmDialog(ModalScreen[bool]):
    AUTO_FOCUS = "#no"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "answer(True)", id="confirm.yes"),
        Binding("n,escape,q", "answer(False)", id="confirm.no"),
        Binding("left,right", "app.focus_next", id="confirm.switch"),
    ]

    def __init__(
        self, title: str, yes_label: str, hints: str = "y confirms · esc cancels", extras: Sequence[Widget] = ()
    ) -> None:
        super().__init__()
        self._body = LinesView()
        self._yes = Button(yes_label, id="yes", compact=True)
        answers = Horizontal(Button("No", id="no", compact=True), self._yes, classes="answers")
        self._frame = Vertical(self._body, *extras, answers, classes="dialog")
        self._frame.border_title = title
        self._frame.border_subtitle = hints

    def question(self, width: int) -> list[Line]:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield self._frame

    def on_mount(self) -> None:
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.action_answer(event.button is self._yes)

    def redraw(self) -> None:
        width = min(self.app.size.width, _WIDEST_COLUMNS)
        self._frame.styles.width = width
        self._body.show(self.question(max(width - _FRAME_COLUMNS, 20)))

    def action_answer(self, yes: bool) -> None:
        if self.is_active and not (yes and self._yes.disabled):  # keys typed ahead may arrive after the answer
            self.dismiss(yes)
