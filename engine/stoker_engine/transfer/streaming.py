"""The socket's route between two CPU pools: a block at a time, so that each stays in a core's cache from end to end.

Waking the event loop costs more than moving a block, so threads move many blocks a turn, with blocking calls.
"""

import asyncio
import socket
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from stoker_core.network import fill
from stoker_core.scheduling.cache import Blocks
from stoker_core.serving import peers
from stoker_core.tiers.tier import Pieces
from stoker_engine.transfer.wire import Wire

if TYPE_CHECKING:
    from stoker_engine.kv_store import KvStore

TURN_BYTES = 32 * 2**20  # pinned at each end while they travel
MIN_BLOCK_BYTES = 2**17  # a smaller block costs less to copy than to send by itself
_DIGEST_BYTES = 8


def can_stream(store: "KvStore | None") -> bool:
    return store is not None and store.device.type == "cpu" and store.block_bytes >= MIN_BLOCK_BYTES


def send_pieces(connection: socket.socket, pieces: Pieces) -> None:
    """Each with its checksum after it. The socket takes its own copy and shows nobody the pool, so none is staged."""
    for piece in pieces:
        parts = [piece, memoryview(xxhash.xxh3_64_digest(piece))]
        if (sent := connection.sendmsg(parts)) < len(piece) + _DIGEST_BYTES:
            connection.sendall(b"".join(parts)[sent:])


@dataclass(frozen=True)
class Incoming:
    """Blocks that are still on their way."""

    wire: Wire
    store: "KvStore"
    staging: memoryview
    size_bytes: int

    async def write_if_intact(self, blocks: Blocks) -> bool:
        async with asyncio.timeout(peers.PEER_DEADLINE_S):
            return await self.wire.on_thread(lambda connection: self._receive(connection, blocks))

    def _receive(self, connection: socket.socket, blocks: Blocks) -> bool:
        digest = memoryview(bytearray(_DIGEST_BYTES))
        for target in self.store.in_place(blocks):
            piece = self.staging[: len(target)]
            fill(connection, piece)
            fill(connection, digest)
            if xxhash.xxh3_64_digest(piece) != digest:
                return False
            np.copyto(np.asarray(target), np.asarray(piece))  # without the GIL
        return True
