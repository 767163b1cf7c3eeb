"""Reads and writes a segment's two files. Everything here blocks, so it runs on a volume's threads."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stoker_core.tiers.tier import Link, each_block
from stoker_engine.disk.format import (
    ENTRY_BYTES,
    HEADER_BYTES,
    LISTING_BYTES,
    PAGE_BYTES,
    Entry,
    blocks_name,
    checksum_of,
    decode_header,
    encode_entry,
    encode_header,
    index_name,
    whole_pages,
)

MAX_SLOTS = 1 << 16
_O_DIRECT = getattr(os, "O_DIRECT", 0)
_NOT_THE_FILES_FAULT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Stored(NamedTuple):
    """A segment as it was found."""

    serial: int
    size_bytes: int
    block_bytes: int | None  # None if its header is damaged
    entries: bytes  # of the blocks that are whole
    damaged: bool


class Run(NamedTuple):
    """Blocks that lie side by side, and the memory that they are read into."""

    path: Path
    first_slot: int
    entries: list[Entry]
    into: memoryview


def aligned_memory(size_bytes: int) -> memoryview:
    """Each transfer gets its own, which its thread keeps alive: one that ends late touches nothing in use."""
    memory = np.empty(size_bytes + PAGE_BYTES, np.uint8)
    start = -memory.ctypes.data % PAGE_BYTES
    return memory.data[start : start + size_bytes]


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_all(descriptor: int, pieces: Sequence[bytes | memoryview], offset: int) -> None:
    if os.pwritev(descriptor, pieces, offset) < sum(map(len, pieces)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def bytes_on_disk(path: Path) -> int:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return 0
    return whole_pages(max(status.st_size, status.st_blocks * 512)) + LISTING_BYTES


def create(folder: Path, serial: int, block_bytes: int) -> None:
    new_file = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with opened(folder / index_name(serial), new_file) as index, opened(folder / blocks_name(serial), new_file):
        write_all(index, [encode_header(block_bytes)], 0)


def append(folder: Path, serial: int, first_slot: int, links: Sequence[Link], blocks: Sequence[memoryview]) -> bytes:
    """Returns the new entries. They are written last, so a killed process leaves none without its block."""
    entries = b"".join(map(encode_entry, links, blocks))
    block_bytes = len(blocks[0])
    path, offset = folder / blocks_name(serial), first_slot * block_bytes
    entries_offset = HEADER_BYTES + first_slot * ENTRY_BYTES
    if path.stat().st_size < offset or (folder / index_name(serial)).stat().st_size < entries_offset:
        raise FileNotFoundError(errno.ENOENT, "the segment has been cut short")
    _past_page_cache(path, os.O_WRONLY, block_bytes, lambda descriptor: write_all(descriptor, blocks, offset))
    with opened(folder / index_name(serial), os.O_WRONLY) as index:
        write_all(index, [entries], entries_offset)
    return entries


def read(runs: Sequence[Run], block_bytes: int) -> set[bytes]:
    """Returns the names of the blocks that are damaged or gone."""
    return {name for run in runs for name in _read_run(run, block_bytes)}


def load(folder: Path, serials: Sequence[int]) -> list[Stored]:
    return [_load(folder, serial) for serial in serials]


def delete(folder: Path, serial: int) -> int:
    """Returns the bytes freed."""
    freed_bytes = 0
    for path in (folder / index_name(serial), folder / blocks_name(serial)):
        freed_bytes += bytes_on_disk(path)
        path.unlink(missing_ok=True)
    return freed_bytes


def _read_run(run: Run, block_bytes: int) -> list[bytes]:
    offset = run.first_slot * block_bytes
    whole = 0
    with _unreadable_is_damage():
        size_bytes = _past_page_cache(run.path, os.O_RDONLY, block_bytes, lambda fd: os.preadv(fd, [run.into], offset))
        whole = (size_bytes or 0) // block_bytes
    return [
        entry.name
        for number, (entry, block) in enumerate(zip(run.entries, each_block([run.into], block_bytes), strict=True))
        if number >= whole or checksum_of(entry.name, block) != entry.checksum
    ]


def _load(folder: Path, serial: int) -> Stored:
    index_path, blocks_path = folder / index_name(serial), folder / blocks_name(serial)
    index, data_bytes = b"", 0
    with _unreadable_is_damage(), opened(index_path, os.O_RDONLY) as descriptor:
        index = os.read(descriptor, min(os.fstat(descriptor).st_size, HEADER_BYTES + MAX_SLOTS * ENTRY_BYTES))
        data_bytes = blocks_path.lstat().st_size
    size_bytes = bytes_on_disk(index_path) + bytes_on_disk(blocks_path)
    block_bytes = decode_header(index)
    if not block_bytes:
        return Stored(serial, size_bytes, None, b"", damaged=size_bytes > 2 * LISTING_BYTES)
    listed = (len(index) - HEADER_BYTES) // ENTRY_BYTES
    whole = min(listed, data_bytes // block_bytes)
    entries = index[HEADER_BYTES : HEADER_BYTES + whole * ENTRY_BYTES]
    return Stored(serial, size_bytes, block_bytes, entries, damaged=data_bytes != listed * block_bytes)


@contextmanager
def _unreadable_is_damage() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NOT_THE_FILES_FAULT:
            raise


def _past_page_cache(path: Path, flags: int, block_bytes: int, transfer: Callable[[int], int | None]) -> int | None:
    """The host tier is the cache in RAM; a second copy there would only push out the weights."""
    if _O_DIRECT and block_bytes % PAGE_BYTES == 0:
        try:
            with opened(path, flags | _O_DIRECT) as descriptor:
                return transfer(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # the file system has no direct I/O, or wants a larger alignment
                raise
    with opened(path, flags) as descriptor:
        size_bytes = transfer(descriptor)
        with suppress(AttributeError, OSError):  # macOS has no such call
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return size_bytes
