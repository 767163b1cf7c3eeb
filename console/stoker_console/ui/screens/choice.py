"""Choose among a few settings, see what the choice would do, confirm."""

from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, TypeVar

from textual.binding import Binding, BindingType

from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import MUTED
from stoker_console.ui.screens.confirm import ConfirmDialog, option_line, preview_lines
from stoker_fleet.preview import Preview

Setting = TypeVar("Setting")

_PREVIEW_ROWS = 8  # kept whatever the choice, so that the dialog does not jump
_PREVIEW_REFRESH_S = 1.0


class ChoiceDialog(ConfirmDialog, Generic[Setting]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "choose(-1)", id="choice.previous"),
        Binding("down,j", "choose(1)", id="choice.next"),
    ]

    def __init__(
        self,
        title: str,
        options: Mapping[Setting, Line],
        now: Setting,
        chosen: Setting,
        preview: Callable[[Setting], Preview],
    ) -> None:
        super().__init__(title, "Yes, change it", "↑↓ choose · y confirms · esc cancels")
        self.chosen = chosen
        self._options, self._now, self._preview = options, now, preview

    def on_mount(self) -> None:
        self.set_interval(_PREVIEW_REFRESH_S, self.redraw)

    def action_choose(self, step: int) -> None:
        settings = list(self._options)
        self.chosen = settings[(settings.index(self.chosen) + step) % len(settings)]
        self.query_one("#no").focus()  # a Yes was meant for the choice before
        self._yes.disabled = self.chosen == self._now
        self.redraw()

    def question(self, width: int) -> list[Line]:
        options = [
            option_line(line + text(" (now)" if setting == self._now else "", MUTED), setting == self.chosen, width)
            for setting, line in self._options.items()
        ]
        return [*options, [], *preview_lines(self._preview(self.chosen), width, _PREVIEW_ROWS)]
