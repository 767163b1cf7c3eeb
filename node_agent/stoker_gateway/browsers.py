"""Keeps web pages away from a gateway that asks for no key. With a key, a caller has shown that it is no stranger."""

import ipaddress
from collections.abc import Container
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from stoker_gateway.backend import Caller, RequestError
from stoker_gateway.tenants.door import caller_of

_PAGES = ("http:", "https:", "null")  # desktop apps and extensions have schemes of their own
_PRIVATE_DOMAINS = (".localhost", ".internal")  # which nobody can register
_REMEDY = "without an API key. `stoker keys create` makes one."


def keep_pages_out(exempt_paths: Container[str]) -> Middleware:
    """Put it after the door.

    Browsers state an origin with every POST and WebSocket, whatever the content type. A GET may lack one, but a page
    can read its answer only by pointing its own domain at this address, which shows in `Host`.
    """

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in exempt_paths and caller_of(request) == Caller():
            if request.headers.get("Origin", "").lower().startswith(_PAGES):
                raise RequestError(403, f"A web page cannot use this gateway {_REMEDY}", code="origin_not_allowed")
            if request.method != "POST" and _is_public_name(request.headers.get("Host", "")):
                message = f"This gateway cannot be read under a public domain name {_REMEDY}"
                raise RequestError(403, message, code="host_not_allowed")
        return await handler(request)

    return guard


def _is_public_name(host_header: str) -> bool:
    try:
        host = (urlsplit(f"//{host_header}").hostname or "").rstrip(".")
    except ValueError:
        return True
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return "." in host and not host.endswith(_PRIVATE_DOMAINS)
    return False
