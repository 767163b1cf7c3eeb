"""Serves leased blocks to the workers that pull them."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

import msgspec

from stoker_core.auth import same_secret
from stoker_core.serving.peers import PEER_DEADLINE_S
from stoker_core.serving.transfer import Chunk, ChunkRequest, TransferError
from stoker_engine.transfer.mooncake import MooncakeEngine
from stoker_engine.transfer.staging import Staging
from stoker_engine.transfer.wire import WIRE_VERSION, Denied, Hello, Pull, RemoteMemory, Staged, Wire

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
MAX_STAGING_BUFFERS = 16
_HELLO = msgspec.msgpack.Decoder(Hello)
_PULL = msgspec.msgpack.Decoder(Pull)

Stage = Callable[[ChunkRequest, memoryview], Awaitable[Chunk]]


class Holder:
    """Only staging is registered with Mooncake, whose port asks for no token; the KV pool itself never is."""

    def __init__(self, stage: Stage, staging_bytes: int, token: str, mooncake: MooncakeEngine | None) -> None:
        self._stage = stage
        self._staging_bytes = staging_bytes
        self._token = token
        self._mooncake = mooncake
        self._idle_staging: list[Staging] = []
        self._staging_turns = asyncio.Semaphore(MAX_STAGING_BUFFERS)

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
                    await self._authenticate(wire)
                    await self._answer_pulls(wire)
                except TransferError as error:
                    log.warning("denied a pull: %s", error)
                    await wire.send(Denied(str(error)))
            except TimeoutError:
                log.warning("dropped a puller that went silent")
            except OSError:
                pass  # closing is how a puller says that it has finished

    async def _authenticate(self, wire: Wire) -> None:
        async with asyncio.timeout(PEER_DEADLINE_S):
            hello = await wire.receive(_HELLO)
        if not same_secret(hello.token, self._token):
            raise TransferError("the fleet's token is wrong")
        if hello.version != WIRE_VERSION:
            raise TransferError(f"transfer protocol {hello.version} is not this worker's {WIRE_VERSION}")

    async def _answer_pulls(self, wire: Wire) -> None:
        async with self._staging_turns:
            staging = self._idle_staging.pop() if self._idle_staging else self._new_staging()
            try:
                while True:
                    # Twice the puller's deadline, since it also spans the puller's read and commit of the last chunk.
                    async with asyncio.timeout(2 * PEER_DEADLINE_S):
                        await self._answer(wire, await wire.receive(_PULL), staging)
            finally:
                self._idle_staging.append(staging)

    async def _answer(self, wire: Wire, pull: Pull, staging: Staging) -> None:
        data, checksum = await self._stage(pull.chunk, staging.view)
        if pull.by_mooncake and self._mooncake and data:
            await wire.send(Staged(len(data), checksum, RemoteMemory(self._mooncake.segment, staging.address)))
        else:
            await wire.send(Staged(len(data), checksum, None))
            await wire.send_bytes(data)

    def _new_staging(self) -> Staging:
        staging = Staging(self._staging_bytes)
        if self._mooncake:
            self._mooncake.register(staging)
        return staging
