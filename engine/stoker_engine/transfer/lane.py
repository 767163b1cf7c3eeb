"""Pulls chunks from a holder into staging."""

import asyncio
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING

import msgspec

from stoker_core.challenge import challenge_bytes, proof
from stoker_core.network import family_of
from stoker_core.protocol import Ticket
from stoker_core.serving.transfer import Chunk, ChunkReader, ChunkRequest, Chunks, Run, TransferError
from stoker_engine.transfer.ahead import one_ahead
from stoker_engine.transfer.mooncake import MooncakeReader
from stoker_engine.transfer.staging import Staging
from stoker_engine.transfer.streaming import Incoming, can_stream
from stoker_engine.transfer.wire import SLOTS, WIRE_VERSION, Denied, Hello, Pull, Staged, Streamed, Taken, Wire

if TYPE_CHECKING:
    from stoker_engine.kv_store import KvStore
    from stoker_engine.transfer.device_staging import DeviceSlot

Announcement = Staged | Streamed
_NOT_OFFERED = "the holder chose a route that was not offered"
_ANSWER: msgspec.msgpack.Decoder[Announcement | Denied] = msgspec.msgpack.Decoder(Announcement | Denied)


class SocketLane:
    def __init__(
        self, staging_bytes: int, token: str, mooncake: MooncakeReader | None, store: "KvStore | None"
    ) -> None:
        self._store = store
        self._slots = [Staging(staging_bytes) for _ in range(SLOTS)]
        self._token = token
        self._mooncake = mooncake

    @asynccontextmanager
    async def connect(self, ticket: Ticket) -> AsyncIterator[ChunkReader]:
        try:
            with socket.socket(family_of(ticket.host)) as connection:
                wire = Wire(connection)
                await asyncio.get_running_loop().sock_connect(connection, (ticket.host, ticket.port))
                await wire.receive_into(memoryview(challenge := bytearray(challenge_bytes())))
                await wire.send(Hello(WIRE_VERSION, proof(self._token, challenge)))
                yield _Reader(wire, self._slots, self._mooncake, self._store)
        except TimeoutError:
            raise  # an OSError too, but the caller counts these
        except OSError as error:
            raise TransferError(f"the holder at {ticket.host}:{ticket.port} is unreachable: {error}") from error


@dataclass
class _Reader:
    wire: Wire
    slots: list[Staging]
    mooncake: MooncakeReader | None
    store: "KvStore | None"

    async def read(self, request: ChunkRequest) -> Chunk:
        mooncake = await self._ask(request, 0, None)
        return await self._to_host(await self._announced(), 0, mooncake)

    async def read_run(self, run: Run) -> Chunks:
        with self.mooncake.device_slots() if self.mooncake else nullcontext() as device_slots:
            mooncake = await self._ask(run.blocks, run.block_bytes, device_slots)
            async with aclosing(self._announcements(run)) as announcements:
                first = await anext(announcements)
                if isinstance(first, Streamed):
                    yield self._incoming(first)
                    async for announced in announcements:
                        yield self._incoming(announced)
                    return
                async with aclosing(one_ahead(self._staged(first, announcements, mooncake, device_slots))) as chunks:
                    async for chunk in chunks:
                        yield chunk

    async def _announcements(self, run: Run) -> AsyncGenerator[Announcement, None]:
        left_bytes = run.blocks.block_count * run.block_bytes
        while True:
            yield (announced := await self._announced())
            if (left_bytes := left_bytes - announced.size_bytes) <= 0:
                return

    def _incoming(self, announced: Announcement) -> Incoming:
        if not (isinstance(announced, Streamed) and self.store and can_stream(self.store)):
            raise TransferError(_NOT_OFFERED)
        return Incoming(self.wire, self.store, self.slots[0].view, announced.size_bytes)

    async def _staged(
        self,
        first: Announcement,
        rest: AsyncIterator[Announcement],
        mooncake: MooncakeReader | None,
        device_slots: "list[DeviceSlot] | None",
    ) -> Chunks:
        turns = cycle(range(SLOTS))
        staged: Announcement | None = first
        while staged:
            turn = next(turns)
            if isinstance(staged, Staged) and staged.remote and staged.remote.on_device and mooncake and device_slots:
                slot = device_slots[turn]
                _require_room(staged, slot.size_bytes)
                await mooncake.read_to_device(staged.remote, staged.size_bytes, slot)
                await self.wire.send(Taken())
                yield slot.holding(staged.size_bytes, staged.checksum)
            else:
                yield await self._to_host(staged, turn, mooncake)
            staged = await anext(rest, None)

    async def _ask(
        self, blocks: ChunkRequest, block_bytes: int, device_slots: "list[DeviceSlot] | None"
    ) -> MooncakeReader | None:
        # While Mooncake is still busy with an abandoned read, the socket carries the bytes, so that nobody waits.
        mooncake = self.mooncake if self.mooncake and not self.mooncake.busy else None
        device_bytes = device_slots[0].size_bytes if device_slots else 0
        reach = mooncake.reach if mooncake else None
        await self.wire.send(
            Pull(blocks, block_bytes, len(self.slots[0].view), device_bytes, reach, can_stream(self.store))
        )
        return mooncake

    async def _announced(self) -> Announcement:
        answer = await self.wire.receive(_ANSWER)
        if isinstance(answer, Denied):
            raise TransferError(answer.reason)
        return answer

    async def _to_host(self, staged: Announcement, turn: int, mooncake: MooncakeReader | None) -> Chunk:
        if not isinstance(staged, Staged):
            raise TransferError(_NOT_OFFERED)
        _require_room(staged, len(self.slots[turn].view))
        if not staged.remote:
            data = self.slots[turn].view[: staged.size_bytes]
            await self.wire.receive_into(data)
        elif mooncake and not staged.remote.on_device:
            data = await mooncake.read(staged.remote, staged.size_bytes, turn)
            await self.wire.send(Taken())
        else:
            raise TransferError(_NOT_OFFERED)
        return Chunk(data, staged.checksum)


def _require_room(staged: Staged, room_bytes: int) -> None:
    if staged.size_bytes > room_bytes:
        raise TransferError(f"the holder staged {staged.size_bytes} bytes, which staging cannot take")
