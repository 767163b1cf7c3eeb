"""Decides who a request is from. In doubt, it lets nobody in."""

from collections.abc import Container, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from stoker_core.auth import carries
from stoker_fleet.api_keys import SECRET_PREFIX, digest_of
from stoker_fleet.trial import OPERATOR_TENANT
from stoker_gateway.backend import Caller, RequestError
from stoker_gateway.tenants.keys import KnownKeys

_CALLER = web.RequestKey("caller", Caller)


def caller_of(request: web.Request) -> Caller:
    """As the door found it on arrival, so that a key revoked meanwhile cannot turn into another caller."""
    return request[_CALLER]


class Door:
    def __init__(self, token: str, file_keys: Sequence[str], require_key: bool, known: KnownKeys) -> None:
        self._token = token
        # A key's place in its file says whose it is, and nothing of the key itself.
        self._file_keys = {digest_of(key): f"key-{place}" for place, key in reversed(list(enumerate(file_keys, 1)))}
        self._always_locked = require_key or bool(file_keys)
        self._known = known

    @property
    def admits_anyone(self) -> bool:
        return self._known.ring is not None or bool(self._file_keys)

    def middleware(self, agent_paths: Container[str]) -> Middleware:
        """Load balancers probe `/health` with no key. The agent's routes need the fleet's token, never a client's."""

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.path in agent_paths:
                if not carries(request, self._token):
                    raise _unauthorised()
            elif request.path != "/health":
                request[_CALLER] = self._identify(request)
            return await handler(request)

        return guard

    def _identify(self, request: web.Request) -> Caller:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        ring, digest = self._known.ring, digest_of(secret)  # a look-up's timing tells of the hash, not of the secret
        if name := self._file_keys.get(digest):
            return Caller(name, name)
        if ring and (key := ring.keys.get(digest)):
            if key.revoked_at:
                raise _unauthorised(f"The API key {key.id} has been revoked.")
            return Caller(key.terms.tenant, key.id)
        if ring and not ring.required and not self._always_locked:
            return Caller()
        if carries(request, self._token):
            return Caller(OPERATOR_TENANT)
        if ring is None and (secret.startswith(SECRET_PREFIX) or not self._always_locked):
            message = "This gateway has not yet had the fleet's API keys from the lead."
            raise RequestError(503, message, code="keys_unavailable", retry_after_s=1)
        raise _unauthorised()


def _unauthorised(message: str = "The API key is missing or wrong.") -> RequestError:
    return RequestError(401, message, code="invalid_api_key")
