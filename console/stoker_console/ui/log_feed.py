"""The log records that the console holds, and the reads that keep them current."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from stoker_core.errors import StokerError
from stoker_fleet.logs import LONGEST_QUERY_CHARS, MOST_LINES, LogLine, LogQuery
from stoker_fleet.view import FleetSource

FIRST_DEPTH = 300
_POLL_S = 1.0
_NODES_PER_S = 40  # a large fleet is asked less often
_MOST_CHARS = 4 * 2**20


@dataclass(frozen=True, eq=False)
class Entry:
    serial: int  # its identity: two records may be alike
    line: LogLine


class LogFeed:
    """Of one target. A change of `contains`, or going `deeper`, takes effect at the next `read`."""

    def __init__(self, source: FleetSource, target: str | None, depth: int = FIRST_DEPTH) -> None:
        self.source, self.target = source, target
        self.entries: list[Entry] = []  # oldest first
        self.contains = ""
        self.heard = False
        self.problem: str | None = None
        self.gaps: list[str] = []
        self._depth = depth
        self._reading, self._due_s = False, 0.0
        self._asked: tuple[str, int] | None = None  # what `_cursor` continues
        self._cursor: dict[str, str] = {}
        self._serials = count()

    @property
    def is_behind(self) -> bool:
        """Whether it holds the answer to an earlier question."""
        return self._asked != (self.contains, self._depth)

    def is_due(self, frozen: bool) -> bool:
        """For a `read`. A frozen view gets no news, but still an answer to a new question."""
        on_time = time.monotonic() >= self._due_s
        if self._reading or (self.problem and not on_time):
            return False
        return self.is_behind or (on_time and not frozen)

    def deeper(self) -> None:
        if not self.is_behind and len(self.entries) >= self._depth:
            self._depth = min(MOST_LINES, 3 * len(self.entries))

    async def read(self) -> None:
        """One that would overlap another is dropped."""
        if self._reading:
            return
        self._reading = True
        try:
            await self._read()
        finally:
            self._reading, self._due_s = False, time.monotonic() + max(_POLL_S, len(self._cursor) / _NODES_PER_S)

    async def _read(self) -> None:
        asked, afresh = (self.contains, self._depth), self.is_behind
        target, contains = self.target and self.target[:LONGEST_QUERY_CHARS], self.contains[:LONGEST_QUERY_CHARS]
        query = LogQuery(target, contains, *((self._depth, {}) if afresh else (MOST_LINES, self._cursor)))
        try:
            page = await self.source.logs.read(query)
        except StokerError as error:
            self.problem = str(error)
            return
        self._asked, self._cursor, self.gaps, self.problem, self.heard = asked, page.cursor, page.gaps, None, True
        notice_at = page.lines[0].at if page.lines else self.entries[-1].line.at if self.entries else 0.0
        lines = [LogLine(notice_at, "", "", "", f"[{reason}]") for reason in page.skipped] + page.lines
        if afresh:
            self.entries = self._numbered(lines, known=self.entries)
        elif lines:
            self.entries = sorted(self.entries + self._numbered(lines, known=[]), key=lambda entry: entry.line.at)
        self._trim()

    def _numbered(self, lines: Iterable[LogLine], known: list[Entry]) -> list[Entry]:
        """A record that is read again keeps its identity, and so its selection and its mark."""
        alike: dict[LogLine, list[Entry]] = {}
        for entry in known:
            alike.setdefault(entry.line, []).append(entry)
        return [alike[line].pop(0) if alike.get(line) else Entry(next(self._serials), line) for line in lines]

    def _trim(self) -> None:
        chars, first = 0, len(self.entries)
        while first and len(self.entries) - first < MOST_LINES and chars <= _MOST_CHARS:
            first -= 1
            chars += len(self.entries[first].line.text)
        del self.entries[:first]
