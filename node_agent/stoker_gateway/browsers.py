"""Keeps web pages from using a gateway that asks for no key. With a key, a caller has shown that it is no stranger."""

from collections.abc import Container

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from stoker_gateway.backend import Caller, RequestError
from stoker_gateway.tenants.door import caller_of

_PAGES = ("http:", "https:", "null")  # desktop apps and extensions have schemes of their own


def keep_pages_out(exempt_paths: Container[str]) -> Middleware:
    """Put it after the door.

    Browsers state an origin with every POST and WebSocket, whatever the content type. A GET may lack one, so no GET
    may change anything. `Host` is not judged: a reverse proxy forwards any name, just as DNS rebinding does.
    """

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        from_page = request.headers.get("Origin", "").lower().startswith(_PAGES)
        if from_page and request.path not in exempt_paths and caller_of(request) == Caller():
            message = "A web page cannot use this gateway without an API key. `stoker keys create` makes one."
            raise RequestError(403, message, code="origin_not_allowed")
        return await handler(request)

    return guard
