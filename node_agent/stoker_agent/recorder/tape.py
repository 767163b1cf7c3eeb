"""An agent's recording on disk, within its bounds. One thread does all of this."""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sqlite_utils import Database

from stoker_agent.recorder.thinning import thin
from stoker_core.errors import StokerError
from stoker_fleet.config import HistoryEntry
from stoker_fleet.history.archive import TrafficRow
from stoker_fleet.history.frames import DamagedError
from stoker_fleet.history.reel import HISTORY_VERSION, SCHEMA, Reel, format_of
from stoker_fleet.sizes import about_size
from stoker_fleet.timeline import TimelineEntry

DEFAULT_MAX_BYTES = 2**30
_PAGE_BYTES = 4096
_LARGEST_LOG_BYTES = 16 * 2**20  # of the size, what is set aside for the write-ahead log
_FULLEST_SHARE = 0.9
_TEND_S = 60.0
_LONGEST_PAUSE_S = 15.0  # beyond a frame's interval; any longer, and it is a gap
_DROPPED_ROWS = 200  # of each table, in one transaction
_TIMES = {"frames": "at", "traffic": "second", "entries": "at"}
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)  # the last: a table is missing


@dataclass(frozen=True)
class Take:
    """What is new since the last one that was written."""

    at: float  # Unix time
    interval_s: float
    frame: bytes
    caches: bytes
    traffic: Sequence[TrafficRow]
    entries: Sequence[TimelineEntry]


class Tape:
    def __init__(self, path: Path, settings: HistoryEntry) -> None:
        self.path = path
        self._aside = path.with_name(f"{path.name}.damaged")
        self._keep_s = settings.keep_hours * 3600
        self._max_bytes = settings.max_size or DEFAULT_MAX_BYTES
        self._log_bytes = min(self._max_bytes // 3, _LARGEST_LOG_BYTES)
        self._max_pages = (self._max_bytes - self._log_bytes) // _PAGE_BYTES
        self._reel: Reel | None = None
        self._run: tuple[float, float] | None = None  # its first frame's time, and its last's
        self._tended_at = 0.0

    def write(self, take: Take) -> float | None:
        """Returns the time of the oldest frame. Raises `StokerError`, and may be called again."""
        try:
            return self._write(take)
        except (sqlite3.Error, OSError, StokerError) as error:
            self._run = None
            raise self.explained(error) from error

    def reel(self) -> Reel:
        if self._reel is None:
            self._reel = self._open()
        return self._reel

    def explained(self, error: Exception) -> StokerError:
        """A damaged file is moved aside, so that the next write begins a new one."""
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _DAMAGE_CODES or isinstance(error, DamagedError):
            try:
                self._set_aside()
            except OSError as failure:
                return StokerError(f"{self.path} is damaged ({error}), and cannot be moved: {failure.strerror}")
            return StokerError(f"{self.path} was damaged ({error}); it is now {self._aside.name}, and a new one begins")
        if code == sqlite3.SQLITE_FULL:
            return StokerError(f"the disk that holds {self.path} is full")
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN):
            self.close()  # a connection remembers that it may not write
        if isinstance(error, StokerError):
            return error
        hint = "; is its disk full?" if code == sqlite3.SQLITE_IOERR else ""
        return StokerError(f"cannot use {self.path}: {error}{hint}")

    def close(self) -> None:
        if self._reel:
            with suppress(sqlite3.Error):
                self._reel.database.conn.close()
        self._reel = self._run = None

    def _write(self, take: Take) -> float | None:
        if self._reel and not self.path.exists():
            self.close()
        reel, at, frame, caches = self.reel(), take.at, take.frame, take.caches
        rest_bytes = sum(len(row.sample) + 64 for row in take.traffic) + sum(len(e.text) + 400 for e in take.entries)
        if len(frame) + len(caches) > self._log_bytes // 2:
            needed = about_size(len(frame) + len(caches))
            raise StokerError(f"history.max_size ({about_size(self._max_bytes)}) is too small for frames of {needed}")
        if abs(at - self._tended_at) >= _TEND_S:
            self._tended_at = at
            self._tend(reel, at, take.interval_s)
        self._make_room(reel, len(frame) + len(caches) + rest_bytes)
        unbroken = self._run and 0 <= at - self._run[1] <= take.interval_s + _LONGEST_PAUSE_S
        run = self._run[0] if self._run and unbroken else at
        # After a failure there may be much to catch up on, and the log must hold a whole transaction.
        for first in range(_DROPPED_ROWS, max(len(take.traffic), len(take.entries)), _DROPPED_ROWS):
            with reel.database.conn:
                reel.add_traffic(take.traffic[first : first + _DROPPED_ROWS])
                reel.add_entries(take.entries[first : first + _DROPPED_ROWS])
        with reel.database.conn:
            reel.add_frame(at, run, frame, caches)
            reel.add_traffic(take.traffic[:_DROPPED_ROWS])
            reel.add_entries(take.entries[:_DROPPED_ROWS])
        self._run = run, at
        return reel.extent()[0]

    def _open(self) -> Reel:
        database = Database(sqlite3.connect(self.path), execute_plugins=False)
        try:
            if format_of(database, self.path) == 0:
                database.executescript(f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;")
                database.executescript(f"BEGIN; {SCHEMA} PRAGMA user_version = {HISTORY_VERSION}; COMMIT;")
            database.enable_wal()
            database.executescript(f"""
                PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF; PRAGMA cache_size = -512;
                PRAGMA wal_autocheckpoint = {self._log_bytes // 4 // _PAGE_BYTES};
                PRAGMA journal_size_limit = {self._log_bytes // 2};
            """)
        except BaseException:
            database.conn.close()
            raise
        return Reel(database)

    def _set_aside(self) -> None:
        self.close()
        self.path.replace(self._aside)
        for suffix in ("-wal", "-shm"):
            Path(f"{self.path}{suffix}").unlink(missing_ok=True)

    def _tend(self, reel: Reel, now: float, interval_s: float) -> None:
        while _drop_oldest(reel, now - self._keep_s):
            pass
        thin(reel, now, interval_s)
        with suppress(OSError):
            if self._aside.stat().st_mtime < now - self._keep_s:
                self._aside.unlink()

    def _make_room(self, reel: Reel, incoming_bytes: int) -> None:
        """Freed pages are used again, so the file shrinks only when its bound has."""

        def pages(name: str) -> int:
            return int(reel.rows(f"PRAGMA {name}_count")[0][0])

        room_pages = self._max_pages * _FULLEST_SHARE - incoming_bytes / _PAGE_BYTES
        while pages("page") - pages("freelist") > room_pages:
            oldest = reel.rows("SELECT at FROM frames ORDER BY at LIMIT 2")
            if not _drop_oldest(reel, oldest[1][0] if len(oldest) == 2 else float("inf")):
                break
        while pages("page") > self._max_pages and pages("freelist"):
            before = pages("page")
            reel.database.executescript(f"PRAGMA incremental_vacuum({self._log_bytes // 8 // _PAGE_BYTES})")
            if not self._max_pages < pages("page") < before:
                reel.rows("PRAGMA wal_checkpoint(TRUNCATE)")
                break


def _drop_oldest(reel: Reel, before: float) -> bool:
    """Some of what is older than that. Says whether there was any."""
    connection = reel.database.conn
    changes = connection.total_changes
    with connection:
        for table, time in _TIMES.items():
            oldest = f"SELECT rowid FROM {table} WHERE {time} < ? ORDER BY {time} LIMIT {_DROPPED_ROWS}"
            reel.rows(f"DELETE FROM {table} WHERE rowid IN ({oldest})", before)
    return bool(connection.total_changes > changes)
