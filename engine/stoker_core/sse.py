"""Server-sent events, from bytes that may be split anywhere."""

import codecs
from typing import NamedTuple

MAX_EVENT_BYTES = 2**20


class Event(NamedTuple):
    name: bytes  # empty unless the server gave one
    data: bytes


class EventParser:
    """An event counts once its blank line arrives, so one that is cut short is never returned."""

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._after_return = False  # a line feed that comes next belongs to the same line ending
        self._first_line = True
        self._name = b""
        self._data = bytearray()

    def feed(self, piece: bytes) -> list[Event]:
        """Raises `ValueError` rather than hold more than `MAX_EVENT_BYTES`."""
        if not piece:
            return []
        lines = (piece.removeprefix(b"\n") if self._after_return else piece).splitlines(keepends=True)
        self._after_return = piece.endswith(b"\r")
        events = []
        for line in lines:
            self._partial_line += line
            if len(self._partial_line) + len(self._data) > MAX_EVENT_BYTES:
                raise ValueError(f"an event is over {MAX_EVENT_BYTES} bytes")
            if line.endswith((b"\n", b"\r")) and (event := self._end_line()):
                events.append(event)
        return events

    def _end_line(self) -> Event | None:
        line = bytes(self._partial_line).rstrip(b"\r\n")
        self._partial_line.clear()
        if self._first_line:
            line, self._first_line = line.removeprefix(codecs.BOM_UTF8), False
        if not line:
            event = Event(self._name, bytes(self._data[:-1])) if self._data else None
            self._name, self._data = b"", bytearray()
            return event
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data += value.removeprefix(b" ") + b"\n"
        elif field == b"event":
            self._name = value.removeprefix(b" ")
        return None
