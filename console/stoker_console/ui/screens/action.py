"""Cordon, uncordon, drain or restart a worker: see what it would do, confirm."""

from textual.widgets import Input

from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.screens.confirm import ConfirmDialog, preview_lines
from stoker_fleet.action import Verb
from stoker_fleet.preview import Preview


class ActionDialog(ConfirmDialog):
    def __init__(self, verb: Verb, preview: Preview) -> None:
        self._preview = preview
        self._typed = Input(placeholder="Type the model's name to go ahead", compact=True)
        if preview.name_to_type:
            super().__init__(verb.capitalize(), f"Yes, {verb} it", "enter confirms · esc cancels", [self._typed])
            self._yes.disabled = True
        else:
            super().__init__(verb.capitalize(), f"Yes, {verb} it")

    def on_mount(self) -> None:
        if self._preview.name_to_type:
            self._typed.focus()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._yes.disabled = event.value.strip() != self._preview.name_to_type

    def on_input_submitted(self) -> None:
        self.action_answer(True)

    def question(self, width: int) -> list[Line]:
        return preview_lines(self._preview, width)
