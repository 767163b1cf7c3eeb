"""An agent's incidents on disk. Nothing here fails: detection and paging go on without the file."""

import logging
import sqlite3
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from sqlite_utils import Database

from stoker_agent.store import open_database
from stoker_core.errors import StokerError
from stoker_fleet.incident import Incident, Severity

log = logging.getLogger(__name__)

ARCHIVE_VERSION = 1
FILE_NAME = "incidents.db"
_SCHEMA = "CREATE TABLE incidents (id TEXT PRIMARY KEY, record TEXT NOT NULL);"
_FAILURES = (sqlite3.Error, OSError, StokerError)


class Case(Struct):
    """An incident, and which of its pages have been delivered."""

    incident: Incident
    paged_as: Severity | None = None
    end_paged: bool = False
    silence_ends: float = 0.0  # Unix time; it outlasts the incident, for the next of its kind and scope
    triaged_at: float = 0.0  # Unix time; of two copies, the later one has what people last said


class Archive:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._database: Database | None = None
        self.trouble: str | None = None

    def load(self) -> list[Case]:
        """Oldest first. A damaged file is set aside, and one from a newer Stoker left as it is."""
        if not self._path.exists():  # most agents never have an incident
            return []
        try:
            rows = self._opened().execute("SELECT record FROM incidents").fetchall()
        except _FAILURES as error:
            self._fail(error)
            return []
        cases = []
        for (record,) in rows:
            try:
                cases.append(msgspec.json.decode(record, type=Case))
            except (ValueError, TypeError) as error:
                log.warning("skipping an incident in %s: %s", self._path, error)
        return sorted(cases, key=lambda case: case.incident.opened_at)

    def save(self, cases: list[Case], forgotten_ids: list[str]) -> bool:
        """All or nothing."""
        rows = [(case.incident.id, msgspec.json.encode(case).decode()) for case in cases]
        try:
            with (connection := self._opened().conn):
                connection.executemany("DELETE FROM incidents WHERE id = ?", [(each,) for each in forgotten_ids])
                connection.executemany("INSERT OR REPLACE INTO incidents VALUES (?, ?)", rows)
        except _FAILURES as error:
            self._fail(error)
            return False
        self.trouble = None
        return True

    def close(self) -> None:
        if self._database is not None:
            with suppress(sqlite3.Error):
                self._database.close()
        self._database = None

    def _opened(self) -> Database:
        if self._database is None:
            self._database = open_database(self._path, _SCHEMA, ARCHIVE_VERSION)
        return self._database

    def _fail(self, error: Exception) -> None:
        self.close()
        trouble = f"cannot use {self._path}: {error}"
        if _is_damage(error):
            with suppress(OSError):
                self._path.replace(aside := self._path.with_suffix(".damaged"))
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                trouble += f"; it is now {aside.name}"
        if trouble != self.trouble:
            log.warning("%s", trouble)
        self.trouble = trouble


def _is_damage(error: Exception) -> bool:
    """SQLITE_ERROR is what a missing table or column gives."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
