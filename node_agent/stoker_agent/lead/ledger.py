"""What the lead must remember: every operation, which is also the audit trail, and a few settings."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from stoker_agent.database.files import as_store
from stoker_agent.database.hurried import Hurried
from stoker_agent.database.interface import Part, Store
from stoker_agent.database.sqlite_schema import LEDGER_FILE as LEDGER_FILE
from stoker_agent.database.sqlite_schema import LEDGER_VERSION as LEDGER_VERSION
from stoker_agent.lead.plans import Plan
from stoker_core.errors import StokerError
from stoker_fleet.operation import AutopilotMode, Operation, OperationState

KEPT_OPERATIONS = 10_000
_DAMAGED_FILE = LEDGER_FILE + " is damaged ({}); move it away to start afresh"
_SAVE_SETTINGS = "INSERT INTO settings VALUES (0, ?) ON CONFLICT (id) DO UPDATE SET settings = excluded.settings"
_SAVE_OPERATION = """
    INSERT INTO operations VALUES (?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET ended = excluded.ended, operation = excluded.operation, plan = excluded.plan
"""

Statement = tuple[str, tuple[object, ...]]


class Settings(Struct, frozen=True):
    epoch: int = 0
    autopilot: tuple[AutopilotMode, AutopilotMode] | None = None  # the fleet file's, and an operator's in its place
    ceilings: dict[str, int] = {}  # by model
    replacements: dict[str, int] = {}  # for each halted worker, the operation that was begun to stand in for it


class Ledger:
    """A write that fails may still have reached the store, so each leaves a statement that puts its row right."""

    def __init__(self, store: Store) -> None:
        self._database = store.connect(Part.LEDGER)
        self._hurried = Hurried() if store.is_remote else None
        self._damage = "the ledger is damaged ({})" if store.is_remote else _DAMAGED_FILE
        self._owed: dict[int | None, Statement] = {}  # by operation; None for the settings
        try:
            rows = self._run("SELECT settings FROM settings")
            self.settings: Settings = self._read(rows[0][0], Settings) if rows else Settings()
            self._last_id: int = self._run("SELECT coalesce(max(id), 0) FROM operations")[0][0]
        except StokerError:
            self.close()
            raise

    def change_settings(self, **changes: object) -> None:
        settings = msgspec.structs.replace(self.settings, **changes)
        self._write(None, [(_SAVE_SETTINGS, (_text(settings),))], (_SAVE_SETTINGS, (_text(self.settings),)))
        self.settings = settings

    def next_id(self) -> int:
        return 1 + self._last_id

    def save(self, operation: Operation, plan: Plan | None) -> None:
        """If it fails, a new operation is not begun, and one under way is saved with the next write."""
        ended = operation.ended_at is not None
        statements: list[Statement] = [
            (_SAVE_OPERATION, (operation.id, ended, _text(operation), None if ended else _text(plan)))
        ]
        if ended:
            statements.append(("DELETE FROM operations WHERE ended AND id <= ?", (operation.id - KEPT_OPERATIONS,)))
        removal = ("DELETE FROM operations WHERE id = ?", (operation.id,))
        self._write(operation.id, statements, removal if operation.id > self._last_id else statements[0])
        self._last_id = max(self._last_id, operation.id)

    def catch_up(self) -> None:
        """Saves what could not be saved before, if there is any."""
        if self._owed:
            self._settle([])

    def unfinished(self) -> list[tuple[Operation, Plan]]:
        rows = self._run("SELECT operation, plan FROM operations WHERE NOT ended ORDER BY id")
        return [(self._read(operation, Operation), self._read(plan, Plan)) for operation, plan in rows]

    def history(self, count: int, before_id: int | None = None) -> list[Operation]:
        """Oldest first."""
        query = "SELECT operation FROM operations WHERE id < ? ORDER BY id DESC LIMIT ?"
        rows = self._run(query, self.next_id() if before_id is None else before_id, count)
        return [self._read(row[0], Operation) for row in reversed(rows)]

    def close(self) -> None:
        if self._hurried:
            self._hurried.finish(self._database.close)
        else:
            self._database.close()

    def _write(self, key: int | None, statements: list[Statement], if_it_fails: Statement) -> None:
        try:
            self._settle(statements)
        except StokerError:
            self._owed[key] = if_it_fails
            raise

    def _settle(self, statements: list[Statement]) -> None:
        self._transact([*self._owed.values(), *statements])
        self._owed.clear()

    def _run(self, query: str, *values: object) -> list[Any]:
        """It writes nothing, so a full disk does not stop it."""
        return self._transact([(query, values)])

    def _transact(self, statements: list[Statement]) -> list[Any]:
        """Gives the last one's rows."""

        def transact() -> list[Any]:
            with self._database.transaction():
                return [self._database.execute(*statement) for statement in statements][-1]

        return self._hurried.call(transact) if self._hurried else transact()

    def _read(self, text: str, record_type: Any) -> Any:
        try:
            return msgspec.json.decode(text, type=record_type)
        except msgspec.DecodeError as error:
            raise StokerError(self._damage.format(error)) from error


@contextmanager
def open_ledger(directory: Path | Store) -> Iterator[Ledger]:
    """For files, the caller holds the node's lock."""
    with closing(Ledger(as_store(directory))) as ledger:
        yield ledger


def abandon_operations(directory: Path, now: float) -> None:
    """For a fleet that starts anew. The history stays."""
    if (directory / LEDGER_FILE).exists():
        with open_ledger(directory) as ledger:
            ledger.change_settings(autopilot=None, ceilings={}, replacements={})
            for operation, _ in ledger.unfinished():
                operation.end(OperationState.CANCELLED, now)
                operation.cause = "the fleet was started anew"
                ledger.save(operation, None)


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()
