"""Serves leased blocks to the workers that pull them."""

import asyncio
import logging
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, aclosing
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from stoker_core.auth import same_secret
from stoker_core.challenge import send_challenge
from stoker_core.scheduling.cache import Blocks
from stoker_core.serving.peers import PEER_DEADLINE_S
from stoker_core.serving.transfer import Chunk, ChunkRequest, Run, TransferError
from stoker_engine.transfer import streaming
from stoker_engine.transfer.ahead import one_ahead
from stoker_engine.transfer.mooncake import MooncakeEngine
from stoker_engine.transfer.staging import Staging
from stoker_engine.transfer.wire import (
    MAX_PULLS,
    SLOTS,
    WIRE_VERSION,
    Denied,
    Hello,
    Pull,
    RemoteMemory,
    Staged,
    Streamed,
    Taken,
    Wire,
)

if TYPE_CHECKING:
    from stoker_engine.kv_store import KvStore
    from stoker_engine.transfer.device_staging import DeviceSlot, DeviceStaging

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
_HELLO = msgspec.msgpack.Decoder(Hello)
_PULL = msgspec.msgpack.Decoder(Pull)
_TAKEN = msgspec.msgpack.Decoder(Taken)

Stage = Callable[[ChunkRequest, memoryview], Awaitable[Chunk]]


class Leased(NamedTuple):
    """Leased blocks where they lie, for the routes that pass host staging by."""

    lend: Callable[[ChunkRequest], AbstractContextManager[Blocks]]
    store: "KvStore"


class Holder:
    """Only staging is registered with Mooncake, whose port asks for no token; the KV pool itself never is."""

    def __init__(
        self,
        stage: Stage,
        staging_bytes: int,
        token: str,
        mooncake: MooncakeEngine | None,
        leased: Leased | None,
        device: "DeviceStaging | None",
    ) -> None:
        self._stage = stage
        self._staging_bytes = staging_bytes
        self._token = token
        self._mooncake = mooncake
        self._leased = leased
        self._device = device
        self._idle_staging: list[Staging] = []
        self._staging_turns = asyncio.Semaphore(MAX_PULLS)

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        room = asyncio.Semaphore(MAX_CONNECTIONS)
        async with asyncio.TaskGroup() as tasks:
            while await room.acquire():
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError as error:
                    log.warning("could not accept a pull: %s", error)
                    room.release()
                    await asyncio.sleep(0.1)
                    continue
                tasks.create_task(self._attend(connection)).add_done_callback(lambda _: room.release())

    async def _attend(self, connection: socket.socket) -> None:
        with connection:
            try:
                wire = Wire(connection)
                try:
                    await self._authenticate(wire, connection)
                    await self._answer_pulls(wire)
                except TransferError as error:
                    log.warning("denied a pull: %s", error)
                    await wire.send(Denied(str(error)))
            except TimeoutError:
                log.warning("dropped a puller that went silent")
            except OSError:
                pass  # closing is how a puller says that it has finished

    async def _authenticate(self, wire: Wire, connection: socket.socket) -> None:
        async with asyncio.timeout(PEER_DEADLINE_S):
            expected = await send_challenge(connection, self._token)
            hello = await wire.receive(_HELLO)
        if not same_secret(hello.token, expected):
            raise TransferError("the fleet's token is wrong")
        if hello.version != WIRE_VERSION:
            raise TransferError(f"transfer protocol {hello.version} is not this worker's {WIRE_VERSION}")

    async def _answer_pulls(self, wire: Wire) -> None:
        async with self._staging_turns:
            while len(self._idle_staging) < SLOTS:
                self._idle_staging.append(self._new_staging())
            slots = [self._idle_staging.pop() for _ in range(SLOTS)]
            try:
                while True:
                    async with _patience():
                        pull = await wire.receive(_PULL)
                    await self._answer(wire, pull, slots)
            finally:
                self._idle_staging += reversed(slots)

    async def _answer(self, wire: Wire, pull: Pull, slots: list[Staging]) -> None:
        """By the best route that both ends have."""
        mooncake = self._mooncake if self._mooncake and self._mooncake.medium.reach == pull.reach else None
        leased = self._leased if pull.block_bytes and not pull.blocks.names else None
        device = self._device.for_holder if self._device and pull.device_bytes else None
        if mooncake and leased and device is not None and (device_slots := device.take()):
            try:
                await _offer(wire, _gathered(pull, device_slots, leased, mooncake.segment))
            finally:
                device.give_back(device_slots)
        elif mooncake and mooncake.medium.takes_host_memory:
            await _offer(wire, self._readable(pull, slots, mooncake.segment))
        elif leased and pull.can_stream and streaming.can_stream(leased.store):
            await _stream(wire, pull, leased)
        else:
            async with aclosing(one_ahead(self._staged(pull, slots))) as chunks:
                async for _, (data, checksum) in chunks:
                    async with _patience():
                        await wire.send(Staged(len(data), checksum, None))
                        await wire.send_bytes(data)

    async def _staged(self, pull: Pull, slots: list[Staging]) -> AsyncGenerator[tuple[Staging, Chunk], None]:
        room_bytes = min(self._staging_bytes, pull.host_bytes)
        for part, slot in zip(_parts(pull, room_bytes), cycle(slots)):
            async with _patience():
                chunk = await self._stage(part, slot.view[:room_bytes])
            yield slot, chunk

    async def _readable(self, pull: Pull, slots: list[Staging], segment: str) -> AsyncIterator[Staged]:
        async for slot, (data, checksum) in self._staged(pull, slots):
            yield Staged(len(data), checksum, RemoteMemory(segment, slot.address) if data else None)

    def _new_staging(self) -> Staging:
        if self._mooncake and self._mooncake.medium.takes_host_memory:
            return self._mooncake.new_staging(self._staging_bytes)
        return Staging(self._staging_bytes)


async def _stream(wire: Wire, pull: Pull, leased: Leased) -> None:
    for part in _parts(pull, max(streaming.TURN_BYTES, leased.store.block_bytes)):
        with leased.lend(part) as blocks:
            pieces = leased.store.in_place(blocks)
            async with _patience():
                await wire.send(Streamed(sum(map(len, pieces))))
                await wire.on_thread(partial(streaming.send_pieces, pieces=pieces))


async def _gathered(pull: Pull, slots: "list[DeviceSlot]", leased: Leased, segment: str) -> AsyncIterator[Staged]:
    for part, slot in zip(_parts(pull, min(slots[0].size_bytes, pull.device_bytes)), cycle(slots)):
        with leased.lend(part) as blocks:
            size_bytes, checksum = await slot.fill(blocks)
        yield Staged(size_bytes, checksum, RemoteMemory(segment, slot.address, on_device=True))


async def _offer(wire: Wire, chunks: AsyncIterator[Staged]) -> None:
    """Announce chunks for the puller to read, and stage none over one that it has yet to take."""
    untaken = 0
    async for staged in chunks:
        async with _patience():
            await wire.send(staged)
            untaken += staged.remote is not None
            if untaken == SLOTS:
                await wire.receive(_TAKEN)
                untaken -= 1
    for _ in range(untaken):
        async with _patience():
            await wire.receive(_TAKEN)


def _parts(pull: Pull, room_bytes: int) -> Iterable[ChunkRequest]:
    if not pull.block_bytes:
        return [pull.blocks]
    if pull.block_bytes > room_bytes:
        raise TransferError(f"a block has {pull.block_bytes} bytes, and staging holds {room_bytes}")
    return Run(pull.blocks, pull.block_bytes, room_bytes // pull.block_bytes).parts()


def _patience() -> asyncio.Timeout:
    """Twice the puller's deadline, since a wait here also spans the puller's read and commit of a chunk."""
    return asyncio.timeout(2 * PEER_DEADLINE_S)
