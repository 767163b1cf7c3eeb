"""What a node must remember across restarts of its agent: what operators asked for, its processes, and its journal."""

import fcntl
import logging
import os
import sqlite3
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from sqlite_utils import Database

from stoker_agent.workers.record import WorkerRecord
from stoker_core.cache_report import TierName
from stoker_core.errors import StokerError
from stoker_core.protocol import Availability, Role
from stoker_core.speculation.settings import DraftLength
from stoker_fleet.control import MAX_EVENTS
from stoker_fleet.event import Event
from stoker_fleet.release import Release
from stoker_fleet.split import Split
from stoker_fleet.stored import Version

log = logging.getLogger(__name__)

STORE_VERSION = 1
_KEPT_EVENTS = 10_000
_SCHEMA = """
    CREATE TABLE roles (worker TEXT PRIMARY KEY, configured TEXT NOT NULL, role TEXT NOT NULL);
    CREATE TABLE holds (subject TEXT PRIMARY KEY, availability TEXT NOT NULL);
    CREATE TABLE restarts (worker TEXT PRIMARY KEY, incarnation INTEGER NOT NULL, deadline REAL NOT NULL);
    CREATE TABLE processes (
        name TEXT PRIMARY KEY, mark TEXT NOT NULL, settings TEXT NOT NULL, url TEXT NOT NULL,
        incarnation INTEGER NOT NULL
    );
    CREATE TABLE workers (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE releases (model TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE fence (epoch INTEGER NOT NULL);
    INSERT INTO fence VALUES (0);
    CREATE TABLE events (id INTEGER PRIMARY KEY, at REAL NOT NULL, subject TEXT NOT NULL, text TEXT NOT NULL);
"""
# A file of this format may lack these, and a Stoker that does not know them loses nothing by ignoring them.
_OPTIONAL_TABLES = """
    CREATE TABLE IF NOT EXISTS sizes (
        subject TEXT NOT NULL, tier TEXT NOT NULL, configured INTEGER, size INTEGER NOT NULL,
        PRIMARY KEY (subject, tier)
    );
    CREATE TABLE IF NOT EXISTS drafts (model TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS draft_copies (source TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS splits (model TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS guests (worker TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS named_lead (id INTEGER PRIMARY KEY, node TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS actors (event INTEGER PRIMARY KEY, actor TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS settings (id INTEGER PRIMARY KEY, settings TEXT NOT NULL);
"""

Record = TypeVar("Record")


class NodeBusyError(StokerError):
    """Another agent holds this node's state."""


@dataclass(frozen=True)
class ProcessRecord:
    name: str
    mark: str  # in the environment of the process and its children; a process id could be someone else's by now
    settings: str  # a digest of all that cannot change without a restart
    url: str
    incarnation: int


@dataclass(frozen=True)
class PendingRestart:
    incarnation: int  # the process to replace
    deadline: float  # Unix time, after which streams are no longer waited for


@dataclass(frozen=True)
class Resized:
    configured_bytes: int | None  # what the fleet file said at the time
    size_bytes: int


@dataclass(frozen=True)
class ChosenLength:
    configured: DraftLength | None  # what the fleet file said at the time
    tokens: DraftLength


@dataclass(frozen=True)
class GuestVersions:
    """Of another node's worker that has ranks on this one."""

    latest: Version
    before: Version  # for a rollback


class Records(dict[str, Record]):
    """A table of JSON records by key, all in memory. Change it only by these methods, which raise `StokerError`."""

    def __init__(self, database: Database, table: str, key_column: str, record_type: type[Record]) -> None:
        rows = database.execute(f"SELECT * FROM {table} ORDER BY rowid")
        super().__init__((key, msgspec.json.decode(record, type=record_type)) for key, record in rows)
        self._database, self._table, self._key_column = database, table, key_column

    def save(self, key: str, record: Record) -> None:
        text = msgspec.json.encode(record).decode()
        _write(self._database, f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?)", key, text)
        self[key] = record

    def forget(self, key: str) -> None:
        _write(self._database, f"DELETE FROM {self._table} WHERE {self._key_column} = ?", key)
        self.pop(key, None)

    def forget_all(self) -> None:
        _write(self._database, f"DELETE FROM {self._table}")
        self.clear()


class NodeStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.events = deque(self.saved_events(0, MAX_EVENTS), maxlen=MAX_EVENTS)
        self._holds = {subject: Availability(value) for subject, value in database.execute("SELECT * FROM holds")}
        self._restarts = {worker: PendingRestart(*rest) for worker, *rest in database.execute("SELECT * FROM restarts")}
        sizes = database.execute("SELECT * FROM sizes")
        self.sizes = {(subject, TierName(tier)): Resized(*rest) for subject, tier, *rest in sizes}
        self.workers = Records(database, "workers", "id", WorkerRecord)
        self.releases = Records(database, "releases", "model", Release)
        self.drafts = Records(database, "drafts", "model", ChosenLength)
        self.draft_copies = Records(database, "draft_copies", "source", Version)  # in the model store
        self.splits = Records(database, "splits", "model", Split)
        self.guests = Records(database, "guests", "worker", GuestVersions)
        self.epoch: int = database.execute("SELECT epoch FROM fence").fetchone()[0]
        self.sqlite_lead: str = database.execute("SELECT coalesce(max(node), '') FROM named_lead").fetchone()[0]
        self._settings: str | None = database.execute("SELECT max(settings) FROM settings").fetchone()[0]

    def role(self, worker_id: str, configured: Role) -> Role:
        """An operator's choice holds until the fleet file gives that worker another role."""
        self._write("DELETE FROM roles WHERE worker = ? AND configured != ?", worker_id, configured.value)
        rows = self._database.query("SELECT role FROM roles WHERE worker = ?", [worker_id])
        return next((Role(row["role"]) for row in rows), configured)

    def set_role(self, worker_id: str, configured: Role, role: Role) -> None:
        self._write("INSERT OR REPLACE INTO roles VALUES (?, ?, ?)", worker_id, configured.value, role.value)

    def size(self, subject: str, tier: TierName) -> int | None:
        """What an operator gave a worker's tier, or a node's disk tier."""
        resized = self.sizes.get((subject, tier))
        return resized.size_bytes if resized else None

    def set_size(self, subject: str, tier: TierName, resized: Resized) -> None:
        self._write("INSERT OR REPLACE INTO sizes VALUES (?, ?, ?, ?)", subject, tier.value, *asdict(resized).values())
        self.sizes[subject, tier] = resized

    def forget_size(self, subject: str, tier: TierName) -> None:
        if (subject, tier) in self.sizes:
            self._write("DELETE FROM sizes WHERE subject = ? AND tier = ?", subject, tier.value)
            del self.sizes[subject, tier]

    def forget_worker(self, worker_id: str) -> None:
        """So that the next to take its id starts afresh."""
        for table, key in (("roles", "worker"), ("holds", "subject")):
            self._write(f"DELETE FROM {table} WHERE {key} = ?", worker_id)
        for tier in TierName:
            self.forget_size(worker_id, tier)
        self._holds.pop(worker_id, None)
        self.workers.forget(worker_id)

    def raise_epoch(self, epoch: int) -> None:
        self._write("UPDATE fence SET epoch = ?", epoch)
        self.epoch = epoch

    def note_sqlite_lead(self, node_id: str) -> None:
        """It has the fleet's data, whichever node a later fleet file with a `store` names."""
        if node_id != self.sqlite_lead:
            self.sqlite_lead = node_id
            with suppress(StokerError):  # the next agent tries again
                self._write("INSERT OR REPLACE INTO named_lead VALUES (0, ?)", node_id)

    def forget_changes(self) -> None:
        """Go back to what the fleet file says. Cordons stay."""
        for table in ("roles", "sizes"):
            self._write(f"DELETE FROM {table}")
        self.sizes.clear()
        for records in (self.workers, self.releases, self.drafts, self.draft_copies, self.splits, self.guests):
            records.forget_all()

    def availability(self, subject: str) -> Availability:
        """Of a worker or of the node."""
        return self._holds.get(subject, Availability.OPEN)

    def set_availability(self, subject: str, availability: Availability) -> None:
        self._write("INSERT OR REPLACE INTO holds VALUES (?, ?)", subject, availability.value)
        self._holds[subject] = availability

    def pending_restart(self, worker_id: str) -> PendingRestart | None:
        return self._restarts.get(worker_id)

    def set_pending_restart(self, worker_id: str, restart: PendingRestart) -> None:
        self._write("INSERT OR REPLACE INTO restarts VALUES (?, ?, ?)", worker_id, *asdict(restart).values())
        self._restarts[worker_id] = restart

    def forget_restart(self, worker_id: str) -> None:
        if self._restarts.pop(worker_id, None):
            with suppress(StokerError):  # a leftover row names a process that is gone, so it asks for nothing
                self._write("DELETE FROM restarts WHERE worker = ?", worker_id)

    def processes(self) -> dict[str, ProcessRecord]:
        return {row["name"]: ProcessRecord(**row) for row in self._database.query("SELECT * FROM processes")}

    def save_process(self, record: ProcessRecord) -> None:
        self._write("INSERT OR REPLACE INTO processes VALUES (?, ?, ?, ?, ?)", *asdict(record).values())

    def forget_process(self, name: str) -> None:
        self._write("DELETE FROM processes WHERE name = ?", name)
        self.forget_restart(name)

    def journal(self, subject: str, text: str, actor: str | None = None) -> None:
        """Never fails: a full disk must not keep a worker from being restarted."""
        log.info("%s: %s", subject, text)
        event = Event(self.events[-1].id + 1 if self.events else 1, time.time(), subject, text, actor or None)
        self.events.append(event)
        try:
            self._write("INSERT INTO events VALUES (?, ?, ?, ?)", event.id, event.at, subject, text)
            self._write("DELETE FROM events WHERE id <= ?", event.id - _KEPT_EVENTS)
            if actor:
                self._write("INSERT OR REPLACE INTO actors VALUES (?, ?)", event.id, actor)
                self._write("DELETE FROM actors WHERE event <= ?", event.id - _KEPT_EVENTS)
        except StokerError as error:
            log.warning("%s", error)

    def saved_events(self, after_id: int, count: int) -> list[Event]:
        """The newest `count` of them, oldest first. Raises `sqlite3.Error`."""
        columns = "id, at, subject, text, actor FROM events LEFT JOIN actors ON event = id"
        rows = self._database.query(f"SELECT {columns} WHERE id > ? ORDER BY id DESC LIMIT ?", [after_id, count])
        return [Event(**row) for row in rows][::-1]

    def exchange_settings(self, settings: str) -> str | None:
        """Remembers what the fleet file says now, and returns what it said the last time."""
        before, self._settings = self._settings, settings
        if before != settings:
            self._write("INSERT OR REPLACE INTO settings VALUES (0, ?)", settings)
        return before

    def _write(self, statement: str, *values: object) -> None:
        _write(self._database, statement, *values)


def _write(database: Database, statement: str, *values: object) -> None:
    try:
        with database.conn:
            database.execute(statement, values)
    except sqlite3.Error as error:
        raise StokerError(f"cannot save the node's state: {error}") from error


@contextmanager
def open_store(directory: Path) -> Iterator[NodeStore]:
    """Holds the node's lock, so that two agents never supervise the same processes."""
    path = directory / "node.db"
    try:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = (directory / "lock").open("w")
    except OSError as error:
        raise StokerError(f"cannot use {directory}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NodeBusyError(f"an agent is already running from {directory}") from None
        try:
            database = open_database(path, _SCHEMA, STORE_VERSION)
            database.executescript(_OPTIONAL_TABLES)
            store = NodeStore(database)
        except (sqlite3.Error, msgspec.DecodeError) as error:
            remedy = "move it away to start afresh" if os.access(directory, os.W_OK) else "its folder is not writable"
            raise StokerError(f"cannot open {path}: {error}; {remedy}") from error
        with closing(database):
            yield store


def open_database(path: Path, schema: str, version: int) -> Database:
    database = Database(path, execute_plugins=False)
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if found > version:
        raise StokerError(f"{path} has format {found}, from a newer Stoker; this one reads {version}")
    database.enable_wal()
    if found == 0:
        database.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
    return database
