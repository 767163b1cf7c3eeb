"""See what a change would do, and confirm it."""

from collections.abc import Awaitable, Callable

from textual.widgets import Button, Input

from stoker_console.formatting import plain
from stoker_console.ui.drawing.lines import Line, clip, hanging, text
from stoker_console.ui.drawing.palette import BAD, BRAND, MUTED, STRONG
from stoker_console.ui.screens.confirm import ConfirmDialog, preview_lines
from stoker_core.errors import StokerError
from stoker_fleet.preview import Preview

_OTHER_ROWS = 6  # border, padding and answers
_INPUT_ROWS = 3
_LONGEST_NAME_CHARS = 5000


class PreviewDialog(ConfirmDialog):
    """Given a way to ask for the preview, it opens at once, and takes no Yes until the answer is on screen."""

    def __init__(self, title: str, yes_label: str, preview: Preview | Callable[[], Awaitable[Preview]]) -> None:
        self._typed = Input(compact=True, disabled=True, max_length=_LONGEST_NAME_CHARS)
        super().__init__(title, yes_label, "esc cancels", [self._typed])
        self._typed.display = False
        self._yes.disabled = True
        self._given = preview
        self.preview: Preview | None = None
        self.refusal: str | None = None

    def on_mount(self) -> None:
        if isinstance(self._given, Preview):
            self._offer(self._given)
        else:
            self.run_worker(self._ask(self._given))

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.preview and self.preview.name_to_type:
            self._yes.disabled = event.value.strip() != plain(self.preview.name_to_type).strip()

    def on_input_submitted(self) -> None:
        self.action_answer(True)

    def question(self, width: int) -> list[Line]:
        if self.preview:
            most_rows = self.app.size.height - _OTHER_ROWS - (_INPUT_ROWS if self.preview.name_to_type else 0)
            lines = preview_lines(self.preview, width, most_rows=most_rows)
            if name := self.preview.name_to_type:
                lines += [[], text("Type ") + clip(text(name, BRAND + STRONG), width - 18) + text(" to go ahead:")]
            return lines
        if self.refusal is not None:
            return [*hanging(text("× ", BAD), self.refusal, width, BAD)[:12], [], text("Nothing was changed.", MUTED)]
        return [text("Asking the lead what this would do…", MUTED)]

    async def _ask(self, ask: Callable[[], Awaitable[Preview]]) -> None:
        try:
            self._offer(await ask())
        except StokerError as error:
            self.refusal = str(error)
            self._yes.display = False
            self.query_one("#no", Button).label = "Back"
            self.redraw()

    def _offer(self, preview: Preview) -> None:
        self.preview = preview
        if preview.name_to_type:
            self._frame.border_subtitle = "enter confirms · esc cancels"
            self._typed.display, self._typed.disabled = True, False
            self._body.styles.margin = 0
            self._typed.focus()
        else:
            self._frame.border_subtitle = "y confirms · esc cancels"
            self._yes.disabled = False
        self.redraw()
