"""The connection between a puller and a holder. Both transports negotiate over it; the built-in one also sends on it.

puller                        holder
                       <---   a challenge, on a fleet with TLS
Hello(token or proof)  --->
Pull                   --->   chooses the route, and stages a chunk in each of its two slots
                       <---   Staged or Streamed for each chunk, or Denied
the bytes follow; or the puller reads them through Mooncake, and then says
Taken                  --->   stages the chunk after next in that slot
another Pull, or closing, which gives the staging back
"""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated, TypeVar

import msgspec
from msgspec import Struct

from stoker_core.serving.peers import MAX_LANES
from stoker_core.serving.transfer import ChunkRequest, TransferError
from stoker_engine.executor import outlast

WIRE_VERSION = 2
MAX_PULLS = 16  # that a holder serves at once
SLOTS = 2  # at each end: one chunk travels while the other is copied
_MAX_FRAME_BYTES = 4096
_threads = ThreadPoolExecutor(MAX_LANES + MAX_PULLS, "kv-wire")  # so that none waits behind a frozen peer

Frame = TypeVar("Frame")
Result = TypeVar("Result")
Size = Annotated[int, msgspec.Meta(ge=0)]


class Hello(Struct, frozen=True):
    version: int
    token: str


class Pull(Struct, frozen=True):
    """The sizes are those of the puller's slots."""

    blocks: ChunkRequest
    block_bytes: Size  # 0: answer in one chunk
    host_bytes: Size
    device_bytes: Size  # 0: it has no staging on its device
    reach: str | None  # of its Mooncake engine, if that is free
    can_stream: bool


class RemoteMemory(Struct, frozen=True):
    segment: str
    address: Size
    on_device: bool = False


class Staged(Struct, frozen=True, tag=True):
    size_bytes: Size
    checksum: int
    remote: RemoteMemory | None  # None: the bytes follow


class Streamed(Struct, frozen=True, tag=True):
    """The blocks follow, as `streaming` sends them."""

    size_bytes: Size


class Taken(Struct, frozen=True, tag=True):
    pass


class Denied(Struct, frozen=True, tag=True):
    reason: str


class Wire:
    """Works on the bare socket, because a stream would copy each chunk twice more on its way to staging."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    async def send(self, frame: Struct) -> None:
        body = msgspec.msgpack.encode(frame)
        await self.send_bytes(len(body).to_bytes(4, "little") + body)

    async def receive(self, decoder: msgspec.msgpack.Decoder[Frame]) -> Frame:
        prefix = bytearray(4)
        await self.receive_into(memoryview(prefix))
        size = int.from_bytes(prefix, "little")
        if size > _MAX_FRAME_BYTES:
            raise TransferError(f"the peer announced a message of {size} bytes")
        body = bytearray(size)
        await self.receive_into(memoryview(body))
        try:
            return decoder.decode(body)
        except (ValueError, RecursionError) as error:
            raise TransferError(f"the peer's message makes no sense: {error}") from error

    async def on_thread(self, work: Callable[[socket.socket], Result]) -> Result:
        """For blocking calls on the connection. To cancel them is to end it."""
        self._connection.setblocking(True)
        working = self._loop.run_in_executor(_threads, work, self._connection)
        try:
            return await asyncio.shield(working)
        except asyncio.CancelledError:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_RDWR)
            await outlast(working)
            raise
        finally:
            self._connection.setblocking(False)

    async def send_bytes(self, data: bytes | memoryview) -> None:
        await self._loop.sock_sendall(self._connection, data)

    async def receive_into(self, buffer: memoryview) -> None:
        while buffer:
            count = await self._loop.sock_recv_into(self._connection, buffer)
            if not count:
                raise ConnectionResetError("the peer closed the connection")
            buffer = buffer[count:]
