"""Bounded reads of one log, which is appended to, and now and then copied to `NAME.1` and emptied. They block."""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from stoker_agent.logs.records import parse_records
from stoker_fleet.logs import LogLine

MOST_READ_BYTES = 4 * 2**20  # of one file, for one query
_FIRST_READ_BYTES = 2**16
_PRINT_BYTES = 128
_LINE_PATIENCE_S = 2.0  # a last line with no end is taken as whole after this


@dataclass(frozen=True)
class Place:
    """Where a reader stopped. The print of the bytes before it tells whether this is still the same file."""

    offset: int
    print: int


@dataclass(frozen=True)
class Reading:
    lines: list[LogLine]
    place: Place
    skipped: str | None = None


class LogFile:
    def __init__(self, path: Path, node: str, wanted: Callable[[LogLine], bool]) -> None:
        self._path, self._older, self._node, self._wanted = path, path.with_name(f"{path.name}.1"), node, wanted

    def last(self, count: int) -> Reading:
        """Raises `OSError`."""
        with _opened(self._path) as (file, end, written_at):
            lines, reached_start = self._tail(file, end, written_at, count)
            place = self._place(file, end)
        if reached_start and len(lines) < count:
            with suppress(OSError), _opened(self._older) as (file, end, written_at):
                before, reached_start = self._tail(file, end, written_at, count - len(lines))
                lines = before + lines
        whole = reached_start or len(lines) >= count
        return Reading(lines, place, None if whole else f"only its last {MOST_READ_BYTES // 2**20} MiB were read")

    def since(self, place: Place | None) -> Reading:
        """With no `place`, from its start. Raises `OSError`."""
        with _opened(self._path) as (file, end, written_at):
            if place and self._place(file, place.offset) == place:
                return self._between(file, place.offset, max(end, place.offset), written_at)
            newer = self._between(file, 0, end, written_at)
        if place is None:
            return newer
        with suppress(OSError), _opened(self._older) as (file, end, written_at):
            if place.offset == 0 or _print(file, place.offset) == place:
                older = self._between(file, place.offset, max(end, place.offset), written_at)
                return Reading(older.lines + newer.lines, newer.place, older.skipped or newer.skipped)
        return Reading(newer.lines, newer.place, "it was emptied, and lines may be missing" if place.offset else None)

    def _place(self, file: BinaryIO, offset: int) -> Place:
        """Nothing comes before a file's start but the older file, so there the print is of that one's end."""
        if offset:
            return _print(file, offset)
        with suppress(OSError), self._older.open("rb") as older:
            return Place(0, _print(older, os.fstat(older.fileno()).st_size).print)
        return Place(0, 0)

    def _between(self, file: BinaryIO, start: int, end: int, written_at: float) -> Reading:
        first = max(start, end - MOST_READ_BYTES)
        lines = self._read(file, first, end, written_at, from_a_record=first == start)
        skipped = f"{first - start:,} bytes came too fast to follow" if first > start else None
        return Reading(lines, self._place(file, end), skipped)

    def _tail(self, file: BinaryIO, end: int, written_at: float, count: int) -> tuple[list[LogLine], bool]:
        span = _FIRST_READ_BYTES
        while True:
            start = max(0, end - span)
            lines = self._read(file, start, end, written_at, from_a_record=start == 0)
            if len(lines) > count or start == 0 or span >= MOST_READ_BYTES:  # the first may be a part of one
                return lines[-count:], start == 0
            span = min(8 * span, MOST_READ_BYTES)

    def _read(self, file: BinaryIO, start: int, end: int, written_at: float, from_a_record: bool) -> list[LogLine]:
        data = os.pread(file.fileno(), end - start, start)
        records = parse_records(data, self._node, self._path.stem, written_at, from_a_record)
        return list(filter(self._wanted, records))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, int, float]]:
    """The file, where its last whole line ends, and when it was last written."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        end = stat.st_size
        if time.time() - stat.st_mtime < _LINE_PATIENCE_S:
            start = max(0, end - _FIRST_READ_BYTES)
            line_end = os.pread(file.fileno(), end - start, start).rfind(b"\n") + 1
            end = start + line_end if line_end or not start else end
        yield file, end, stat.st_mtime


def _print(file: BinaryIO, offset: int) -> Place:
    start = max(0, offset - _PRINT_BYTES)
    before = os.pread(file.fileno(), offset - start, start)
    return Place(start + len(before), zlib.crc32(before))
