"""The one way that KV enters and leaves a worker: through staging, checked, and only then committed."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import xxhash
from msgspec import Struct

from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Ticket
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


class Chunk(NamedTuple):
    data: memoryview  # staging; valid until the next read
    checksum: int  # as taken where the blocks came from


class ChunkReader(Protocol):
    async def read(self, request: ChunkRequest) -> Chunk:
        """Raises `TransferError`."""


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
    block_bytes: int
    chunk_blocks: int
    on_unpin: Callable[[], None]  # the pin may have been the last hold on blocks that a request waits for
    received_bytes: int = 0
    sent_bytes: int = 0

    async def stage(self, request: ChunkRequest, staging: memoryview) -> Chunk:
        """Copy leased blocks out for a peer to read."""
        size = request.block_count * self.block_bytes
        try:
            pin = self.leases.pin(request.lease_id, request.fingerprint, request.first_block, request.block_count)
        except LeaseError as error:
            raise TransferError(str(error)) from error
        try:
            if size > len(staging):
                raise TransferError(f"{size} bytes were asked for at once, and staging holds {len(staging)}")
            await self.executor.read_blocks(pin.blocks, [staging[:size]])
        finally:
            pin.release()
            self.on_unpin()
        self.sent_bytes += size
        return Chunk(staging[:size], xxhash.xxh3_64_intdigest(staging[:size]))

    async def bring_in(self, fetch: Fetch, source: KvSource) -> None:
        """The source writes only to its staging, so whatever it delivers late cannot reach a live block."""
        async with source.open(fetch.ticket) as reader:
            while count := min(fetch.missing_blocks, self.chunk_blocks):
                request = ChunkRequest(fetch.ticket.lease_id, fetch.fingerprint, fetch.next_block, count)
                data, checksum = await reader.read(request)
                if len(data) != count * self.block_bytes or xxhash.xxh3_64_intdigest(data) != checksum:
                    raise TransferError("the checksum does not match")
                if pin := fetch.pin_next(count):
                    with pin as blocks:
                        await self.executor.write_blocks(blocks, [data])
                    fetch.commit(count)
                    self.received_bytes += len(data)
