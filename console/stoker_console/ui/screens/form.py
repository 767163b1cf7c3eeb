"""Type the settings of a change. Nothing changes yet."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Input, Label

from stoker_console.ui.drawing.lines import hanging, text, wrapped
from stoker_console.ui.drawing.palette import BAD, STRONG
from stoker_console.ui.forms import Asked, Form
from stoker_console.ui.screens.dialog import Dialog
from stoker_console.ui.widgets.lines import LinesView

_LONGEST_ENTRY_CHARS = 5000


class FormDialog(Dialog[Asked | None]):
    """What is typed stays in `form`, so that a refusal loses none of it."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        # With priority, so that keys which arrive in one burst, as over ssh, each reach their own field.
        Binding("up,shift+tab", "app.focus_previous", priority=True, id="form.previous"),
        Binding("down,tab", "app.focus_next", priority=True, id="form.next"),
        Binding("escape", "close", id="form.close"),
    ]

    def __init__(self, form: Form[Asked]) -> None:
        self._form = form
        self._above, self._below = LinesView(), LinesView()
        self._inputs = [
            Input(field.typed, placeholder=field.hint, compact=True, max_length=_LONGEST_ENTRY_CHARS)
            for field in form.fields
        ]
        rows = [
            Horizontal(Label(field.label), entry, classes="field")
            for field, entry in zip(form.fields, self._inputs, strict=True)
        ]
        hints = "↑↓ field · enter previews · esc cancels"
        super().__init__(Vertical(self._above, *rows, self._below), form.title, hints)
        self._problem: str | None = None

    def draw(self, width: int) -> None:
        self._above.show([*wrapped(self._form.question, width, STRONG)[:2], []])
        self._below.show(hanging(text("× ", BAD), self._problem, width, BAD)[:3] if self._problem else [])

    def on_input_submitted(self) -> None:
        for field, entry in zip(self._form.fields, self._inputs, strict=True):
            field.typed = entry.value
        try:
            change = self._form.change()
        except ValueError as error:
            self._problem = str(error)
            self.redraw()
        else:
            if self.is_active:
                self.dismiss(change)

    def action_close(self) -> None:
        if self.is_active:
            self.dismiss(None)
