"""Who may call which of an agent's routes, and under what name."""

from typing import TYPE_CHECKING, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from stoker_core.auth import bearer_of, is_readonly, require_token
from stoker_core.errors import StokerError
from stoker_core.launch import json_response
from stoker_fleet import queue_wire, renewal
from stoker_fleet.client.account_client import RING_PATH
from stoker_fleet.config import FleetConfig
from stoker_fleet.control import READ_PREFIX
from stoker_fleet.fleet_file.exposure import GUARDED_VERSION, may_be_trusted, trusted_networks, untrusted
from stoker_fleet.tokens import EXCHANGE_PATH, OPERATOR_PREFIX, TokenRole
from stoker_fleet.usage import CREDIT_PATH

if TYPE_CHECKING:
    from stoker_agent.token_desk import TokenDesk

Body = TypeVar("Body")

_ACTOR = web.RequestKey("actor", str)

# What the fleet's processes ask of each other. Also what would get an operator any name, or the fleet's own token:
# making tokens, and sending a fleet file, which can name any server as a node.
_FLEETS_OWN = frozenset(
    {
        "/v1/ranks",
        "/v1/ranks/weights",
        "/v1/orders",
        "/v1/shapes",
        "/v1/describe",
        "/v1/models/stock",
        "/v1/models/blob",
        "/v1/incidents/hand-over",
        "/v1/incidents/farewell",
        queue_wire.SUBMIT_PATH,
        queue_wire.LOOK_UP_PATH,
        queue_wire.PULL_PATH,
        RING_PATH,
        CREDIT_PATH,
        EXCHANGE_PATH,
        renewal.PLAN_PATH,
        renewal.START_PATH,
        renewal.PROGRESS_PATH,
    }
)
# Their events have no `actor`, so the gate journals who asked.
_CHANGES_WITHOUT_ACTOR = frozenset({"/v1/stop", "/v1/models/pull", "/v1/models/cancel", "/v1/models/remove"})

# Previews are not among them: one can make the lead open any path or model hub.
_READS = frozenset(
    {
        "/v1/status",
        "/v1/stream",
        "/v1/routes",
        "/v1/cache/resizes",
        "/v1/models/list",
        "/v1/lead/forecast",
        "/v1/lead/history",
    }
)


def only_reads(request: web.Request) -> bool:
    """Judged by the route that the request matched, so no spelling of a path gets past it."""
    resource = request.match_info.route.resource
    return resource is not None and (resource.canonical in _READS or resource.canonical.startswith(READ_PREFIX))


def gate(token: str, desk: "TokenDesk | None") -> Middleware:
    by_fleets_token = require_token(token, only_reads)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        if desk is None or (holder := desk.holder_of(bearer_of(request))) is None:
            return await by_fleets_token(request, handler)
        (named, role), resource = holder, request.match_info.route.resource
        path = resource.canonical if resource else ""
        if role is TokenRole.VIEWER and not only_reads(request):
            return json_response({"error": "this token is read-only"}, 403)
        if path in _FLEETS_OWN:
            return json_response({"error": "this needs the fleet's own token, not an operator's"}, 403)
        request[_ACTOR] = f"token:{named.name}"
        if path in _CHANGES_WITHOUT_ACTOR:
            desk.journal(f"asked for {path.removeprefix('/v1/').replace('/', ' ')}", request[_ACTOR])
        with desk.attending(request, named):
            return await handler(request)

    return middleware


def named_actor(request: web.Request) -> str | None:
    """None with the fleet's own token, whose holder is whoever it claims to be."""
    return request.get(_ACTOR)


def signed(request: web.Request, body: Body) -> Body:
    """With a named token's name as its `actor`, whatever the client claims."""
    if (actor := named_actor(request)) and isinstance(body, msgspec.Struct) and "actor" in body.__struct_fields__:
        return msgspec.structs.replace(body, actor=actor)
    return body


def check_own_token(fleet: FleetConfig, token: str) -> None:
    if is_readonly(token) or (token.startswith(OPERATOR_PREFIX) and len(token) == len(OPERATOR_PREFIX) + 64):
        kind = "a read-only" if is_readonly(token) else "an operator's"
        raise StokerError(f"{fleet.token_file} holds {kind} token, and an agent needs the fleet's own")


def check_bound_address(fleet: FleetConfig, node_id: str, bound_address: str) -> None:
    """The fleet file may have only a name for it."""
    if fleet.version >= GUARDED_VERSION and not may_be_trusted(bound_address, trusted_networks(fleet)):
        raise StokerError(untrusted(f"node {node_id}", bound_address))
