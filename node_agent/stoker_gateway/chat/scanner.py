"""Text that arrives in pieces, read by parsers that are written as if it were all there."""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]  # yields whenever it needs more text
Sink = Callable[[str], None]

_SPACES = re.compile(r"\s*")
_IN_STRING = re.compile(r'[^"\\]*')
_IN_VALUE = re.compile(r'[^"{}\[\],<]*')


class Scanner:
    """No step decides anything until more text could not change it, so how the text was split never matters."""

    def __init__(self) -> None:
        self._text = ""
        self._ended = False
        self._record: list[str] | None = None

    def feed(self, text: str, *, ended: bool) -> None:
        self._text += text
        self._ended = ended

    def start_record(self, first: str = "") -> None:
        self._record = [first]

    def end_record(self) -> str:
        """All that was read since the record started."""
        record, self._record = self._record or [], None
        return "".join(record)

    def peek(self) -> Step[str]:
        """The next character, or nothing at the end."""
        while not self._text and not self._ended:
            yield
        return self._text[:1]

    def character(self) -> Step[str]:
        return self._read(len((yield from self.peek())))

    def take(self, *marks: str) -> Step[str]:
        """Read whichever of `marks` comes next, if one does. Of two that begin alike, list the longer first."""
        for mark in marks:
            while len(self._text) < len(mark) and mark.startswith(self._text) and not self._ended:
                yield
            if self._text.startswith(mark):
                return self._read(len(mark))
        return ""

    def run(self, characters: re.Pattern[str], sink: Sink) -> Step[None]:
        """`characters` is one class, repeated."""
        while (yield from self.peek()) and (found := characters.match(self._text)) and found.end():
            sink(self._read(found.end()))

    def word(self, characters: re.Pattern[str]) -> Step[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def spaces(self) -> Step[str]:
        return (yield from self.word(_SPACES))

    def until(self, marks: tuple[str, ...], sink: Sink) -> Step[str]:
        """Pass on the text before the first of `marks`, and return that mark, or nothing at the end."""
        others = re.compile(f"[^{re.escape(''.join({mark[0] for mark in marks}))}]*" if marks else "(?s).*")
        while True:
            yield from self.run(others, sink)
            if mark := (yield from self.take(*marks)):
                return mark
            if not self._text:
                return ""
            sink(self._read(1))

    def string(self) -> Step[str | None]:
        """A JSON string's value."""
        pieces: list[str] = []
        if (yield from self.peek()) != '"' or not (yield from self._quoted(pieces.append)):
            return None
        try:
            return str(json.loads("".join(pieces), strict=False)).encode(errors="replace").decode()
        except ValueError:
            return None

    def value(self, sink: Sink) -> Step[bool]:
        """Pass on one JSON value as it is written, and say whether it closed. Only its nesting is checked.

        Outside a string, `<` ends it: that is a marker after a value that the model left open.
        """
        depth = 0
        while True:
            yield from self.run(_IN_VALUE, sink)
            character = yield from self.peek()
            if character in ("", "<") or (depth == 0 and character in ",]}"):
                return character not in ("", "<")
            if character == '"':
                if not (yield from self._quoted(sink)):
                    return False
            else:
                depth += (character in "{[") - (character in "}]")
                sink(self._read(1))
            if depth == 0:
                return True

    def _quoted(self, sink: Sink) -> Step[bool]:
        sink(self._read(1))
        while True:
            yield from self.run(_IN_STRING, sink)
            sink(character := (yield from self.character()))
            if character != "\\":
                return character == '"'
            sink((yield from self.character()))

    def _read(self, count: int) -> str:
        piece, self._text = self._text[:count], self._text[count:]
        if self._record is not None:
            self._record.append(piece)
        return piece
