"""Passes gateways' calls to the server, and its answers back as they come."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from stoker_agent.external.server import ANSWER_TIMEOUT_S, Server
from stoker_core.protocol import Client, Forward, Refusal, Refused, Relayed

PATHS = ("/v1/chat/completions", "/v1/completions")
MAX_CALLS = 4096
MAX_ANSWER_BYTES = 256 * 2**20
_PIECE_BYTES = 16 * 2**10
_MAX_HEADERS = 16
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=ANSWER_TIMEOUT_S)  # a stall is for `Pulse` to find


@dataclass
class _Call:
    task: asyncio.Task[None] = field(init=False)
    received_bytes: int = 0


class Relay:
    def __init__(self, on_bytes: Callable[[], None], on_loss: Callable[[], None]) -> None:
        self._on_bytes = on_bytes
        self._on_loss = on_loss
        self._calls: dict[tuple[Client, str], _Call] = {}

    @property
    def count(self) -> int:
        return len(self._calls)

    @property
    def mid_answer(self) -> bool:
        return any(call.received_bytes for call in self._calls.values())

    def forward(self, client: Client, order: Forward, server: Server) -> None:
        """An id that is in use replaces its call."""
        self.release(client, order.request_id)
        if fault := _fault_of(order):
            client(Refused(order.request_id, Refusal.INVALID, fault))
        elif self.count >= MAX_CALLS:
            client(Refused(order.request_id, Refusal.BUSY, f"{MAX_CALLS} calls are open already"))
        else:
            call = self._calls[client, order.request_id] = _Call()
            call.task = asyncio.create_task(self._run(client, order, server, call))

    def release(self, client: Client, request_id: str) -> None:
        if call := self._calls.pop((client, request_id), None):
            call.task.cancel()

    def release_all(self, client: Client) -> None:
        for owner, request_id in list(self._calls):
            if owner == client:
                self.release(client, request_id)

    async def _run(self, client: Client, order: Forward, server: Server, call: _Call) -> None:
        request_id = order.request_id
        try:
            async with server.request(order.path, order.body, order.headers, _TIMEOUT) as response:
                async for piece in response.content.iter_chunked(_PIECE_BYTES):
                    call.received_bytes += len(piece)
                    if call.received_bytes > MAX_ANSWER_BYTES:
                        client(Refused(request_id, Refusal.LOST, f"its answer is over {MAX_ANSWER_BYTES} bytes"))
                        return
                    if response.status == 200:  # a hung engine's front end can still refuse
                        self._on_bytes()
                    client(Relayed(request_id, response.status, piece))
            client(Relayed(request_id, response.status, last=True))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            client(Refused(request_id, Refusal.LOST, f"lost {server.url}: {server.explain(error)}"))
            self._on_loss()
        finally:
            if self._calls.get((client, request_id)) is call:
                del self._calls[client, request_id]


def _fault_of(order: Forward) -> str | None:
    if order.path not in PATHS:
        return f"only {' and '.join(PATHS)} are relayed"
    if len(order.headers) > _MAX_HEADERS or not all(
        re.fullmatch(r"[Xx]-[A-Za-z0-9-]{1,64}", name) and re.fullmatch(r"[ -~]{0,1024}", value)
        for name, value in order.headers.items()
    ):
        return f"only up to {_MAX_HEADERS} short X- headers in printable ASCII are relayed"
    return None
