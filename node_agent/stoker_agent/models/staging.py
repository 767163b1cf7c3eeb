"""Where a pull gathers its files: a folder under `incoming/` for each source, locked while in use.

A checked file is named by its SHA-256. What a stopped pull leaves here, the next pull of that source takes up.
"""

import asyncio
import hashlib
import os
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from stoker_agent.models.catalog import Blob
from stoker_agent.models.files import in_thread, size_of, try_lock
from stoker_agent.models.shelf import Shelf
from stoker_core.errors import StokerError
from stoker_core.report import WAITING_PHASE, OnProgress, Progress
from stoker_fleet.saved import write_whole

RESERVE_BYTES = 256 * 2**20  # left free for the agents' state and logs
_MAX_LEFTOVERS = 4
_MAX_LEFTOVER_AGE_S = 7 * 86400
_LOCK_POLL_S = 0.05


class Staging:
    def __init__(self, shelf: Shelf, folder: Path) -> None:
        self._shelf = shelf
        self.folder = folder

    def has(self, blob: Blob) -> bool:
        """A stored blob is linked here, so that it stays even if its last version is collected meanwhile."""
        staged, stored = self.folder / blob.sha256, self._shelf.blobs / blob.sha256
        if size_of(staged) != blob.size_bytes and size_of(stored) == blob.size_bytes:
            with suppress(OSError):
                staged.hardlink_to(stored)
        return size_of(staged) == blob.size_bytes

    def add(self, data: bytes) -> Blob:
        blob = Blob(hashlib.sha256(data).hexdigest(), len(data))
        if not self.has(blob):
            write_whole(self.folder / blob.sha256, data)
        return blob

    def accept(self, part: Path, sha256: str) -> Blob:
        """`part` has been checked, and is on the disk."""
        return Blob(sha256, part.replace(self.folder / sha256).stat().st_size)

    def require_room(self, needed_bytes: int, source: str) -> None:
        if needed_bytes and free_bytes(self.folder) < needed_bytes + RESERVE_BYTES:
            sweep_leftovers(self._shelf, kept=0)
            if (free := free_bytes(self.folder)) < needed_bytes + RESERVE_BYTES:
                raise StokerError(
                    f"{source} needs {needed_bytes / 2**20:,.0f} MiB, but {self._shelf.root} has"
                    f" {free / 2**20:,.0f} MiB free, of which {RESERVE_BYTES // 2**20} are held back;"
                    " `stoker models remove` makes room"
                )


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(folder).free


@asynccontextmanager
async def staging_for(shelf: Shelf, name: str, on_progress: OnProgress) -> AsyncIterator[Staging]:
    """Waits for any other pull of the same source on this host, after which there is little left to do."""
    folder = shelf.incoming / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
    while True:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if (descriptor := try_lock(folder)) is not None:
            break
        on_progress(Progress(WAITING_PHASE))
        await asyncio.sleep(_LOCK_POLL_S)
    try:
        await in_thread(lambda: sweep_leftovers(shelf))
        yield Staging(shelf, folder)
        await in_thread(lambda: shutil.rmtree(folder, ignore_errors=True))
    finally:
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), folder.stat()):
                folder.rmdir()  # an empty one should not push out a leftover that is worth something
        os.close(descriptor)


def sweep_leftovers(shelf: Shelf, kept: int = _MAX_LEFTOVERS) -> None:
    idle = {folder: held for folder in shelf.incoming.iterdir() if (held := try_lock(folder)) is not None}
    try:
        ages_s = {folder: time.time() - os.fstat(descriptor).st_mtime for folder, descriptor in idle.items()}
        for place, folder in enumerate(sorted(idle, key=ages_s.__getitem__)):
            if place >= kept or ages_s[folder] > _MAX_LEFTOVER_AGE_S:
                shutil.rmtree(folder, ignore_errors=True)
    finally:
        for descriptor in idle.values():
            os.close(descriptor)
