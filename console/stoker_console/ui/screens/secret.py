"""A new key's secret, shown this once."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Vertical

from stoker_console.ui.drawing.lines import wrapped
from stoker_console.ui.drawing.palette import BRAND, MUTED, STRONG, WARNING
from stoker_console.ui.screens.dialog import Dialog
from stoker_console.ui.widgets.lines import LinesView
from stoker_fleet.api_keys import KeyChange, key_words
from stoker_fleet.previews.keys import lag_words


class SecretDialog(Dialog[None]):
    """Enter does not close it, since one too many after the confirmation would lose the secret."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", id="secret.close"),
        Binding("c", "copy", id="secret.copy"),
    ]

    def __init__(self, secret: str, change: KeyChange) -> None:
        self._secret, self._change, self._text = secret, change, LinesView()
        super().__init__(Vertical(self._text), "New key", "c copies · esc closes")

    def draw(self, width: int) -> None:
        key, lag = self._change.key, lag_words(self._change)
        lines = [
            *wrapped(f"Key {key_words(key)}" if key else "", width, STRONG),
            [],
            *wrapped(self._secret, width, BRAND + STRONG),
            [],
            *wrapped("Copy it now. Only its hash is kept, so it cannot be shown again.", width, MUTED),
        ]
        self._text.show(lines + (wrapped(f"It is {lag}.", width, WARNING) if lag else []))

    def action_copy(self) -> None:
        """Not as other copies are made: those are printed again when the console ends."""
        self.app.copy_to_clipboard(self._secret)
        self.notify("Copied the secret")
