"""The connection to one node agent."""

import asyncio
import errno
import os
import time
from collections.abc import AsyncGenerator, Callable
from typing import TypeVar

import aiohttp
import msgspec

from stoker_core.channel import HEARTBEAT_S
from stoker_core.errors import StokerError
from stoker_core.tls import describe_tls_failure
from stoker_fleet.agent_protocol import check_protocol
from stoker_fleet.control import with_changes
from stoker_fleet.state import NodeStatus
from stoker_fleet.view import REFRESH_S

CALL_TIMEOUT_S = 5.0
_RECONNECT_S = (0.1, 2.0)  # the first pause, and the longest
_STATUS = msgspec.json.Decoder(NodeStatus)

LINK_ERRORS = (aiohttp.ClientError, TimeoutError, OSError, msgspec.DecodeError)

Answer = TypeVar("Answer")


class UnreachableError(StokerError):
    """No answer came, so what was asked may or may not have been done."""


class _NoSuchRouteError(aiohttp.ClientError):
    pass


def describe_failure(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return "it refuses this fleet's token" if error.status == 401 else f"it answers with HTTP {error.status}"
    if reason := describe_tls_failure(error):
        return reason
    if isinstance(error, TimeoutError):
        return "it does not answer"
    if isinstance(error, msgspec.DecodeError):
        return f"its answer cannot be read ({error})"
    if isinstance(error, OSError) and error.errno and error.errno in errno.errorcode:
        return os.strerror(error.errno).lower()
    return str(error) or type(error).__name__


class AgentLink:
    def __init__(self, node_id: str, url: str, session: aiohttp.ClientSession, refresh_s: float = REFRESH_S) -> None:
        self.node_id = node_id
        self.url = url
        self.refresh_s = refresh_s
        self._session = session
        self.status: NodeStatus | None = None
        self.error: str | None = None
        self._heard_s = 0.0

    @property
    def age_s(self) -> float | None:
        return None if self.status is None else time.monotonic() - self._heard_s

    def to(self, node_id: str, url: str) -> "AgentLink":
        """A link to another agent, over the same session."""
        return AgentLink(node_id, url, self._session, self.refresh_s)

    async def refresh(self) -> None:
        """Ask for a fresh snapshot. A failure is kept in `error`."""
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S), self._session.get(f"{self.url}/v1/status") as response:
                response.raise_for_status()
                check_protocol(status := await response.read())
                self._hear(_STATUS.decode(status))
        except LINK_ERRORS as error:
            self.error = describe_failure(error)

    async def follow(self, on_change: Callable[[], None]) -> None:
        """Keep `status` current until cancelled, through any number of reconnections."""
        pause_s, longest_pause_s = _RECONNECT_S
        url = f"{self.url}/v1/stream?refresh_s={self.refresh_s:g}"
        while True:
            try:
                async with asyncio.timeout(CALL_TIMEOUT_S):
                    stream = await self._session.ws_connect(url, heartbeat=HEARTBEAT_S)
                async with stream:
                    await self._read(stream, on_change)
                pause_s = _RECONNECT_S[0]
                self.error = self.error or "it closed the connection"
            except LINK_ERRORS as error:
                self.error = describe_failure(error)
            on_change()
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, longest_pause_s)

    async def post(self, path: str, body: object = None, timeout_s: float = CALL_TIMEOUT_S) -> None:
        await self.ask(path, body, object, timeout_s)

    async def ask(
        self, path: str, body: object, answer_type: type[Answer], timeout_s: float = CALL_TIMEOUT_S
    ) -> Answer:
        """Raises `UnreachableError`, or `StokerError` if the agent refuses."""
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.post(f"{self.url}{path}", data=msgspec.json.encode(body)) as response,
            ):
                await _check(response)
                return msgspec.json.decode(await response.read(), type=answer_type)
        except LINK_ERRORS as error:
            raise self._unreachable(error) from error

    async def lines(
        self, path: str, body: object, line_type: type[Answer], patience_s: float
    ) -> AsyncGenerator[Answer, None]:
        """An answer that comes as JSON lines, each within `patience_s`. Raises as `ask` does."""
        timeout = aiohttp.ClientTimeout(sock_connect=CALL_TIMEOUT_S, sock_read=patience_s)
        try:
            async with self._session.post(self.url + path, data=msgspec.json.encode(body), timeout=timeout) as response:
                await _check(response)
                async for line in response.content:
                    yield msgspec.json.decode(line, type=line_type)
        except LINK_ERRORS as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: BaseException) -> UnreachableError:
        return UnreachableError(f"cannot reach {self.node_id} at {self.url}: {describe_failure(error)}")

    async def _read(self, stream: aiohttp.ClientWebSocketResponse, on_change: Callable[[], None]) -> None:
        current = None
        async for frame in stream:
            if frame.type is not aiohttp.WSMsgType.TEXT:
                return
            if current is None:
                check_protocol(frame.data)
            message = _STATUS.decode(frame.data)
            current = message if current is None else with_changes(current, message)
            self._hear(current)
            on_change()

    def _hear(self, status: NodeStatus) -> None:
        if status.id != self.node_id:
            self.error = f"the agent there is {status.id}"
            return
        self.status, self.error, self._heard_s = status, None, time.monotonic()


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 404 and response.content_type != "application/json":
        raise _NoSuchRouteError("it has no such route, so it may be of an earlier release")
    if response.status in (400, 403, 404, 409, 503):
        raise StokerError(msgspec.json.decode(await response.read(), type=dict[str, str]).get("error"))
    response.raise_for_status()
