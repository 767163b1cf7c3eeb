"""The `:` and `/` bars. While one is open, it gets every key."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from stoker_console.ui.commands import Command, completions, resolve
from stoker_console.ui.drawing.lines import Line, joined, text
from stoker_console.ui.drawing.palette import MUTED, WARNING
from stoker_console.ui.listing import Listing
from stoker_console.ui.panels.footer import match_count, typing_row
from stoker_console.ui.typing_line import TypingLine
from stoker_core.errors import StokerError


class Bar:
    def __init__(self, value: str) -> None:
        self.line = TypingLine(value)
        self.closed = False

    def take(self, key: str, character: str | None) -> None:
        raise NotImplementedError

    def paste(self, pasted: str) -> None:
        """A pasted line break does not stand for Enter."""
        self.line.insert(pasted)
        self.take("paste", None)

    def row(self, width: int) -> Line:
        raise NotImplementedError


class FilterBar(Bar):
    """It opens on a screen with no list too, so that the word after `/` is not taken for commands."""

    def __init__(self, listing: Listing[Any] | None) -> None:
        super().__init__("")
        self._listing = listing
        if listing:
            listing.filter = ""

    def take(self, key: str, character: str | None) -> None:
        self.closed = key in ("enter", "escape", "ctrl+c")
        if self.closed and key != "enter":
            self.line.set("")
        self.line.edit(key, character)
        if self._listing:
            self._listing.filter = self.line.value.strip()

    def row(self, width: int) -> Line:
        if self._listing is None:
            return typing_row("/", self.line, text("this screen has no list to filter · esc closes", WARNING), width)
        hints = [match_count(self._listing), "enter keeps it", "esc clears", "! inverts"]
        return typing_row("/", self.line, joined([text(hint, MUTED) for hint in hints], width), width)


class CommandBar(Bar):
    def __init__(
        self, commands: Sequence[Command], history: Sequence[str], run: Callable[[str], None], value: str = ""
    ) -> None:
        super().__init__(value)
        self._commands, self._history, self._run = commands, history, run
        self._recalled = len(history)
        self._offered: list[str] = []  # what Tab goes through, until another key is pressed

    def take(self, key: str, character: str | None) -> None:
        if key in ("tab", "shift+tab"):
            self._complete(1 if key == "tab" else -1)
            return
        self._offered = []
        self.closed = key in ("enter", "escape", "ctrl+c")
        if key in ("up", "down"):
            self._recalled = max(0, min(self._recalled + (1 if key == "down" else -1), len(self._history)))
            self.line.set([*self._history, ""][self._recalled])
        elif key == "enter" and self.line.value.strip():
            self._run(self.line.value.strip())
        else:
            self.line.edit(key, character)

    def row(self, width: int) -> Line:
        return typing_row(":", self.line, self._hint(), width)

    def _hint(self) -> Line:
        offered = self._offered or completions(self._commands, self.line.value)
        if len(offered) > 1:
            at = offered.index(self.line.value) + 1 if self._offered else 0
            return text("  ".join(each.split()[-1] for each in offered[at:] + offered[:at]), MUTED)
        with suppress(StokerError):
            command, _ = resolve(self._commands, f"{self.line.value} -")  # whether or not it has its argument yet
            return text(f"{command.usage[1:]}: {command.meaning}", MUTED)
        return text("no such command", WARNING)

    def _complete(self, step: int) -> None:
        if self._offered:
            self.line.set(self._offered[(self._offered.index(self.line.value) + step) % len(self._offered)])
        elif offered := completions(self._commands, self.line.value):
            self.line.set(offered[0])
            self._offered = [self.line.value, *offered[1:]] if len(offered) > 1 else []
