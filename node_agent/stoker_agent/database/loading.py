"""Puts rows in the place of all that a store holds."""

import hashlib
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from stoker_agent.database.contents import COPY_PATIENCE_S, TABLES, Row, with_single_rows
from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import Connection, Part, StoreError, decode_keys
from stoker_agent.database.postgres_schema import NUMBERED_TABLES

if TYPE_CHECKING:
    from stoker_agent.database.postgres import PostgresStore

# A lead writes to the others by merely running.
_TABLES_OF_NOTE = ("operations", "keys", "uses", "batches", "unbilled")


class OccupiedError(StoreError):
    def __init__(self, table: str) -> None:
        super().__init__(f"the store holds other data (in `{table}`), so nothing was changed")


def fingerprint(rows: Iterable[Row]) -> str:
    """Without the audit, whose source, the node's journal, goes on after a migration."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(b"" if row[0] == "audit" else msgspec.msgpack.encode(row))
    return digest.hexdigest()


def last_migrated(store: "PostgresStore") -> str | None:
    """The fingerprint of the files that it was filled from."""
    with closing(store.connect()) as database, database.transaction(snapshot=True):
        found: str | None = database.execute("SELECT migrated FROM format")[0][0]
    return found


def check_vacant(store: "FileStore | PostgresStore") -> None:
    if not isinstance(store, FileStore):
        with closing(store.connect()) as database, database.transaction():
            _check_no_rows(database, _TABLES_OF_NOTE)
        return
    if store.keys_path.exists():
        raise OccupiedError("keys")
    for part in (part for part in Part if store.paths[part].exists()):
        with closing(store.connect(part)) as file, file.transaction():
            _check_no_rows(file, [table for table in _TABLES_OF_NOTE if TABLES[table].part is part])


def load_postgres(store: "PostgresStore", rows: Iterable[Row], *, replace: bool, migrated: str = "") -> None:
    """All or nothing. The epoch rises, so that no earlier lead writes over it."""
    with closing(store.connect(patience_s=COPY_PATIENCE_S)) as database, database.transaction():
        ((holder, is_live),) = database.execute("SELECT holder, expires_at > clock_timestamp() FROM lease FOR UPDATE")
        if holder and is_live:
            raise StoreError(f"{holder} leads the fleet from this store; stop every agent first")
        if not replace:
            _check_no_rows(database, _TABLES_OF_NOTE)
        for table in TABLES:
            database.execute(f"DELETE FROM {table}")
        _insert(dict.fromkeys(TABLES, database), rows)
        for table in NUMBERED_TABLES:
            sequence = f"pg_get_serial_sequence('{table}', 'id')"
            database.execute(f"SELECT setval({sequence}, greatest(max(id), nextval({sequence}))) FROM {table}")
        led_before = "SELECT max((settings::json ->> 'epoch')::bigint) FROM settings"
        database.execute(f"UPDATE lease SET epoch = 1 + greatest(epoch, ({led_before})), holder = NULL")
        database.execute("UPDATE format SET migrated = ?", [migrated])


def load_files(store: FileStore, rows: Iterable[Row]) -> Path | None:
    """The caller holds the node's lock. Gives the folder that now has the files that were there, if any were."""
    with tempfile.TemporaryDirectory(dir=store.directory, prefix="restoring-") as folder:
        draft = FileStore(Path(folder), simulated=store.simulated)
        _fill_files(draft, rows)
        old = [
            path.with_name(path.name + suffix) for path in store.paths.values() for suffix in ("", "-wal", "-shm")
        ] + [store.keys_path]
        aside = None
        if old := [path for path in old if path.exists()]:
            aside = Path(tempfile.mkdtemp(dir=store.directory, prefix=time.strftime("replaced-%Y%m%d-")))
            for path in old:
                path.rename(aside / path.name)
        for path in draft.directory.iterdir():
            path.chmod(0o600)
            path.rename(store.directory / path.name)
    return aside


def _fill_files(draft: FileStore, rows: Iterable[Row]) -> None:
    def without_keys() -> Iterable[Row]:
        for table, values in rows:
            if table == "keys":
                draft.save_keys(decode_keys(values[1]), "restored", "")
            elif TABLES[table].part:
                yield table, values

    with ExitStack() as stack:
        files = {part: stack.enter_context(closing(draft.connect(part))) for part in Part}
        for file in files.values():
            stack.enter_context(file.transaction())
        databases = {name: files[table.part] for name, table in TABLES.items() if table.part}
        for name, database in databases.items():
            database.execute(f"DELETE FROM {name}")
        _insert(databases, without_keys())


def _insert(databases: Mapping[str, Connection], rows: Iterable[Row]) -> None:
    for table, own in groupby(with_single_rows(rows), itemgetter(0)):
        statement = f"INSERT INTO {table} VALUES ({', '.join('?' * TABLES[table].columns)})"
        databases[table].executemany(statement, map(itemgetter(1), own))


def _check_no_rows(database: Connection, tables: Iterable[str]) -> None:
    for table in tables:
        if database.execute(f"SELECT 1 FROM {table} LIMIT 1"):
            raise OccupiedError(table)
