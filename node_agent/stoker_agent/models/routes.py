"""The part of the control API behind `stoker models`."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol

import msgspec
from aiohttp import web

from stoker_agent.access import signed
from stoker_core.errors import StokerError
from stoker_core.launch import json_response
from stoker_fleet.inventory import CancelRequest, Inventory, PullRequest, RemoveRequest, Verification, VerifyRequest
from stoker_fleet.stored import Pull, SourceFacts


class ManagedStore(Protocol):
    async def inventory(self) -> Inventory: ...

    async def describe(self, source: str) -> SourceFacts: ...

    async def pull_by_hand(self, request: PullRequest) -> Pull: ...

    async def cancel(self, request: CancelRequest) -> None: ...

    async def verify(self, request: VerifyRequest) -> Verification: ...

    async def remove(self, request: RemoveRequest) -> None: ...


def store_routes(store: ManagedStore) -> list[web.RouteDef]:
    return [
        _route("list", object, lambda _: store.inventory()),
        _route("describe", PullRequest, lambda request: store.describe(request.source)),
        _route("pull", PullRequest, store.pull_by_hand),
        _route("cancel", CancelRequest, store.cancel),
        _route("verify", VerifyRequest, store.verify),
        _route("remove", RemoveRequest, store.remove),
    ]


def _route(name: str, body_type: type, answer: Callable[[Any], Awaitable[object]]) -> web.RouteDef:
    async def handle(request: web.Request) -> web.Response:
        try:
            body: object = msgspec.json.decode(await request.read() or b"null", type=body_type)
        except ValueError as error:
            return json_response({"error": str(error)}, 400)
        try:
            return json_response(await answer(signed(request, body)))
        except StokerError as error:
            return json_response({"error": str(error)}, 409)

    return web.post(f"/v1/models/{name}", handle)
