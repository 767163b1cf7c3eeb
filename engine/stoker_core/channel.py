"""Typed messages over a WebSocket, sent without waiting."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web

log = logging.getLogger(__name__)

HEARTBEAT_S = 6.0  # a silent peer is pinged after this, and dropped after half as long again
MAX_UNSENT_MESSAGES = 16_384

Incoming = TypeVar("Incoming")


class Channel:
    def __init__(self, socket: web.WebSocketResponse | ClientWebSocketResponse) -> None:
        self._socket = socket
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue(MAX_UNSENT_MESSAGES)
        self._closed = asyncio.Event()

    def send(self, message: msgspec.Struct) -> None:
        try:
            self._unsent.put_nowait(msgspec.msgpack.encode(message))
        except asyncio.QueueFull:
            self.close()

    def close(self) -> None:
        """What is unsent is lost."""
        self._closed.set()

    async def run(self, decoder: msgspec.msgpack.Decoder[Incoming], on_message: Callable[[Incoming], None]) -> None:
        """Exchange messages until the peer leaves, stops reading, or sends something that cannot be understood."""
        parts = (self._read(decoder, on_message), self._write(), self._closed.wait())
        tasks = [asyncio.create_task(part) for part in parts]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except (ConnectionError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            log.warning("closing a connection: %s", error)
        finally:
            for task in tasks:
                task.cancel()

    async def _read(self, decoder: msgspec.msgpack.Decoder[Incoming], on_message: Callable[[Incoming], None]) -> None:
        async for frame in self._socket:
            if frame.type is not WSMsgType.BINARY:
                return
            on_message(decoder.decode(frame.data))

    async def _write(self) -> None:
        while True:
            await self._socket.send_bytes(await self._unsent.get())
