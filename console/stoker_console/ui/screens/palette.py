"""Every action of the open screen and every command, found by typing."""

from collections.abc import Sequence
from dataclasses import dataclass

from textual import events
from textual.containers import Vertical
from textual.dom import DOMNode

from stoker_console.ui.commands import Command
from stoker_console.ui.drawing.lines import column_of, space, spread, text, window
from stoker_console.ui.drawing.palette import BRAND, MUTED
from stoker_console.ui.keys import key_name
from stoker_console.ui.panels.footer import typing_row
from stoker_console.ui.screens.base import FleetScreen
from stoker_console.ui.screens.confirm import option_line
from stoker_console.ui.screens.dialog import Dialog
from stoker_console.ui.typing_line import TypingLine
from stoker_console.ui.widgets.lines import LinesView

_MOST_ROWS = 14
_OTHER_ROWS = 8  # the frame, the typed line, and a margin
_MOVES = {"up": -1, "down": 1, "shift+tab": -1, "tab": 1, "pageup": -_MOST_ROWS, "pagedown": _MOST_ROWS}


@dataclass(frozen=True)
class Entry:
    meaning: str
    keys: str  # that do the same
    action: str
    namespace: DOMNode | None = None  # None: the app
    more_words: str = ""  # that find it too


def palette_entries(screen: FleetScreen, commands: Sequence[Command]) -> list[Entry]:
    """The screen's own actions first. What read-only mode removes is not among its active bindings."""
    tooltips = {each.action: each.tooltip for each in screen.described_bindings()}
    actions: dict[str, Entry] = {}
    for node, binding, enabled, _ in screen.active_bindings.values():
        meaning = binding.tooltip or tooltips.get(binding.action) or binding.description
        if enabled and meaning and binding.id not in (None, "app.palette"):  # Textual's own have no id
            entry = Entry(meaning, key_name(binding.key), binding.action, node, binding.description)
            actions.setdefault(binding.action, entry)
    shared = {each.action for each in FleetScreen.described_bindings()}
    entries = sorted(actions.values(), key=lambda each: (each.namespace is screen.app, each.action in shared))
    for each in commands:
        action = f"command({each.names[0] + ' '!r})" if each.needs_argument else f"run({each.names[0]!r})"
        entries.append(Entry(each.meaning, each.usage, action, more_words=" ".join(each.names)))
    return entries


class PaletteDialog(Dialog[None]):
    """The app hands it each key."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._body = LinesView()
        super().__init__(Vertical(self._body), "Actions", "↑↓ choose · enter runs · esc closes")
        self._entries, self._typed, self._index = entries, TypingLine(), 0

    def take(self, event: events.Key | events.Paste) -> Entry | None:
        """The entry to run, once one is chosen."""
        found = self._found()
        if isinstance(event, events.Paste):
            self._typed.insert(event.text)
            self._index = 0
        elif event.key in ("escape", "ctrl+c", "ctrl+p") or (event.key == "enter" and found):
            self.dismiss()
            return found[self._index] if event.key == "enter" else None
        elif event.key in _MOVES:
            self._index = max(0, min(self._index + _MOVES[event.key], len(found) - 1))
        else:
            self._typed.edit(event.key, event.character)
            self._index = 0
        self.redraw()
        return None

    def draw(self, width: int) -> None:
        found, height = self._found(), max(1, min(_MOST_ROWS, self.app.size.height - _OTHER_ROWS))
        rows = []
        for index in window(len(found), self._index, height):
            meaning = found[index].meaning
            row = spread(text(meaning[:1].upper() + meaning[1:]), text(found[index].keys, BRAND) + space(), width - 2)
            rows.append(option_line(row, index == self._index, width))
        count = text(f"{len(found)} of {len(self._entries)}" if self._typed.value else "type to search", MUTED)
        listed = column_of(rows or [text("  No action matches", MUTED)], width, height)
        self._body.show([typing_row(" ", self._typed, count, width), [], *listed])

    def _found(self) -> list[Entry]:
        """Those with every word. One that is named by what was typed comes first."""
        words = self._typed.value.casefold().split()
        found = [
            each
            for each in self._entries
            if all(word in f"{each.meaning} {each.keys} {each.more_words}".casefold() for word in words)
        ]
        return sorted(found, key=lambda each: not set(words) <= set(each.more_words.casefold().split()))
