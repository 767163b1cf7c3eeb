"""The fleet's token, on every listener that is not for clients."""

import hmac
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

TOKEN_VARIABLE = "STOKER_TOKEN"  # how a child process gets it: arguments would show in `ps`
READONLY_PREFIX = "readonly-"


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def is_readonly(token: str) -> bool:
    return token.startswith(READONLY_PREFIX)


def readonly_token(token: str) -> str:
    """It can be handed out: the fleet's token cannot be worked out from it."""
    return token if is_readonly(token) else READONLY_PREFIX + hmac.digest(token.encode(), b"read", "sha256").hex()


def same_secret(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def carries(request: web.Request, token: str) -> bool:
    return bool(given := bearer_of(request)) and same_secret(given, token)


def bearer_of(request: web.Request) -> str:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


def require_token(token: str, only_reads: Callable[[web.Request], bool] | None = None) -> Middleware:
    """Given `only_reads`, the read-only token is let in to the requests that it picks."""
    readers_token = readonly_token(token)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not carries(request, token):
            if only_reads is None or not carries(request, readers_token):
                return web.json_response({"error": "the fleet's token is missing or wrong"}, status=401)
            if not only_reads(request):
                return web.json_response({"error": "this token is read-only"}, status=403)
        return await handler(request)

    return middleware
