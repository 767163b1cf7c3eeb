"""A backup: one line that names the format, then gzip of MessagePack records, each after its length in 4 bytes.

The first record is the `Label`. Each other is a table's name and one row. Gzip's own check finds a cut or a flaw.
"""

import gzip
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from stoker_agent.database.contents import TABLES, Row, Tally, tally
from stoker_core.errors import StokerError

BACKUP_VERSION = 1
MAX_RECORD_BYTES = 64 * 2**20


class Label(msgspec.Struct, frozen=True):
    fleet: str
    taken_at: float  # Unix time
    simulated: bool


def write_backup(path: Path, label: Label, rows: Iterable[Row]) -> Tally:
    """For its owner's eyes only. The path has the whole backup, or what it had before."""

    def written(packed: gzip.GzipFile) -> Iterator[Row]:
        packed.write(_framed(label))
        for row in rows:
            packed.write(_framed(row))
            yield row

    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".stoker-backup-") as folder:
            draft = Path(folder) / "draft"
            draft.touch(0o600)
            with draft.open("wb") as file:
                file.write(b"stoker-backup %d\n" % BACKUP_VERSION)
                with gzip.GzipFile("", "wb", 1, file) as packed:
                    counts = tally(written(packed))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise StokerError(f"cannot write {path}: {error.strerror}") from error
    return counts


@contextmanager
def read_backup(path: Path) -> Iterator[tuple[Label, Iterator[Row]]]:
    """It is known to be whole only once its rows have ended."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from error
    with file:
        if not (first := re.fullmatch(rb"stoker-backup (\d+)\n", file.readline(32))):
            raise StokerError(f"{path} is not a backup by `stoker backup`")
        if (found := int(first[1])) > BACKUP_VERSION:
            raise StokerError(f"{path} has format {found}, from a newer Stoker; this one reads {BACKUP_VERSION}")
        with gzip.GzipFile(fileobj=file) as packed:
            with _damage_named(path):
                label = msgspec.msgpack.decode(_next_record(packed), type=Label)
            yield label, _rows(path, packed)


def _rows(path: Path, packed: gzip.GzipFile) -> Iterator[Row]:
    decoder = msgspec.msgpack.Decoder(tuple[str, tuple[Any, ...]])
    with _damage_named(path):
        while packed.peek(1):
            table, values = decoder.decode(_next_record(packed))
            if table not in TABLES or len(values) != TABLES[table].columns or not all(map(_is_storable, values)):
                raise ValueError("a row fits no table")
            yield table, values


def _is_storable(value: object) -> bool:
    return value is None or isinstance(value, float | str | bytes) or (isinstance(value, int) and value < 2**63)


def _framed(record: object) -> bytes:
    data = msgspec.msgpack.encode(record)
    if len(data) > MAX_RECORD_BYTES:
        raise StokerError(f"a row of the store is over the {MAX_RECORD_BYTES // 2**20} MiB that a backup can hold")
    return len(data).to_bytes(4) + data


def _next_record(packed: gzip.GzipFile) -> bytes:
    if (length := int.from_bytes(packed.read(4))) > MAX_RECORD_BYTES:
        raise ValueError("a record is too long")
    return packed.read(length)


@contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise StokerError(f"{path} is damaged or cut short ({error})") from error
