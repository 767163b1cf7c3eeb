"""The store as files in the lead's own folder. The node's lock is its fence."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from stoker_agent.database import sqlite_schema as schemas
from stoker_agent.database.interface import Part, Store, StoreError
from stoker_agent.store import open_database
from stoker_fleet.api_keys import KEYS_VERSION, KeyRing
from stoker_fleet.saved import read_saved, save

KEYS_FILE = "keys.json"
_FORMATS = {
    Part.LEDGER: (schemas.LEDGER_SCHEMA, schemas.LEDGER_VERSION),
    Part.USAGE: (schemas.USAGE_SCHEMA, schemas.USAGE_VERSION),
    Part.QUEUE: (schemas.QUEUE_SCHEMA, schemas.QUEUE_VERSION),
}


class FileStore:
    is_remote = False

    def __init__(self, directory: Path, *, simulated: bool = False) -> None:
        self.directory, self.simulated = directory, simulated
        self.keys_path = directory / KEYS_FILE
        self.paths = {
            Part.LEDGER: directory / schemas.LEDGER_FILE,
            Part.USAGE: directory / (schemas.SIMULATED_USAGE_FILE if simulated else schemas.USAGE_FILE),
            Part.QUEUE: directory / (schemas.SIMULATED_QUEUE_FILE if simulated else schemas.QUEUE_FILE),
        }

    def connect(self, part: Part) -> "FileConnection":
        return FileConnection(self.paths[part], part)

    def read_keys(self) -> KeyRing | None:
        return read_saved(self.keys_path, KeyRing, KEYS_VERSION)

    def save_keys(self, ring: KeyRing, said: str, actor: str) -> None:
        save(self.keys_path, msgspec.json.encode(ring))


class FileConnection:
    def __init__(self, path: Path, part: Part) -> None:
        self._path, self._part = path, part
        try:
            self._connection = open_database(path, *_FORMATS[part]).conn
            self._connection.execute("PRAGMA synchronous = FULL")
        except sqlite3.Error as error:
            verb = "use" if part is Part.USAGE else "open"  # that one is opened for each use
            remedy = "; move it away to start afresh" if part is Part.LEDGER else ""
            raise StoreError(f"cannot {verb} {path}: {error}{remedy}") from error

    @contextmanager
    def transaction(self, *, snapshot: bool = False) -> Iterator[None]:
        """The queue's take the write lock at once, unless a `snapshot`: only then does SQLite wait for a backup."""
        try:
            with self._connection:
                self._connection.execute("BEGIN IMMEDIATE" if self._part is Part.QUEUE and not snapshot else "BEGIN")
                yield
        except sqlite3.Error as error:
            raise StoreError(f"cannot use {self._path}: {error}") from error

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    def executemany(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(statement, rows)

    def stream(self, query: str) -> Iterator[Any]:
        return self._connection.execute(query)

    def audit(self, subject: str, text: str, actor: str) -> None:
        """The node's journal lies beside these files, and has the line."""

    def close(self) -> None:
        self._connection.close()


def as_store(place: Store | Path, *, simulated: bool = False) -> Store:
    return FileStore(place, simulated=simulated) if isinstance(place, Path) else place
