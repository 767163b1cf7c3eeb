"""Reads request bodies, within bounds on their time and on the memory that all of them take."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker_gateway.backend import RequestError

MAX_HELD_BYTES = 2 * 2**30
BODY_DEADLINE_S = 300.0


class _Held:
    """A body counts until its request ends, since its prompt lives as long."""

    size_bytes = 0


_OF_ALL = web.AppKey("held by all bodies", _Held)
_OF_ONE = web.RequestKey("held by its body", _Held)


def bound_bodies(app: web.Application) -> None:
    app[_OF_ALL] = _Held()
    app.middlewares.append(_giving_back)


@web.middleware
async def _giving_back(request: web.Request, handler: Handler) -> web.StreamResponse:
    own = request[_OF_ONE] = _Held()
    try:
        return await handler(request)
    finally:
        request.app[_OF_ALL].size_bytes -= own.size_bytes


async def read_body(request: web.Request) -> bytes:
    """Once for each request. It is counted as it arrives, and after any decompression."""
    own, every, pieces = request.get(_OF_ONE) or _Held(), request.config_dict.get(_OF_ALL) or _Held(), []
    try:
        async with asyncio.timeout(BODY_DEADLINE_S):
            while piece := await request.content.readany():
                pieces.append(piece)
                own.size_bytes += len(piece)
                every.size_bytes += len(piece)
                if own.size_bytes > request.client_max_size:
                    raise web.HTTPRequestEntityTooLarge(request.client_max_size, own.size_bytes)
                if every.size_bytes > MAX_HELD_BYTES:
                    message = f"The gateway holds {MAX_HELD_BYTES >> 20:,} MiB of requests already. Try again shortly."
                    raise RequestError(429, message, code="overloaded", retry_after_s=1)
    except TimeoutError:
        raise RequestError(408, f"The request body did not arrive within {BODY_DEADLINE_S:g} s.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError(400, "The request body is cut short or does not match its encoding.") from None
    return b"".join(pieces)
