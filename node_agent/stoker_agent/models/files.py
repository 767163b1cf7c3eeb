"""Disk work that survives a crash, and that can be interrupted."""

import asyncio
import fcntl
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

PIECE_BYTES = 4 * 2**20
PARALLEL_FILES = 4

Result = TypeVar("Result")

_this_thread = threading.local()


async def in_thread(work: Callable[[], Result]) -> Result:
    """Cancelling ends `work` at its next `pieces`, and waits for that, so that no lock is given up too early."""
    cancelled = threading.Event()

    def run() -> Result:
        _this_thread.cancelled = cancelled
        try:
            return work()
        finally:
            del _this_thread.cancelled

    running = asyncio.get_running_loop().run_in_executor(None, run)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        while not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        running.exception()  # of no interest now, but asyncio would log it
        raise


async def each_in_parallel(names: Iterable[str], work: Callable[[str], Awaitable[None]]) -> None:
    """The first failure stops the rest, and is raised as it is."""
    waiting = iter(names)

    async def lane() -> None:
        for name in waiting:
            await work(name)

    # Not a TaskGroup: in Python 3.11, a failure in one leaves the caller marked as being cancelled.
    lanes = [asyncio.create_task(lane()) for _ in range(PARALLEL_FILES)]
    try:
        await asyncio.gather(*lanes)
    finally:
        for each in lanes:
            each.cancel()
        await asyncio.gather(*lanes, return_exceptions=True)


def pieces(path: Path) -> Iterator[bytes]:
    """Call it under `in_thread`."""
    with path.open("rb", buffering=0) as file:
        while piece := file.read(PIECE_BYTES):
            if _this_thread.cancelled.is_set():
                raise InterruptedError
            yield piece


def open_private(path: Path, mode: str) -> BinaryIO:
    file: BinaryIO = open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))  # type: ignore[assignment]  # noqa: SIM115
    return file


def flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def try_lock(folder: Path) -> int | None:
    """A descriptor that holds the folder's lock until it is closed, or None if someone else has it or it is gone."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), folder.stat()):  # its last holder may have removed it
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    except OSError:
        os.close(descriptor)
        raise
    os.close(descriptor)
    return None


def size_of(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def explain(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
