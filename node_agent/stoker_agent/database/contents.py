"""A store's whole content as rows, which are the same for both kinds."""

import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import Connection, Part, StoreError, decode_keys

if TYPE_CHECKING:
    from stoker_agent.database.postgres import PostgresStore


class Table(NamedTuple):
    part: Part | None  # None where SQLite has no such table
    columns: int
    truth_column: int | None = None  # which SQLite keeps as a number


TABLES = {
    "operations": Table(Part.LEDGER, 4, truth_column=1),
    "settings": Table(Part.LEDGER, 2),
    "uses": Table(Part.USAGE, 15),
    "gpu_time": Table(Part.USAGE, 5),
    "gpu_clock": Table(Part.USAGE, 1),
    "sources": Table(Part.USAGE, 3),
    "queue": Table(Part.QUEUE, 4),
    "lanes": Table(Part.QUEUE, 7),
    "batches": Table(Part.QUEUE, 16, truth_column=6),
    "pending": Table(Part.QUEUE, 10),
    "bodies": Table(Part.QUEUE, 2),
    "results": Table(Part.QUEUE, 5),
    "unbilled": Table(Part.QUEUE, 9),
    "events": Table(Part.QUEUE, 6),
    "keys": Table(None, 2),
    "audit": Table(None, 5),
}
Row = tuple[str, tuple[Any, ...]]  # with its table's name

COPY_PATIENCE_S = 120.0  # for each statement
_AUDIT_IN_JOURNAL = """
    SELECT id, at, subject, text, actor FROM events JOIN actors ON event = id WHERE subject IN ('keys', 'queue')
"""


class Tally(msgspec.Struct, frozen=True):
    operations: int
    keys: int
    usage_rows: int
    batches: int
    unfinished_items: int

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in msgspec.structs.asdict(self).items())


def tally(rows: Iterable[Row]) -> Tally:
    counts: Counter[str] = Counter()
    for table, values in rows:
        counts[table] += len(decode_keys(values[1]).keys) if table == "keys" else 1
    return Tally(*(counts[table] for table in ("operations", "keys", "uses", "batches", "pending")))


@contextmanager
def snapshot(store: "FileStore | PostgresStore") -> Iterator[Iterator[Row]]:
    """Of one moment, while the lead goes on."""
    with ExitStack() as stack:
        if isinstance(store, FileStore):
            yield _rows_of_files(store, _begin_reading(store, stack))
        else:
            database = stack.enter_context(closing(store.connect(patience_s=COPY_PATIENCE_S)))
            stack.enter_context(database.transaction(snapshot=True))
            yield (row for table in TABLES for row in _rows_of(database, table))


def _begin_reading(store: FileStore, stack: ExitStack) -> dict[Part, Connection]:
    """The queue is held still meanwhile, so that its outbox and the usage agree on what has been billed."""
    parts = [part for part in Part if store.paths[part].exists()]
    databases: dict[Part, Connection] = {part: stack.enter_context(closing(store.connect(part))) for part in parts}
    with ExitStack() as briefly:
        if Part.QUEUE in parts:
            holder = briefly.enter_context(closing(store.connect(Part.QUEUE)))
            briefly.enter_context(holder.transaction())
        for database in databases.values():
            stack.enter_context(database.transaction(snapshot=True))
            database.execute("SELECT count(*) FROM sqlite_master")  # the first read fixes what it sees
    return databases


def _rows_of_files(store: FileStore, databases: dict[Part, Connection]) -> Iterator[Row]:
    ring = store.read_keys()
    for name, table in TABLES.items():
        if table.part and table.part in databases:
            yield from _rows_of(databases[table.part], name)
    if ring:
        yield "keys", (0, msgspec.json.encode(ring))
    if (journal := store.directory / "node.db").exists():
        try:
            with closing(sqlite3.connect(journal)) as connection:
                if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'actors'").fetchall():
                    yield from (("audit", values) for values in connection.execute(_AUDIT_IN_JOURNAL).fetchall())
        except sqlite3.Error as error:
            raise StoreError(f"cannot read {journal}: {error}") from error


def _rows_of(database: Connection, name: str) -> Iterator[Row]:
    truth = TABLES[name].truth_column
    for values in database.stream(f"SELECT * FROM {name}"):
        yield name, tuple(bool(value) if place == truth else value for place, value in enumerate(values))


def with_single_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Two tables always have one row, which a lead that never used its queue or usage has yet to make."""
    missing = {"queue": (secrets.token_hex(16), b"{}", 0, None), "gpu_clock": (0.0,)}
    for row in rows:
        missing.pop(row[0], None)
        yield row
    yield from missing.items()
