"""Server-sent events, with a deadline for clients that stop reading."""

import asyncio
from collections.abc import Awaitable, Mapping

import msgspec
from aiohttp import web

WRITE_DEADLINE_S = 30.0
_NEVER_BLOCKS_BYTES = 16 * 2**10  # well under the 64 KiB at which a transport pauses its writer


class ClientGoneError(Exception):
    """Nothing more can be sent. The message says why."""


class EventStream:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._transport = request.transport
        self.response = web.StreamResponse(
            headers={
                "Content-Type": "text/event-stream; charset=utf-8",
                "Cache-Control": "no-cache",
                "X-Accel-Buffering": "no",  # or nginx holds tokens back
            }
        )

    async def start(self, headers: Mapping[str, str]) -> None:
        self.response.headers.update(headers)
        await self._deliver(self.response.prepare(self._request), may_block=True)

    async def send(self, payload: object) -> None:
        event = b"data: %b\n\n" % msgspec.json.encode(payload)
        unsent_bytes = self._transport.get_write_buffer_size() if self._transport else 0
        await self._deliver(self.response.write(event), may_block=unsent_bytes > 0 or len(event) > _NEVER_BLOCKS_BYTES)

    async def finish(self) -> None:
        await self._deliver(self.response.write_eof(b"data: [DONE]\n\n"), may_block=True)

    def abort(self) -> None:
        """Closing would wait for the unsent bytes to be read."""
        if self._transport:
            self._transport.abort()

    async def _deliver(self, write: Awaitable[object], *, may_block: bool) -> None:
        """A timer costs about as much as the write, so a token for a client that keeps up goes without one."""
        try:
            if may_block:
                async with asyncio.timeout(WRITE_DEADLINE_S):
                    await write
            else:
                await write
        except TimeoutError:
            raise ClientGoneError(f"the client stopped reading for {WRITE_DEADLINE_S:g} s") from None
        except ConnectionError:
            raise ClientGoneError("the client disconnected") from None
