"""Pulls from other workers within bounded staging, so that one slow peer delays no other."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Protocol

from stoker_core.protocol import Ticket
from stoker_core.serving.transfer import Chunk, ChunkReader, ChunkRequest, Chunks, Run, TransferError, read_run

MAX_LANES = 16
LANES_PER_PEER = 2
PEER_DEADLINE_S = 5.0  # to connect, and for each chunk


class Lane(Protocol):
    """Staging, and the means to fill it. It serves one transfer at a time."""

    def connect(self, ticket: Ticket) -> AbstractAsyncContextManager[ChunkReader]:
        """Raises `TransferError`. After a cancelled read, the lane must be safe to use again."""


@dataclass
class _Peer:
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(LANES_PER_PEER))
    users: int = 0
    timeouts: int = 0


@dataclass
class _TimedReader:
    reader: ChunkReader

    async def read(self, request: ChunkRequest) -> Chunk:
        async with asyncio.timeout(PEER_DEADLINE_S):
            return await self.reader.read(request)

    async def read_run(self, run: Run) -> Chunks:
        async with aclosing(read_run(self.reader, run)) as chunks:
            while True:
                async with asyncio.timeout(PEER_DEADLINE_S):
                    chunk = await anext(chunks, None)
                if not chunk:
                    return
                yield chunk


class PeerSource:
    def __init__(self, new_lane: Callable[[], Lane]) -> None:
        self._new_lane = new_lane
        self._idle_lanes: list[Lane] = []
        self._lane_turns = asyncio.Semaphore(MAX_LANES)
        self._peers: dict[tuple[str, int], _Peer] = {}

    @asynccontextmanager
    async def open(self, ticket: Ticket) -> AsyncIterator[ChunkReader]:
        async with AsyncExitStack() as stack:
            peer = await stack.enter_async_context(self._turn_with(ticket))
            await stack.enter_async_context(self._lane_turns)
            lane = self._idle_lanes.pop() if self._idle_lanes else self._new_lane()
            stack.callback(self._idle_lanes.append, lane)
            try:
                async with asyncio.timeout(PEER_DEADLINE_S):
                    reader = await stack.enter_async_context(lane.connect(ticket))
                yield _TimedReader(reader)
            except TimeoutError:
                peer.timeouts += 1
                raise TransferError(f"the holder did not answer within {PEER_DEADLINE_S:g} s") from None

    @asynccontextmanager
    async def _turn_with(self, ticket: Ticket) -> AsyncIterator[_Peer]:
        address = (ticket.host, ticket.port)
        peer = self._peers.setdefault(address, _Peer())
        timeouts_before = peer.timeouts
        peer.users += 1
        try:
            async with peer.turns:
                # Otherwise a queue for a frozen peer would wait out the deadline two transfers at a time.
                if peer.timeouts > timeouts_before:
                    raise TransferError("the holder has stopped answering")
                yield peer
        finally:
            peer.users -= 1
            if not peer.users:
                del self._peers[address]
