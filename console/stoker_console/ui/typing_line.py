"""One line being typed. It is plain state, with no widget to focus, so a key cannot arrive before it is ready."""

from stoker_console.formatting import plain

_LONGEST_CHARS = 1000


class TypingLine:
    def __init__(self, value: str = "") -> None:
        self.set(value)

    def set(self, value: str) -> None:
        self.value = plain(value)[:_LONGEST_CHARS]
        self.cursor = len(self.value)

    def insert(self, typed: str) -> None:
        typed = plain(typed[:_LONGEST_CHARS])[: _LONGEST_CHARS - len(self.value)]
        self.value = self.value[: self.cursor] + typed + self.value[self.cursor :]
        self.cursor += len(typed)

    def edit(self, key: str, character: str | None) -> None:
        """Keys that mean nothing here are dropped."""
        before, after = self.value[: self.cursor], self.value[self.cursor :]
        moves = {"left": self.cursor - 1, "right": self.cursor + 1, "home": 0, "end": len(self.value)}
        kept = {"backspace": before[:-1], "ctrl+u": "", "ctrl+w": before[: before.rstrip().rfind(" ") + 1]}
        if key in moves:
            self.cursor = max(0, min(moves[key], len(self.value)))
        elif key in kept:
            self.value, self.cursor = kept[key] + after, len(kept[key])
        elif key == "delete":
            self.value = before + after[1:]
        elif character and character.isprintable():
            self.insert(character)
