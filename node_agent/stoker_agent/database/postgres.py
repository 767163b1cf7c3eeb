"""The store in PostgreSQL, which a lead on any host can carry on from."""

import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import psycopg
from psycopg.types.numeric import IntLoader

from stoker_agent.database.interface import DeposedError, Part, StoreError, decode_keys
from stoker_agent.database.postgres_schema import SCHEMA, SCHEMA_VERSION
from stoker_agent.database.watchdog import Watchdog
from stoker_fleet.api_keys import KeyRing

KEPT_AUDIT_LINES = 100_000
_PATIENCE_S = {Part.LEDGER: 2.0, Part.QUEUE: 5.0, Part.USAGE: 10.0, None: 5.0}  # for each statement
_CREATION_PATIENCE_S = 20.0
_IDLE_S = 3.0  # then the server ends a lead's transaction, so that a frozen lead cannot hold up the next
_CONNECT_TIMEOUT_S = 2  # libpq's least; for each address
_REST_S = 1.0  # after the server was silent, calls fail at once, so that those that queued up do not each wait
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 500, 4 * 2**20
# Every query has an index, and a queue grows faster than its statistics are kept up.
_SESSION = """
    SET search_path = {schema}; SET enable_seqscan = off; SET jit = off; SET extra_float_digits = 3;
    SET default_transaction_isolation = 'read committed';
    SET statement_timeout = {patience_ms}; SET idle_in_transaction_session_timeout = {idle_ms};
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""


class PostgresStore:
    is_remote = True

    def __init__(self, url: str, password_file: str | None, epoch: int | None, *, simulated: bool = False) -> None:
        self.url, self.password_file, self.epoch = url, password_file, epoch
        self.schema = "stoker_simulated" if simulated else "stoker"  # so that nothing made up enters a real bill

    def connect(self, part: Part | None = None, patience_s: float | None = None) -> "PostgresConnection":
        return PostgresConnection(self, part, patience_s or _PATIENCE_S[part])

    def read_keys(self) -> KeyRing | None:
        with closing(self.connect()) as database, database.transaction():
            rows = database.execute("SELECT ring FROM keys")
        return decode_keys(rows[0][0]) if rows else None

    def save_keys(self, ring: KeyRing, said: str, actor: str) -> None:
        with closing(self.connect()) as database, database.transaction():
            statement = "INSERT INTO keys VALUES (0, ?) ON CONFLICT (id) DO UPDATE SET ring = excluded.ring"
            database.execute(statement, [msgspec.json.encode(ring)])
            database.audit("keys", said, actor)


class PostgresConnection:
    """It connects when it is first used, and again after any loss."""

    def __init__(self, store: PostgresStore, part: Part | None, patience_s: float) -> None:
        self._store, self._part, self._patience_s = store, part, patience_s
        self._link: tuple[psycopg.Connection[Any], Watchdog] | None = None
        self._has_schema = False
        self._silence, self._rests_until_s = "", 0.0

    @contextmanager
    def transaction(self, *, snapshot: bool = False) -> Iterator[None]:
        if time.monotonic() < self._rests_until_s:
            raise StoreError(self._silence)
        try:
            self._begin("BEGIN ISOLATION LEVEL REPEATABLE READ" if snapshot else "BEGIN")
            if not self._has_schema:
                self._prepare_schema()
            if self._store.epoch is not None:
                self._check_fence()
            yield
            self.execute("COMMIT")
            self._has_schema = True
        except psycopg.Error as error:
            raise self._give_up(error) from None  # its details may quote a row, and so a prompt
        except BaseException:
            self._roll_back()
            raise

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._watched() as connection:
            cursor = connection.execute(_translated(statement), _stored(values))
            return [_loaded(row) for row in cursor.fetchall()] if cursor.description else []

    def executemany(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        rest = map(_stored, rows)
        while some := _next_rows(rest):
            with self._watched() as connection:
                connection.cursor().executemany(_translated(statement), some)

    def stream(self, query: str) -> Iterator[Any]:
        self.execute(f"DECLARE streamed NO SCROLL CURSOR FOR {query}")
        while rows := self.execute("FETCH 32 FROM streamed"):
            yield from rows
        self.execute("CLOSE streamed")

    def audit(self, subject: str, text: str, actor: str) -> None:
        statement = "INSERT INTO audit (at, subject, text, actor) VALUES (?, ?, ?, ?) RETURNING id"
        ((newest,),) = self.execute(statement, (time.time(), subject, text, actor))
        self.execute("DELETE FROM audit WHERE id <= ?", [newest - KEPT_AUDIT_LINES])

    def close(self) -> None:
        if self._link:
            connection, watchdog = self._link
            self._link, self._has_schema = None, False
            connection.close()
            watchdog.close()

    @contextmanager
    def _watched(self, patience_s: float | None = None) -> Iterator[psycopg.Connection[Any]]:
        assert self._link, "a statement needs a transaction"
        connection, watchdog = self._link
        with watchdog.within((patience_s or self._patience_s) + 0.25):  # a server that is well gives up first
            yield connection

    def _begin(self, statement: str) -> None:
        if self._link:
            try:
                self.execute(statement)
                return
            except psycopg.Error:
                if self._link[1].has_cut:
                    raise
                self.close()  # the server has restarted since it was last used
        self._open()
        self.execute(statement)

    def _open(self) -> None:
        store = self._store
        connection = psycopg.connect(
            store.url,
            autocommit=True,
            password=store.password_file and _read_password(store.password_file),
            connect_timeout=_CONNECT_TIMEOUT_S,
            client_encoding="utf8",
            fallback_application_name="stoker",
            target_session_attrs="read-write",
        )
        self._link = connection, Watchdog(connection.fileno())
        connection.adapters.register_loader("numeric", IntLoader)  # which only sums of whole numbers are
        idle_s = self._patience_s if store.epoch is None else _IDLE_S
        limits = {"patience_ms": int(self._patience_s * 1000), "idle_ms": int(idle_s * 1000)}
        with self._watched():
            connection.execute(_SESSION.format(schema=store.schema, **limits))
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            self.close()
            raise StoreError(f"the store's encoding is {encoding}; create the database with ENCODING 'UTF8'")

    def _prepare_schema(self) -> None:
        schema = self._store.schema
        exists = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'format'"
        if not self.execute(exists, [schema]):
            self.execute("SELECT pg_advisory_xact_lock(?)", [zlib.crc32(schema.encode())])
            if not self.execute(exists, [schema]):
                if not self.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", [schema]):
                    self.execute(f"CREATE SCHEMA {schema}")
                with self._watched(_CREATION_PATIENCE_S) as connection:
                    connection.execute(SCHEMA, prepare=False)
        ((found,),) = self.execute(f"SELECT version FROM {schema}.format")
        if found > SCHEMA_VERSION:
            raise StoreError(f"the store has format {found}, from a newer Stoker; this one reads {SCHEMA_VERSION}")

    def _check_fence(self) -> None:
        """The row's lock keeps the epoch as it is. The other waits out an own transaction that was given up on."""
        turn = zlib.crc32(f"{self._store.schema}.{self._part}".encode())
        ((epoch, _),) = self.execute("SELECT epoch, pg_advisory_xact_lock(?) FROM lease FOR KEY SHARE", [turn])
        if epoch != self._store.epoch:
            raise DeposedError(f"this node no longer leads: its epoch is {self._store.epoch}, and the store's {epoch}")

    def _roll_back(self) -> None:
        if self._link:
            with suppress(psycopg.Error):
                self.execute("ROLLBACK")
                return
            self.close()

    def _give_up(self, error: psycopg.Error) -> StoreError:
        is_silent = isinstance(error, psycopg.errors.ConnectionTimeout) or bool(self._link and self._link[1].has_cut)
        self.close()
        if not is_silent:
            cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
            return StoreError(f"cannot use the store: {cause}")
        self._silence, self._rests_until_s = "the store does not answer", time.monotonic() + _REST_S
        return StoreError(self._silence)


def _read_password(path: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            password = file.read(4096).strip("\r\n")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise StoreError(f"cannot read {path}: {cause}") from None
    if not password or not password.isprintable():
        raise StoreError(f"{path} must hold the store's password alone, on one line")
    return password


def _next_rows(rows: Iterator[list[object]]) -> list[list[object]]:
    some, size_bytes = [], 0
    for row in rows:
        some.append(row)
        size_bytes += sum(len(each) for each in row if isinstance(each, str | bytes))
        if len(some) == _ROWS_AT_ONCE or size_bytes >= _BYTES_AT_ONCE:
            break
    return some


@lru_cache(maxsize=512)
def _translated(statement: str) -> str:
    without_hints = re.sub(r" INDEXED BY \w+", "", statement).replace("CROSS JOIN", "JOIN")
    return without_hints.replace("%", "%%").replace("?", "%s")


def _stored(values: Sequence[object]) -> list[object]:
    """PostgreSQL's text cannot hold NUL, so U+0001 escapes it. A truth goes as text, which fits a number too."""
    texts = (str(int(each)) if isinstance(each, bool) else each for each in values)
    return [each.replace("\1", "\1b").replace("\0", "\1a") if isinstance(each, str) else each for each in texts]


def _loaded(row: Sequence[object]) -> tuple[object, ...]:
    return tuple(each.replace("\1a", "\0").replace("\1b", "\1") if isinstance(each, str) else each for each in row)
