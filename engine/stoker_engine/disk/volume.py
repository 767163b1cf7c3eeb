"""One of the tier's directories: its threads, its segments, and what is wrong with it."""

import asyncio
import errno
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from stoker_core.host import expand_home
from stoker_engine.disk.folder import Folder, FolderInUseError, Grant, NodeFullError
from stoker_engine.disk.format import ENTRY_BYTES, FOLDER_BYTES
from stoker_engine.disk.limits import Limits
from stoker_engine.disk.threads import Threads

READ_THREADS = 4
READ_DEADLINE_S = 5.0
WRITE_DEADLINE_S = 10.0
RETRY_S = 5.0
LOCK_RETRY_S = 0.1
MEASURE_S = 5.0

_log = logging.getLogger(__name__)
Result = TypeVar("Result")


class VolumeError(Exception):
    """The volume has noted its cause, and will be tried again."""


@dataclass(eq=False)
class Segment:
    volume: "Volume"
    serial: int
    size_bytes: int  # as it counts against the cap; while it is written, what it will take when full
    entries: bytearray = field(default_factory=bytearray)
    number: int = 0  # in the index; two volumes could have the same serial
    live: int = 0  # slots that the index points to
    foreign: bool = False  # its blocks have another size

    @property
    def slots(self) -> int:
        return len(self.entries) // ENTRY_BYTES

    @property
    def sparse(self) -> bool:
        return self.live * 2 <= self.slots


class Volume:
    def __init__(self, directory: str, worker_id: str, on_rejoin: Callable[[], None]) -> None:
        self._on_rejoin = on_rejoin
        self.directory = directory
        self.folder = Folder(expand_home(directory), worker_id)
        self.reads = Threads(READ_THREADS, READ_DEADLINE_S)
        self.writes = Threads(1, WRITE_DEADLINE_S)
        self.segments: set[Segment] = set()
        self.newer_bytes = 0
        self.grant = Grant(0, 0)
        self.loaded = False
        self.paused = False  # takes no writes until its next check
        self.must_wipe = False
        self.problem: str | None = None  # stands until a write succeeds
        self.check_at_s: float | None = 0.0  # by the event loop's clock
        self.measure_at_s = 0.0
        self.disk_free_bytes: int | None = None  # by the file system
        self.full = False
        self.expects_room = False  # free space will show when it is no longer full, as it does not under a quota
        self.yields = False  # it was trimmed while full, and since then keeps within the volume's free space
        self.write_errors = self.checksum_failures = 0

    @property
    def writable(self) -> bool:
        return self.loaded and not self.paused

    @property
    def used_bytes(self) -> int:
        return FOLDER_BYTES + self.newer_bytes + sum(segment.size_bytes for segment in self.segments)

    @property
    def free_bytes(self) -> int:
        return self.grant.allowed_bytes - self.used_bytes

    @property
    def warning(self) -> str | None:
        if self.reads.hung:
            return f"cannot read from {self.directory}: {self.reads.complaint}"
        if self.newer_bytes and not self.problem:
            return f"{self.folder.path} has files of a newer Stoker, which are not read but count against the cap"
        return self.problem

    async def call(self, function: Callable[[], Result]) -> Result:
        try:
            return await self.writes.run(function)
        except (OSError, ValueError) as error:  # the second is for a path that no system call takes
            self.write_errors += not isinstance(error, FolderInUseError | NodeFullError)
            self.pause(error)
            raise VolumeError from error

    async def repeat(self, function: Callable[[], Result | None]) -> Result:
        """For a call that does a bounded part of its work, and has no result until all is done."""
        while not (result := await self.call(function)):
            pass
        return result

    async def claim(self, limits: Limits, new_segments: int) -> None:
        used_bytes = self.used_bytes
        wanted_bytes = min(used_bytes + new_segments * limits.segment_bytes, limits.share_bytes)
        self.grant = await self.repeat(lambda: self.folder.claim(used_bytes, wanted_bytes, limits.cap_bytes))
        if self.yields:
            await self.measure(limits)
            if (spare_bytes := self._spare_bytes(limits)) is not None and spare_bytes < self.free_bytes:
                self.grant = self.grant._replace(allowed_bytes=used_bytes + spare_bytes)

    async def measure(self, limits: Limits) -> None:
        self.measure_at_s = asyncio.get_running_loop().time() + MEASURE_S
        free_bytes = None
        with suppress(OSError, ValueError):
            free_bytes = await self.writes.run(self.folder.free_bytes)
        self.disk_free_bytes = free_bytes
        self.expects_room |= self.full and not self.has_room(limits)

    def has_room(self, limits: Limits, segments: int = 1) -> bool:
        spare_bytes = self._spare_bytes(limits)
        return spare_bytes is None or spare_bytes >= segments * limits.segment_bytes

    async def resume(self, limits: Limits) -> None:
        """Let writes be tried again, unless it is full and they would surely fail."""
        if self.full:
            await self.measure(limits)
            if not self.has_room(limits):
                self.pause(no_space())
                return
            if self.expects_room:
                self.note_sound()
        self.paused = False

    def note_sound(self) -> None:
        if self.full:
            _log.info("%s has room again", self.directory)
            self._on_rejoin()
        self.problem, self.full, self.expects_room = None, False, False

    def pause(self, error: Exception) -> None:
        lacks_room = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if lacks_room and not self.full and not isinstance(error, NodeFullError):
            self.full, self.disk_free_bytes, self.measure_at_s = True, None, 0.0
        problem = f"not writing to {self.directory}: {getattr(error, 'strerror', None) or error}"
        if problem != self.problem:
            _log.warning("%s", problem)
        self.problem, self.paused = problem, True
        if self.check_at_s is None:
            wait_s = LOCK_RETRY_S if isinstance(error, FolderInUseError) else RETRY_S
            self.check_at_s = asyncio.get_running_loop().time() + wait_s

    def close(self) -> asyncio.Future[None]:
        self.loaded = False
        self.reads.close()
        return self.writes.close(self.folder.close)

    def _spare_bytes(self, limits: Limits) -> int | None:
        """Less what every worker's open segment may yet take, and one segment for blocks that are carried forward."""
        reserve_bytes = (self.grant.workers + 1) * limits.segment_bytes
        return None if self.disk_free_bytes is None else self.disk_free_bytes - reserve_bytes


def no_space() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
