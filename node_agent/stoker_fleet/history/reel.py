"""One recording's tables. An agent keeps them in a file; an opened bundle, in memory."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw
from sqlite_utils import Database

from stoker_core.errors import StokerError
from stoker_fleet.cache_history import MAX_SAMPLES, SAMPLE_S
from stoker_fleet.history.archive import (
    LONGEST_ROW_S,
    MAX_ENTRIES,
    MAX_TRAFFIC_ROWS,
    Chronicle,
    Moment,
    Seek,
    Stretch,
    TrafficRow,
)
from stoker_fleet.history.frames import decode
from stoker_fleet.timeline import EntryKind, TimelineEntry
from stoker_fleet.traffic import HISTORY_S

HISTORY_VERSION = 1
# A run is an unbroken recording, named by the time of its first frame. `caches` comes before `frame`, so that it
# is read without paging through that.
SCHEMA = """
    CREATE TABLE frames (at REAL NOT NULL UNIQUE, run REAL NOT NULL, caches BLOB NOT NULL, frame BLOB NOT NULL);
    CREATE INDEX frames_by_run ON frames (run, at);
    CREATE TABLE traffic (
        second INTEGER NOT NULL, node TEXT NOT NULL, span_s INTEGER NOT NULL, requests INTEGER NOT NULL,
        sample BLOB NOT NULL, UNIQUE (second, node)
    );
    CREATE TABLE entries (key TEXT NOT NULL UNIQUE, at REAL NOT NULL, kind TEXT NOT NULL, incident TEXT, entry BLOB);
    CREATE INDEX entries_by_time ON entries (at, kind);
    CREATE INDEX entries_by_incident ON entries (incident) WHERE incident IS NOT NULL;
    CREATE TABLE thinned (age_s INTEGER PRIMARY KEY, until INTEGER NOT NULL);
"""
_CHART_BYTES = 128 * 2**10  # of packed caches in one answer: a large fleet's cache charts get fewer points
_JOURNAL_LINES = 300
_JOURNAL_ACTIONS = 50  # however many other lines came after them


class Reel:
    """Its calls raise `sqlite3.Error`, or `DamagedError`. Whoever adds to it holds the transaction."""

    def __init__(self, database: Database) -> None:
        self.database = database

    def rows(self, statement: str, *values: object) -> list[Any]:
        return list(self.database.conn.execute(statement, values))

    def add_frame(self, at: float, run: float, frame: bytes, caches: bytes) -> None:
        self.rows("INSERT OR REPLACE INTO frames VALUES (?, ?, ?, ?)", at, run, caches, frame)

    def add_traffic(self, rows: Iterable[TrafficRow]) -> None:
        values = ((row.second, row.node, row.span_s, row.requests, bytes(row.sample)) for row in rows)
        self.database.conn.executemany("INSERT OR REPLACE INTO traffic VALUES (?, ?, ?, ?, ?)", values)

    def add_entries(self, entries: Iterable[TimelineEntry]) -> None:
        """Of two with one key, the first stays."""
        values = ((each.key, each.at, each.kind.value, each.incident, msgspec.json.encode(each)) for each in entries)
        self.database.conn.executemany("INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?)", values)

    def extent(self) -> tuple[float | None, float | None]:
        ((first_at, last_at),) = self.rows("SELECT (SELECT min(at) FROM frames), (SELECT max(at) FROM frames)")
        return first_at, last_at

    def moment(self, seek: Seek) -> Moment:
        none: list[Any] = [(None, None)]
        ((before_at, before_run),) = (
            self.rows("SELECT at, run FROM frames WHERE at <= ? ORDER BY at DESC LIMIT 1", seek.at) or none
        )
        ((after_at, run),) = self.rows("SELECT at, run FROM frames WHERE at >= ? ORDER BY at LIMIT 1", seek.at) or none
        first_at, last_at = self.extent()
        if run is None or run != before_run:
            return Moment(first_at, last_at, gap=(before_at, after_at))
        at = after_at if seek.forward else before_at
        ((frame, caches),) = self.rows("SELECT frame, caches FROM frames WHERE at = ?", at)
        if seek.for_export:
            return Moment(first_at, last_at, at, frame=frame, caches=[(at, caches)])
        return Moment(
            first_at,
            last_at,
            at,
            frame=frame,
            caches=[*self._earlier_caches(at, run, _CHART_BYTES // max(len(caches), 1)), (at, caches)],
            traffic=self.traffic(Stretch(at - HISTORY_S - LONGEST_ROW_S, at), count=-1),
            journal=self._journal(at),
        )

    def chronicle(self, stretch: Stretch) -> Chronicle:
        condition, values = ("incident = ? AND", [stretch.incident]) if stretch.incident else ("", [])
        count = 0 if stretch.gaps_only else MAX_ENTRIES
        newest = self._entries(f"{condition} at BETWEEN ? AND ?", count, *values, stretch.since, stretch.until)
        runs = self.rows("SELECT min(at), max(at) FROM frames GROUP BY run ORDER BY 1")
        return Chronicle(newest[::-1], runs, len(newest) == MAX_ENTRIES)

    def traffic(self, stretch: Stretch, count: int = MAX_TRAFFIC_ROWS) -> list[TrafficRow]:
        """The oldest `count`; with -1, all."""
        query = "SELECT * FROM traffic WHERE second >= ? AND second < ? ORDER BY second, node LIMIT ?"
        return [
            TrafficRow(second, node, span_s, requests, Raw(sample))
            for second, node, span_s, requests, sample in self.rows(query, stretch.since, stretch.until, count)
        ]

    def _earlier_caches(self, at: float, run: float, count: int) -> list[tuple[float, bytes]]:
        since = at - MAX_SAMPLES * SAMPLE_S
        times = self.rows("SELECT at FROM frames WHERE run = ? AND at >= ? AND at < ? ORDER BY at", run, since, at)
        stride = -(-len(times) // max(count, 1)) or 1
        return [self.rows("SELECT at, caches FROM frames WHERE at = ?", *time)[0] for time in times[::stride]]

    def _journal(self, at: float) -> list[TimelineEntry]:
        lines = self._entries("at <= ? AND incident IS NULL", _JOURNAL_LINES, at)
        changes = self._entries("at <= ? AND kind IN (?, ?)", _JOURNAL_ACTIONS, at, EntryKind.ACTION, EntryKind.CONFIG)
        return sorted({entry.key: entry for entry in lines + changes}.values(), key=lambda entry: entry.at)

    def _entries(self, condition: str, count: int, *values: object) -> list[TimelineEntry]:
        """Newest first."""
        rows = self.rows(f"SELECT entry FROM entries WHERE {condition} ORDER BY at DESC LIMIT ?", *values, count)
        return [decode(entry, TimelineEntry) for (entry,) in rows]


def format_of(database: Database, path: Path) -> int:
    """0 for a file that is still empty."""
    (found,) = database.conn.execute("PRAGMA user_version").fetchone()
    if found > HISTORY_VERSION:
        raise StokerError(f"{path} has format {found}, from a newer Stoker; this one reads {HISTORY_VERSION}")
    return int(found)


def read_file(path: Path, read: Any, question: object) -> Any:
    """Asks one of `Reel`'s questions of a recording whose agent does not answer."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            database = Database(connection, execute_plugins=False)
            format_of(database, path)
            connection.execute("BEGIN")  # its agent may yet be writing
            return read(Reel(database), question)
    except sqlite3.Error as error:
        raise StokerError(f"cannot read {path}: {error}") from error
