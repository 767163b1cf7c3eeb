"""The one way that KV enters and leaves a worker: through staging, checked, and only then committed."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import xxhash
from msgspec import Struct

from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Ticket
from stoker_core.scheduling.cache import Blocks
from stoker_core.scheduling.fetch import Fetch
from stoker_core.scheduling.leases import LeaseError, Leases
from stoker_core.serving.executor import Executor

CHUNK_BYTES = 8 * 2**20
MAX_NAMES = 200  # so that a request fits a frame of the wire


class TransferError(Exception):
    """KV did not arrive. It is computed instead, so this never reaches a client."""


class ChunkRequest(Struct, frozen=True):
    """Leased blocks; or, with `names`, as many of those as the holder has cached in a row, which may be none."""

    lease_id: str
    fingerprint: bytes
    first_block: int
    block_count: int
    names: tuple[bytes, ...] = ()  # at most `MAX_NAMES`


class Run(Struct, frozen=True):
    """Leased blocks that take any number of chunks."""

    blocks: ChunkRequest
    block_bytes: int
    chunk_blocks: int

    def parts(self) -> Iterator[ChunkRequest]:
        lease, end = self.blocks, self.blocks.first_block + self.blocks.block_count
        for first in range(lease.first_block, end, self.chunk_blocks):
            yield ChunkRequest(lease.lease_id, lease.fingerprint, first, min(self.chunk_blocks, end - first))


class Chunk(NamedTuple):
    data: memoryview  # staging; valid until the next read
    checksum: int  # as taken where the blocks came from

    @property
    def size_bytes(self) -> int:
        return len(self.data)


class EngineChunk(Protocol):
    """Blocks that only the engine can check: on the device, or still on their way. Write them before the next read."""

    @property
    def size_bytes(self) -> int: ...

    async def write_if_intact(self, blocks: Blocks) -> bool:
        """Like `Executor.write_blocks`, but it writes no block whose checksum does not match, and has a deadline."""


Chunks = AsyncGenerator[Chunk | EngineChunk, None]


class ChunkReader(Protocol):
    async def read(self, request: ChunkRequest) -> Chunk:
        """Raises `TransferError`."""


@runtime_checkable
class RunReader(Protocol):
    """A `ChunkReader` that can do better than to ask for each chunk in turn."""

    def read_run(self, run: Run) -> Chunks:
        """In order, and in chunks of any size. Raises `TransferError`."""


def read_run(reader: ChunkReader, run: Run) -> Chunks:
    return reader.read_run(run) if isinstance(reader, RunReader) else _in_turn(reader, run)


async def _in_turn(reader: ChunkReader, run: Run) -> Chunks:
    for part in run.parts():
        yield await reader.read(part)


class KvSource(Protocol):
    def open(self, ticket: Ticket) -> AbstractAsyncContextManager[ChunkReader]:
        """Raises `TransferError`. Neither this nor a read may wait without bound."""


def staging_bytes(kv_format: KvFormat, chunk_bytes: int = CHUNK_BYTES) -> int:
    """The size of a staging buffer: whole blocks, and at least one."""
    return max(1, chunk_bytes // kv_format.block_bytes) * kv_format.block_bytes


@dataclass
class BlockMover:
    executor: Executor
    leases: Leases
    kv_format: KvFormat
    chunk_blocks: int
    on_unpin: Callable[[], None]  # the pin may have been the last hold on blocks that a request waits for
    received_bytes: int = 0
    sent_bytes: int = 0

    @contextmanager
    def lend(self, request: ChunkRequest) -> Iterator[Blocks]:
        """Hold leased blocks while they are copied out."""
        try:
            pin = self.leases.pin(request.lease_id, request.fingerprint, request.first_block, request.block_count)
        except LeaseError as error:
            raise TransferError(str(error)) from error
        try:
            with pin as blocks:
                yield blocks
        finally:
            self.on_unpin()
        self.sent_bytes += self.kv_format.bytes_of(blocks)

    async def stage(self, request: ChunkRequest, staging: memoryview) -> Chunk:
        """Copy leased blocks out for a peer to read."""
        with self.lend(request) as blocks:
            size = self.kv_format.bytes_of(blocks)
            if size > len(staging):
                raise TransferError(f"{size} bytes were asked for at once, and staging holds {len(staging)}")
            await self.executor.read_blocks(blocks, [staging[:size]])
        return Chunk(staging[:size], xxhash.xxh3_64_intdigest(staging[:size]))

    async def bring_in(self, fetch: Fetch, source: KvSource) -> None:
        """The source writes only to its staging, so whatever it delivers late cannot reach a live block."""
        async with source.open(fetch.ticket) as reader:
            while run_blocks := fetch.run_blocks:
                wanted = ChunkRequest(fetch.ticket.lease_id, fetch.fingerprint, fetch.next_block, run_blocks)
                async with aclosing(read_run(reader, Run(wanted, fetch.block_bytes, self.chunk_blocks))) as chunks:
                    while fetch.missing_blocks and fetch.next_block < wanted.first_block + run_blocks:
                        await self._commit(fetch, await anext(chunks, None))

    async def _commit(self, fetch: Fetch, chunk: Chunk | EngineChunk | None) -> None:
        size = chunk.size_bytes if chunk else 0
        count, odd_bytes = divmod(size, fetch.block_bytes)
        if not fetch.missing_blocks:
            return  # the request ended meanwhile
        if not chunk or odd_bytes or not 0 < count <= fetch.run_blocks:
            raise TransferError(f"the holder sent {size} bytes, which are not the blocks that were asked for")
        if pin := fetch.pin_next(count):
            with pin as blocks:
                if not await self._write_if_intact(chunk, blocks):
                    raise TransferError("the checksum does not match")
            fetch.commit(count)
            fetch.moved_bytes += size
            self.received_bytes += size

    async def _write_if_intact(self, chunk: Chunk | EngineChunk, blocks: Blocks) -> bool:
        if not isinstance(chunk, Chunk):
            return await chunk.write_if_intact(blocks)
        if intact := xxhash.xxh3_64_intdigest(chunk.data) == chunk.checksum:
            await self.executor.write_blocks(blocks, [chunk.data])
        return intact
