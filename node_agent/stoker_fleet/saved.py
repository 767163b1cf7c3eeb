"""Small files that are replaced whole. Those of JSON carry a `version`."""

import os
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from stoker_core.errors import StokerError

Content = TypeVar("Content")


class _Versioned(Struct):
    version: int


def read_saved(path: Path, content_type: type[Content], version: int) -> Content | None:
    """None if there is no such file."""
    try:
        data = path.read_bytes()
        if (found := msgspec.json.decode(data, type=_Versioned).version) > version:
            raise StokerError(f"{path} has format {found}, from a newer Stoker; this one reads {version}")
        return msgspec.json.decode(data, type=content_type)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StokerError(f"{path} is damaged ({error})") from error


def save(path: Path, data: bytes) -> None:
    """As `write_whole`, but it raises `StokerError`."""
    try:
        write_whole(path, data)
    except OSError as error:
        raise StokerError(f"cannot save {path}: {error.strerror}") from error


def write_whole(path: Path, data: bytes) -> None:
    """Returns once it is on the disk, for its owner's eyes only. A crash leaves the old file or the new one."""
    draft = path.with_suffix(".tmp")
    draft.unlink(missing_ok=True)  # a leftover would keep its own permissions
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    flush_folder(path.parent)


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
