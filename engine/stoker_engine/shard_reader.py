"""Reads byte ranges of checkpoint files, through the page cache or past it."""

import mmap
import os
import random
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np

from stoker_core.errors import StokerError

PIECE_BYTES = 16 * 2**20
_ALIGNMENT = 4096


class ShardReader:
    """Filling the page cache costs as much as the read itself, and pays only if another worker reads the same files.

    With `bypass_cache`, what is not cached already is read directly, into a buffer that each thread keeps.
    """

    def __init__(self, bypass_cache: bool) -> None:
        self._bypass_cache = bypass_cache and hasattr(os, "O_DIRECT") and hasattr(os, "RWF_NOWAIT")
        self._per_thread = threading.local()

    def read(self, path: Path, offset: int, into: memoryview) -> None:
        """At most `PIECE_BYTES`. Safe to call from several threads."""
        try:
            with path.open("rb", buffering=0) as file:
                direct = self._bypass_cache and not _is_cached(file.fileno(), offset, len(into))
                if direct and self._read_direct(path, offset, into):
                    return
                file.seek(offset)
                while into:
                    if not (count := file.readinto(into)):
                        raise StokerError(f"{path} was truncated while it was being read")
                    into = into[count:]
        except OSError as error:
            raise StokerError(f"cannot read {path}: {error.strerror}") from error

    def _read_direct(self, path: Path, offset: int, into: memoryview) -> bool:
        """False where the file system will not, or the file is short: an ordinary read then finds out which."""
        if not hasattr(self._per_thread, "buffer"):
            self._per_thread.buffer = memoryview(mmap.mmap(-1, PIECE_BYTES + 2 * _ALIGNMENT, flags=mmap.MAP_PRIVATE))
        skip = offset % _ALIGNMENT
        end = skip + len(into)
        buffer = self._per_thread.buffer[: end + -end % _ALIGNMENT]
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            try:
                complete = os.preadv(descriptor, [buffer], offset - skip) >= end
            finally:
                os.close(descriptor)
            if complete:  # NumPy lets the other readers run while it copies
                np.frombuffer(into, np.uint8)[:] = np.frombuffer(buffer, np.uint8)[skip:end]
            return complete
        return False


def drive_of(path: Path) -> int:
    """Shards may be links to several."""
    try:
        return path.stat().st_dev
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from error


def _is_cached(descriptor: int, offset: int, size_bytes: int) -> bool:
    """A probe brings its own page in, so each start probes another, or it would find only the last one's probes."""
    try:
        return bool(os.preadv(descriptor, [bytearray(1)], offset + random.randrange(size_bytes), os.RWF_NOWAIT))
    except BlockingIOError:
        return False
    except OSError:  # the file system cannot tell
        return True
