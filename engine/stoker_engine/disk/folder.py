"""A worker's folder on one volume, and the ledger by which the node's workers share that volume's part of the cap.

A folder's `claim` file says how much it may hold. It rises before the files do and falls after them, and changes only
under the volume's lock. Everything here blocks, so it runs on the volume's writing thread.
"""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from stoker_engine.disk import files
from stoker_engine.disk.format import (
    CLAIM_FILE,
    FOLDER_BYTES,
    FOLDER_SUFFIX,
    HEADER_BYTES,
    decode_claim,
    encode_claim,
    folder_name,
    is_newer,
    serial_of,
)

LEDGER_WAIT_S = 5.0
DELETING_S = 0.5  # in one call, which then says that there is more to do
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


class FolderInUseError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EBUSY, "another process of this worker still has its folder")


class NodeFullError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EDQUOT, "other files of the cache take all of the node's cap")


class Listing(NamedTuple):
    serials: list[int]  # oldest first
    newer_bytes: int  # in files of a later version


class Grant(NamedTuple):
    allowed_bytes: int  # what the folder must shrink to, or may grow to
    claimed_bytes: int  # more than that until it has shrunk
    workers: int = 1  # that write to the volume


class _Others(NamedTuple):
    claimed_bytes: int
    live_workers: int


class Folder:
    def __init__(self, root: Path, worker_id: str) -> None:
        self.path = root / folder_name(worker_id)
        self._root = root
        self._lock: int | None = None

    def is_held(self) -> bool:
        """False too if the folder was deleted or replaced since it was locked."""
        try:
            return self._lock is not None and os.path.samestat(os.fstat(self._lock), self.path.lstat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def open(self, cap_bytes: int) -> bool:
        """Make the folder if need be, and lock it. False asks for another call."""
        if self.is_held():
            return True
        self.close()
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        with self._ledger():
            if not self.path.exists():
                others = self._make_room(cap_bytes - FOLDER_BYTES)
                if others is None:
                    return False
                if others.claimed_bytes + FOLDER_BYTES > cap_bytes:
                    raise NodeFullError
                self.path.mkdir(0o700)
            self._take()
        return True

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def claim(self, used_bytes: int, wanted_bytes: int, cap_bytes: int) -> Grant | None:
        """As much of `wanted_bytes` as the cap leaves. None asks for another call."""
        if not self.is_held():
            raise FileNotFoundError(errno.ENOENT, "its folder has vanished")
        with self._ledger():
            others = self._make_room(cap_bytes - wanted_bytes)
            if others is None:
                return None
            recorded_bytes = _read_claim(self.path)
            before_bytes = max(used_bytes, recorded_bytes or 0)
            # When the cap falls, nobody gives up its even share for those who have yet to shrink.
            kept_bytes = min(before_bytes, cap_bytes // (others.live_workers + 1))
            allowed_bytes = min(wanted_bytes, max(cap_bytes - others.claimed_bytes, kept_bytes))
            claimed_bytes = allowed_bytes if used_bytes <= allowed_bytes else before_bytes
            if claimed_bytes != recorded_bytes:
                _write_claim(self.path, claimed_bytes)
        return Grant(allowed_bytes, claimed_bytes, others.live_workers + 1)

    def free_bytes(self) -> int:
        """Of the whole volume, as far as this user may take them."""
        return shutil.disk_usage(self._root).free

    def wipe(self) -> bool:
        """Delete every segment. False asks for another call."""
        until_s = time.monotonic() + DELETING_S
        for serial in reversed(listing_of(self.path).serials):
            files.delete(self.path, serial)
            if time.monotonic() > until_s:
                return False
        return True

    def leave(self, cap_bytes: int) -> bool:
        """Delete the folder, and what abandoned ones hold beyond the cap. False asks for another call."""
        if self._root.is_dir():
            if self.path.is_dir() and not (self.open(cap_bytes) and self.wipe()):
                return False
            with self._ledger():
                if self.is_held():
                    _retire(self.path)
                self.close()
                return self._make_room(cap_bytes) is not None
        self.close()
        return True

    def _take(self) -> None:
        with ExitStack() as on_failure:
            descriptor = os.open(self.path, _DIRECTORY | os.O_NOFOLLOW)
            on_failure.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid != os.geteuid():
                raise PermissionError(errno.EPERM, "its folder belongs to another user")
            if not _try_lock(descriptor):
                raise FolderInUseError
            if os.fstat(descriptor).st_mode & 0o077:
                os.fchmod(descriptor, 0o700)
            on_failure.pop_all()
        self._lock = descriptor

    @contextmanager
    def _ledger(self) -> Iterator[None]:
        until_s = time.monotonic() + LEDGER_WAIT_S
        with files.opened(self._root.resolve(), _DIRECTORY) as descriptor:
            while not _try_lock(descriptor):  # a blocking call would wait for ever on a frozen holder
                if time.monotonic() > until_s:
                    raise TimeoutError(errno.ETIMEDOUT, "another process keeps the volume locked")
                time.sleep(0.002)
            yield

    def _make_room(self, limit_bytes: int) -> _Others | None:
        """Delete from folders that no worker holds, longest unused first, until the others claim at most this."""
        until_s = time.monotonic() + DELETING_S
        with os.scandir(self._root) as found:
            named = [entry for entry in found if entry.name.endswith(FOLDER_SUFFIX) and entry.name != self.path.name]
        claims: dict[Path, int] = {}
        for path in (Path(entry) for entry in named if entry.is_dir(follow_symlinks=False)):
            with suppress(PermissionError, FileNotFoundError):  # another user's is under that user's cap
                claims[path] = _read_claim(path) or _measure(path)
        abandoned = [path for path in claims if _is_abandoned(path)]
        for path in sorted(abandoned, key=lambda path: path.stat().st_mtime):
            excess_bytes = sum(claims.values()) - limit_bytes
            if excess_bytes <= 0:
                break
            before_bytes = claims[path]
            claims[path] = _reclaim(path, before_bytes, excess_bytes, until_s)
            if claims[path] < before_bytes and time.monotonic() > until_s:
                return None
        return _Others(sum(claims.values()), len(claims) - len(abandoned))


def listing_of(folder: Path) -> Listing:
    with os.scandir(folder) as found:
        names = [entry.name for entry in found if entry.is_file(follow_symlinks=False)]
    serials = {serial for name in names if (serial := serial_of(name)) is not None}
    return Listing(sorted(serials), sum(files.bytes_on_disk(folder / name) for name in names if is_newer(name)))


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_abandoned(folder: Path) -> bool:
    """Folders are locked only under the volume's lock, so this stays true while that is held."""
    with files.opened(folder, _DIRECTORY) as descriptor:
        return os.fstat(descriptor).st_uid == os.geteuid() and _try_lock(descriptor)


def _reclaim(folder: Path, claimed_bytes: int, excess_bytes: int, until_s: float) -> int:
    """Returns its new claim. The newest segments go first, since a tail is written after its head."""
    found = folder.stat()
    freed_bytes = 0
    for serial in reversed(listing_of(folder).serials):
        freed_bytes += files.delete(folder, serial)
        if freed_bytes >= excess_bytes or time.monotonic() > until_s:
            left_bytes = claimed_bytes - freed_bytes if claimed_bytes > freed_bytes else _measure(folder)
            _write_claim(folder, left_bytes)
            os.utime(folder, ns=(found.st_atime_ns, found.st_mtime_ns))  # it is still the longest unused
            return left_bytes
    return _retire(folder)


def _retire(folder: Path) -> int:
    """Remove a folder that has no segments, unless files of others are in it. Returns what it still takes."""
    if not listing_of(folder).newer_bytes:
        (folder / CLAIM_FILE).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
            return 0
        return FOLDER_BYTES
    size_bytes = _measure(folder)
    _write_claim(folder, size_bytes)
    return size_bytes


def _measure(folder: Path) -> int:
    ours = (path for path in folder.iterdir() if serial_of(path.name) is not None or is_newer(path.name))
    return FOLDER_BYTES + sum(map(files.bytes_on_disk, ours))


def _read_claim(folder: Path) -> int | None:
    with suppress(FileNotFoundError), files.opened(folder / CLAIM_FILE, os.O_RDONLY) as descriptor:
        return decode_claim(os.read(descriptor, HEADER_BYTES))
    return None


def _write_claim(folder: Path, size_bytes: int) -> None:
    with files.opened(folder / CLAIM_FILE, os.O_WRONLY | os.O_CREAT) as descriptor:
        files.write_all(descriptor, [encode_claim(size_bytes)], 0)
