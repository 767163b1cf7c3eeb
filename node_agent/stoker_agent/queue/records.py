"""The queue's database. Every change is one transaction, which is on disk when it ends."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from stoker_agent.store import open_database
from stoker_core.errors import StokerError
from stoker_fleet.queue import QueueSettings

QUEUE_FILE = "queue.db"
SIMULATED_QUEUE_FILE = "simulated-queue.db"  # so that no real batch is ever answered with made-up text
QUEUE_VERSION = 1
# An item is a row of `pending` until it becomes a row of `results`, whose key admits only one. Its body lies apart,
# so that taking a lease rewrites a few bytes.
_SCHEMA = """
    CREATE TABLE queue (identity TEXT NOT NULL, settings BLOB NOT NULL, credit_serial INTEGER NOT NULL, credit BLOB);
    INSERT INTO queue VALUES (lower(hex(randomblob(16))), '{}', 0, NULL);
    CREATE TABLE lanes (
        id INTEGER PRIMARY KEY, model TEXT NOT NULL, tenant TEXT NOT NULL, bytes INTEGER NOT NULL DEFAULT 0,
        succeeded INTEGER NOT NULL DEFAULT 0, failed INTEGER NOT NULL DEFAULT 0, turn INTEGER NOT NULL DEFAULT 0,
        UNIQUE (model, tenant)
    );
    CREATE TABLE batches (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, lane INTEGER NOT NULL, state TEXT NOT NULL,
        created_at REAL NOT NULL, ended_at REAL, fetched INTEGER NOT NULL DEFAULT 0, items INTEGER NOT NULL,
        succeeded INTEGER NOT NULL DEFAULT 0, failed INTEGER NOT NULL DEFAULT 0,
        bytes INTEGER NOT NULL DEFAULT 0, result_bytes INTEGER NOT NULL DEFAULT 0,
        input_tokens INTEGER NOT NULL DEFAULT 0, cached_tokens INTEGER NOT NULL DEFAULT 0,
        output_tokens INTEGER NOT NULL DEFAULT 0, origin BLOB NOT NULL
    );
    CREATE INDEX batches_by_end ON batches (ended_at, lane);
    CREATE INDEX fetched_batches ON batches (ended_at) WHERE fetched;
    CREATE TRIGGER batch_resized AFTER UPDATE OF bytes ON batches BEGIN
        UPDATE lanes SET bytes = bytes + new.bytes - old.bytes WHERE id = new.lane;
    END;
    CREATE TABLE pending (
        id INTEGER PRIMARY KEY, batch INTEGER NOT NULL, position INTEGER NOT NULL, lane INTEGER NOT NULL,
        lease INTEGER, holder TEXT, not_before REAL NOT NULL DEFAULT 0,
        faults INTEGER NOT NULL DEFAULT 0, losses INTEGER NOT NULL DEFAULT 0, reference TEXT
    );
    CREATE INDEX pending_by_batch ON pending (batch);
    CREATE INDEX waiting ON pending (lane, id, not_before) WHERE lease IS NULL;
    CREATE UNIQUE INDEX leased ON pending (lease) WHERE lease IS NOT NULL;
    CREATE TABLE bodies (item INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE results (
        batch INTEGER NOT NULL, position INTEGER NOT NULL, reference TEXT, succeeded INTEGER NOT NULL, content BLOB,
        PRIMARY KEY (batch, position)
    );
    CREATE TABLE unbilled (
        minute INTEGER NOT NULL, key TEXT NOT NULL, tenant TEXT NOT NULL, model TEXT NOT NULL,
        requests INTEGER NOT NULL, input_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL, affinity_requests INTEGER NOT NULL, PRIMARY KEY (minute, key, tenant, model)
    );
    CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT, batch TEXT NOT NULL, name TEXT NOT NULL, body BLOB NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0, due_at REAL NOT NULL
    );
    CREATE INDEX events_by_batch ON events (batch);
"""
LEASED = "pending INDEXED BY leased"  # with `lease IS NOT NULL`, so that a deep backlog is never scanned


class Records:
    """For one thread."""

    def __init__(self, path: Path) -> None:
        try:
            self._connection = open_database(path, _SCHEMA, QUEUE_VERSION).conn
            self._connection.execute("PRAGMA synchronous = FULL")
            self.identity: str = self.value("SELECT identity FROM queue")
        except sqlite3.Error as error:
            raise StokerError(f"cannot open {path}: {error}") from error

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._connection:
                self._connection.execute("BEGIN")
                yield
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise StokerError(f"cannot use the queue's records: {error}") from error

    def rows(self, statement: str, *values: object) -> list[Any]:
        return self._connection.execute(statement, values).fetchall()

    def value(self, statement: str, *values: object) -> Any:
        """The first row's first column, or None."""
        rows = self.rows(statement, *values)
        return rows[0][0] if rows else None

    def insert(self, statement: str, *values: object) -> int:
        """Gives the new row's id."""
        return self._connection.execute(statement, values).lastrowid or 0

    def settings(self) -> QueueSettings:
        return msgspec.json.decode(self.value("SELECT settings FROM queue"), type=QueueSettings)

    def change_settings(self, **changes: object) -> None:
        settings = msgspec.structs.replace(self.settings(), **changes)
        self.rows("UPDATE queue SET settings = ?", msgspec.json.encode(settings))
