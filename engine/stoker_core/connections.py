"""Bounds on the connections of an HTTP listener: how many, and how long one may say or take nothing."""

import asyncio
import socket
import ssl
from typing import Any

from aiohttp import web

MAX_CONNECTIONS = 16_384
FIRST_REQUEST_S = 30.0  # to the end of its headers
IDLE_S = 620.0  # between requests; a load balancer that keeps its own for 600 s must be the one to close
UNREAD_S = 60.0  # with bytes that the peer does not take
_LINGER_S = 1.0

_BODY = b'{"error":{"message":"The server has too many connections.","type":"server_error","code":"overloaded"}}'
_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\nContent-Type: application/json\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


class BoundedSite(web.BaseSite):
    def __init__(self, runner: web.AppRunner, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        super().__init__(runner, ssl_context=tls, backlog=1024)
        assert runner.server
        self._listener, self._handlers = listener, runner.server
        self._make_request, self._handlers.request_factory = self._handlers.request_factory, self._note_request
        self._deadlines: dict[web.RequestHandler, asyncio.TimerHandle] = {}  # of those that have sent no request

    @property
    def name(self) -> str:
        return str(self._listener.getsockname())

    async def start(self) -> None:
        await super().start()
        self._server = await asyncio.get_running_loop().create_server(
            self._accept,
            sock=self._listener,
            backlog=self._backlog,
            ssl=self._ssl_context,
            ssl_handshake_timeout=FIRST_REQUEST_S if self._ssl_context else None,
        )

    def _accept(self) -> asyncio.Protocol:
        if len(self._handlers.connections) >= MAX_CONNECTIONS:
            return _Refusal()
        handler = self._handlers()
        self._deadlines[handler] = asyncio.get_running_loop().call_later(FIRST_REQUEST_S, self._drop, handler)
        return handler

    def _note_request(self, message: Any, payload: Any, handler: web.RequestHandler, *rest: Any) -> web.BaseRequest:
        if deadline := self._deadlines.pop(handler, None):
            deadline.cancel()
        return self._make_request(message, payload, handler, *rest)

    def _drop(self, handler: web.RequestHandler) -> None:
        del self._deadlines[handler]
        if handler.transport:
            handler.transport.abort()


class _Refusal(asyncio.Protocol):
    """It goes on reading for a moment, since to close on an unread request would lose the answer."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        writer: Any = transport  # with TLS, it is not an `asyncio.Transport`
        writer.write(_REFUSAL)
        asyncio.get_running_loop().call_later(_LINGER_S, writer.abort)


def drop_stalled_readers(listener: socket.socket) -> None:
    """The kernel then ends them, whichever route was writing. Linux can, from 5.11."""
    if option := getattr(socket, "TCP_USER_TIMEOUT", None):
        listener.setsockopt(socket.IPPROTO_TCP, option, int(1000 * UNREAD_S))
