"""What the lead must remember: every operation, which is also the audit trail, and a few settings."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from sqlite_utils import Database

from stoker_agent.lead.plans import Plan
from stoker_agent.store import open_database
from stoker_core.errors import StokerError
from stoker_fleet.operation import AutopilotMode, Operation, OperationState

LEDGER_FILE = "lead.db"
LEDGER_VERSION = 1
KEPT_OPERATIONS = 10_000
_SCHEMA = """
    CREATE TABLE operations (id INTEGER PRIMARY KEY, ended INTEGER NOT NULL, operation TEXT NOT NULL, plan TEXT);
    CREATE TABLE settings (id INTEGER PRIMARY KEY, settings TEXT NOT NULL);
"""


class Settings(Struct, frozen=True):
    epoch: int = 0
    autopilot: tuple[AutopilotMode, AutopilotMode] | None = None  # the fleet file's, and an operator's in its place
    ceilings: dict[str, int] = {}  # by model
    replacements: dict[str, int] = {}  # for each halted worker, the operation that was begun to stand in for it


class Ledger:
    def __init__(self, database: Database) -> None:
        self._database = database
        rows = self._run("SELECT settings FROM settings")
        self.settings: Settings = _read(rows[0][0], Settings) if rows else Settings()

    def change_settings(self, **changes: object) -> None:
        settings = msgspec.structs.replace(self.settings, **changes)
        self._run("INSERT OR REPLACE INTO settings VALUES (0, ?)", _text(settings))
        self.settings = settings

    def next_id(self) -> int:
        return 1 + int(self._run("SELECT coalesce(max(id), 0) FROM operations")[0][0])

    def save(self, operation: Operation, plan: Plan | None) -> None:
        ended = operation.ended_at is not None
        row = (operation.id, ended, _text(operation), None if ended else _text(plan))
        self._run("INSERT OR REPLACE INTO operations VALUES (?, ?, ?, ?)", *row)
        if ended:
            self._run("DELETE FROM operations WHERE ended AND id <= ?", operation.id - KEPT_OPERATIONS)

    def unfinished(self) -> list[tuple[Operation, Plan]]:
        rows = self._run("SELECT operation, plan FROM operations WHERE NOT ended ORDER BY id")
        return [(_read(operation, Operation), _read(plan, Plan)) for operation, plan in rows]

    def history(self, count: int, before_id: int | None = None) -> list[Operation]:
        """Oldest first."""
        query = "SELECT operation FROM operations WHERE id < ? ORDER BY id DESC LIMIT ?"
        rows = self._run(query, self.next_id() if before_id is None else before_id, count)
        return [_read(row[0], Operation) for row in reversed(rows)]

    def _run(self, statement: str, *values: object) -> list[tuple[str, ...]]:
        try:
            with self._database.conn:
                return list(self._database.execute(statement, values))
        except sqlite3.Error as error:
            raise StokerError(f"cannot use the lead's records: {error}") from error


@contextmanager
def open_ledger(directory: Path) -> Iterator[Ledger]:
    """The caller holds the node's lock."""
    path = directory / LEDGER_FILE
    try:
        database = open_database(path, _SCHEMA, LEDGER_VERSION)
    except sqlite3.Error as error:
        raise StokerError(f"cannot open {path}: {error}; move it away to start afresh") from error
    with closing(database):
        yield Ledger(database)


def abandon_operations(directory: Path, now: float) -> None:
    """For a fleet that starts anew. The history stays."""
    if (directory / LEDGER_FILE).exists():
        with open_ledger(directory) as ledger:
            ledger.change_settings(autopilot=None, ceilings={}, replacements={})
            for operation, _ in ledger.unfinished():
                operation.end(OperationState.CANCELLED, now)
                operation.cause = "the fleet was started anew"
                ledger.save(operation, None)


def _read(text: str, record_type: Any) -> Any:
    try:
        return msgspec.json.decode(text, type=record_type)
    except msgspec.DecodeError as error:
        raise StokerError(f"{LEDGER_FILE} is damaged ({error}); move it away to start afresh") from error


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()
