"""A question whose answer is No until the operator says otherwise."""

from collections.abc import Sequence
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widget import Widget
from textual.widgets import Button

from stoker_console.ui.drawing.lines import Line, clip, fit, hanging, restyled, space, text, wrapped
from stoker_console.ui.drawing.palette import BRAND, MUTED, SELECTED, STRONG, WARNING
from stoker_console.ui.screens.dialog import Dialog
from stoker_console.ui.widgets.lines import LinesView
from stoker_fleet.preview import Preview


def preview_lines(preview: Preview, width: int, rows: int = 0, most_rows: int = 1000) -> list[Line]:
    """At least `rows` of them, ending with the command that does the same. Effects give way to `most_rows`."""
    summary = wrapped(preview.summary, width, STRONG)[:3]
    warning = hanging(text("▲ ", WARNING), preview.warning, width, WARNING)[:4] if preview.warning else []
    command = hanging(text("$ ", MUTED), preview.command, width, MUTED)[:3]
    effects = [line for effect in preview.effects for line in hanging(text("• "), effect, width)]
    room = max(1, most_rows - len(summary + warning + command) - 1)
    if len(effects) > room:
        effects[room - 1 :] = [text("… the command below shows the rest with --dry-run", MUTED)]
    lines = summary + effects + warning
    return lines + [[]] * max(rows - 1 - len(lines), 0 if rows else 1) + command


def option_line(line: Line, chosen: bool, width: int) -> Line:
    return restyled(fit(text("► ", BRAND) + line, width), SELECTED) if chosen else clip(space(2) + line, width)


class ConfirmDialog(Dialog[bool]):
    AUTO_FOCUS = "#no"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "answer(True)", id="confirm.yes"),
        Binding("n,escape,q", "answer(False)", id="confirm.no"),
        Binding("left,right", "app.focus_next", id="confirm.switch"),
    ]

    def __init__(
        self, title: str, yes_label: str, hints: str = "y confirms · esc cancels", extras: Sequence[Widget] = ()
    ) -> None:
        self._body = LinesView()
        self._yes = Button(yes_label, id="yes", compact=True)
        answers = Horizontal(Button("No", id="no", compact=True), self._yes, classes="answers")
        super().__init__(Vertical(self._body, *extras, answers), title, hints)

    def question(self, width: int) -> list[Line]:
        raise NotImplementedError

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.action_answer(event.button is self._yes)

    def draw(self, width: int) -> None:
        self._body.show(self.question(width))

    def action_answer(self, yes: bool) -> None:
        if self.is_active and not (yes and self._yes.disabled):  # keys typed ahead may arrive after the answer
            self.dismiss(yes)
