"""A name for a checkpoint's content, which every KV block's name starts from."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from stoker_core.report import OnProgress, Progress

SHA256 = re.compile("[0-9a-f]{64}")
_READ_BYTES = 16 * 2**20


def weights_identity(config_file: Path, shards: Sequence[Path], on_progress: OnProgress) -> str:
    """The same for the same bytes, whether they came from the hub or a folder, under any path."""
    total_bytes = sum(shard.stat().st_size for shard in shards)
    done_bytes = 0
    config, checksums = config_file.read_bytes(), []
    for shard in shards:
        state = file_state(shard)
        checksum = known_checksum(shard, state)
        if checksum is None:
            digest = hashlib.sha256()
            with shard.open("rb") as file:
                while piece := file.read(_READ_BYTES):
                    digest.update(piece)
                    on_progress(Progress("verifying", done_bytes + file.tell(), total_bytes))
            checksum = digest.hexdigest()
            remember_checksum(shard, state, checksum)
        checksums.append(checksum)
        done_bytes += shard.stat().st_size
    return identity_of(config, checksums)


def identity_of(config: bytes, shard_checksums: Iterable[str]) -> str:
    """The checksums are SHA-256, in the order of the shards' names."""
    return hashlib.sha256(config + "".join(shard_checksums).encode()).hexdigest()[:32]


def _note_for(shard: Path) -> Path:
    """One note per path, so that they do not pile up; its first line says which state of the file it describes."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "stoker" / "checksums-v1" / hashlib.sha256(os.fsencode(shard.resolve())).hexdigest()


def known_checksum(shard: Path, state: str) -> str | None:
    if checksum := _blob_name(shard):
        return checksum
    with suppress(OSError, ValueError):
        noted_state, checksum = _note_for(shard).read_text().split("\n")
        if noted_state == state and SHA256.fullmatch(checksum):
            return checksum
    return None


def _blob_name(shard: Path) -> str | None:
    """The hub's cache and the model store both name a large file by its SHA-256."""
    target = shard.resolve()
    return target.name if target.parent.name == "blobs" and SHA256.fullmatch(target.name) else None


def file_state(path: Path) -> str:
    """Differs once the file has been written or replaced."""
    stat = path.stat()
    # The change time cannot be set back, so a copy that keeps size and modification time is still noticed.
    # A blob's also moves when the store links to it, which is no change.
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {_blob_name(path) or stat.st_ctime_ns}"


def remember_checksum(shard: Path, state: str, checksum: str) -> None:
    note = _note_for(shard)
    with suppress(OSError):  # without a writable cache, the next start hashes again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{state}\n{checksum}")
