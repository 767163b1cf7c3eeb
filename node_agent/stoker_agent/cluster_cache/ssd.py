"""The folder that a storage process offloads to. Mooncake keeps its files in it, and Stoker two marks beside them."""

import shutil
from contextlib import suppress
from pathlib import Path

_FORMAT_VERSION = 1
_MAX_BUCKET_BYTES = 64 * 2**20
_BUCKET_KEYS = 64
_READ_BUFFER_BYTES = 256 * 2**20


class SsdFolder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.data = root.resolve() / f"v{_FORMAT_VERSION}"  # Mooncake refuses a link
        self._alive = root / "alive"  # changed when its owner last ran
        self._flushed = root / "flushed"  # holds the last flush's note, and was changed when that was seen

    def prepare(self) -> None:
        """A flush only makes the master forget, and Mooncake offers its files again at each start. So they go here."""
        for folder in (self._root, self.data):
            folder.mkdir(0o700, exist_ok=True)
            folder.chmod(0o700)
        for file in self.flushed_files():
            file.unlink()

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def mark_alive(self) -> None:
        with suppress(OSError):
            self._alive.touch()

    def owner_idle_s(self, now: float) -> float:
        """Since its last owner ran. `now` is Unix time."""
        return max(0.0, now - _changed_at(self._alive))

    def note_flush(self, note: int) -> None:
        with suppress(OSError):
            last = self._flushed.read_bytes() if self._flushed.exists() else b""
            if not last.isdigit() or note > int(last):
                self._flushed.write_text(str(note))

    def flushed_files(self) -> list[Path]:
        """A bucket is two files with one stem, and they go together."""
        if not (flushed_at := _changed_at(self._flushed)):
            return []
        files = [*self.data.glob("*.bucket"), *self.data.glob("*.meta")]
        stems = {file.stem for file in files if 0 < _changed_at(file) <= flushed_at}
        return [file for file in files if file.stem in stems]


def offload_settings(memory_bytes: int, ssd_bytes: int) -> dict[str, str]:
    """Of Mooncake's backends, only buckets have both a cap and their contents back after a restart.

    A block cannot leave memory until its bucket is full, so buckets are small beside both sizes.
    """
    settings = {
        "STORAGE_BACKEND_DESCRIPTOR": "bucket_storage_backend",
        "HEARTBEAT_INTERVAL_SECONDS": 1,
        "LOCAL_BUFFER_SIZE_BYTES": _READ_BUFFER_BYTES,
        "BUCKET_KEYS_LIMIT": _BUCKET_KEYS,
        "BUCKET_SIZE_LIMIT_BYTES": max(1, min(_MAX_BUCKET_BYTES, memory_bytes // 4, ssd_bytes // 4)),
        "BUCKET_EVICTION_POLICY": "lru",
        "BUCKET_MAX_TOTAL_SIZE": ssd_bytes,
        "BUCKET_MAX_PHYSICAL_BYTES": ssd_bytes,
        "TOTAL_SIZE_LIMIT_BYTES": ssd_bytes,
    }
    return {f"MOONCAKE_OFFLOAD_{name}": str(value) for name, value in settings.items()}


def _changed_at(file: Path) -> float:
    try:
        return file.stat().st_mtime
    except OSError:
        return 0.0
