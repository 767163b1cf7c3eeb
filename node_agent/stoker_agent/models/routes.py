"""The part of the control API behind `stoker models`."""

from typing import Protocol

from aiohttp import web

from stoker_agent.endpoint import endpoint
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
        endpoint("/v1/models/list", object, lambda _: store.inventory()),
        endpoint("/v1/models/describe", PullRequest, lambda request: store.describe(request.source)),
        endpoint("/v1/models/pull", PullRequest, store.pull_by_hand),
        endpoint("/v1/models/cancel", CancelRequest, store.cancel),
        endpoint("/v1/models/verify", VerifyRequest, store.verify),
        endpoint("/v1/models/remove", RemoveRequest, store.remove),
    ]
