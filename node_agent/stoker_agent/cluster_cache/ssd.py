"""The folder that a storage process offloads to: Mooncake's files, and Stoker's marks beside them."""

import shutil
from contextlib import suppress
from pathlib import Path

_FORMAT_VERSION = 1
_MIN_READ_BUFFER_BYTES, _MAX_READ_BUFFER_BYTES = 64 * 2**20, 2**30
_MEASURED_SHARE = 0.9  # of the cap, since Mooncake goes on writing between its measurements
_SCANNED_BYTES_PER_MS = 2**22  # sets the pause between Mooncake's measurements of the folder, which list every file


class SsdFolder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.data = root.resolve() / f"v{_FORMAT_VERSION}"  # Mooncake refuses a link
        self._alive = root / "alive"  # changed when its owner last ran
        self._last_flush = root / "last-flush"
        self._flushed = root / "flushed"

    @property
    def flushed(self) -> bool:
        """A flush only makes the master forget. Mooncake keeps the files, and offers them again when it rejoins."""
        return self._flushed.exists()

    def prepare(self) -> None:
        if self.flushed:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.data)
            self._alive.unlink(missing_ok=True)
            self._flushed.unlink()
        for folder in (self._root, self.data):
            folder.mkdir(0o700, exist_ok=True)
            folder.chmod(0o700)

    def remove(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def mark_alive(self) -> None:
        with suppress(OSError):
            self._alive.touch()

    def owner_idle_s(self, now: float) -> float:
        """Since its last owner ran. `now` is Unix time."""
        try:
            return max(0.0, now - self._alive.stat().st_mtime)
        except OSError:
            return now

    def note_flush(self, note: int) -> None:
        with suppress(OSError):
            last = self._last_flush.read_bytes() if self._last_flush.exists() else b""
            if not last.isdigit() or note > int(last):
                self._flushed.touch()
                self._last_flush.write_text(str(note))


def offload_settings(memory_bytes: int, ssd_bytes: int) -> dict[str, str]:
    """Of Mooncake's backends, only buckets have both a cap and their contents back after a restart."""
    settings = {
        "STORAGE_BACKEND_DESCRIPTOR": "bucket_storage_backend",
        "HEARTBEAT_INTERVAL_SECONDS": 1,
        "LOCAL_BUFFER_SIZE_BYTES": max(_MIN_READ_BUFFER_BYTES, min(_MAX_READ_BUFFER_BYTES, memory_bytes // 8)),
        "BUCKET_KEYS_LIMIT": 1,  # it never writes the keys that a heartbeat leaves in a partly filled bucket
        "BUCKET_EVICTION_POLICY": "lru",
        "BUCKET_MAX_TOTAL_SIZE": ssd_bytes,
        "BUCKET_MAX_PHYSICAL_BYTES": int(ssd_bytes * _MEASURED_SHARE),
        "BUCKET_DISK_SCAN_CACHE_MS": ssd_bytes // _SCANNED_BYTES_PER_MS,
        "TOTAL_SIZE_LIMIT_BYTES": ssd_bytes,
    }
    return {f"MOONCAKE_OFFLOAD_{name}": str(value) for name, value in settings.items()}
