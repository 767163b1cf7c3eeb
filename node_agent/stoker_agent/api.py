"""The agent's control API. Every route needs a token; `access` says which."""

import asyncio
import time
from contextlib import suppress
from functools import partial

import msgspec
from aiohttp import web

from stoker_agent.access import gate
from stoker_agent.actions import record_action, record_order
from stoker_agent.cache.control import CacheControl
from stoker_agent.endpoint import endpoint
from stoker_agent.node import Node
from stoker_agent.token_desk import TokenDesk
from stoker_agent.workers.rank_weights import RANK_WEIGHTS_PATH, RankWeights
from stoker_core.channel import HEARTBEAT_S
from stoker_core.launch import json_response
from stoker_fleet.action import Action, Verb
from stoker_fleet.cache_change import CacheOrder, DeviceResize
from stoker_fleet.control import RoleChange, ShapesQuery, StreamQuery, changes
from stoker_fleet.orders import Order, SetRole
from stoker_fleet.routes import RouteRecord, RoutesQuery
from stoker_fleet.traffic import RequestShape

_MAX_BODY_BYTES = 2**20  # a resize lists every worker of the fleet
_FRESH_WAIT_S = 1.5  # for a poll; after that, the last figures serve
_STREAM_SPACING_S = 0.05


def control_app(node: Node, cache: CacheControl, token: str, tokens: TokenDesk | None = None) -> web.Application:
    async def status(_: web.Request) -> web.Response:
        await _freshen(node)
        return json_response(node.status())

    async def stream(request: web.Request) -> web.StreamResponse:
        try:
            query = msgspec.convert(dict(request.query), StreamQuery, strict=False)
        except msgspec.ValidationError as error:
            return json_response({"error": str(error)}, 400)
        socket = web.WebSocketResponse(heartbeat=HEARTBEAT_S, max_msg_size=_MAX_BODY_BYTES)
        await socket.prepare(request)
        sending = asyncio.create_task(_send_changes(node, socket, query.refresh_s))
        try:
            async for _ in socket:  # reading is what answers pings and notices the end
                pass
        finally:
            sending.cancel()
        return socket

    async def stop(request: web.Request) -> web.Response:
        node.stop_wanted.set()
        if request.query.get("wait") != "false":
            await node.stopped.wait()
        return json_response({"stopped": node.stopped.is_set()})

    app = web.Application(middlewares=[gate(token, tokens)], client_max_size=_MAX_BODY_BYTES)
    app.router.add_get("/v1/status", status)
    app.router.add_get("/v1/stream", stream)
    app.add_routes([*_asking_routes(node, cache), *node.machine.models.routes(), *node.machine.routes()])
    app.add_routes(_cache_routes(node, cache))
    app.router.add_post("/v1/ranks", node.guests.host)
    app.add_routes([endpoint(RANK_WEIGHTS_PATH, RankWeights, partial(node.guests.fetch_ahead, node.keeper))])
    app.router.add_post("/v1/stop", stop)
    return app


def _asking_routes(node: Node, cache: CacheControl) -> list[web.RouteDef]:
    async def set_role(change: RoleChange, worker_id: str) -> object:
        worker = node.worker(worker_id)
        worker.check_incarnation(change.incarnation)
        worker.change_role(change.role, change.actor)
        await _freshen(node)
        return {}

    async def act(action: Action) -> object:
        if action.verb is Verb.RECLAIM:
            await asyncio.shield(cache.reclaim(action))  # it is journaled even if the client leaves
        else:
            record_action(node, action)
        await _freshen(node)
        return {}

    async def obey(order: Order) -> float:
        """Every status from the time in the answer on shows the order."""
        record_order(node, order)
        if isinstance(order.instruction, SetRole):
            await _freshen(node)
        node.announce()
        return time.time()

    async def shapes(query: ShapesQuery) -> list[RequestShape]:
        return await node.gateway.shapes(query) if node.gateway else []

    return [
        endpoint("/v1/workers/{worker_id}/role", RoleChange, set_role),
        endpoint("/v1/actions", Action, act),
        endpoint("/v1/orders", Order, obey),
        endpoint("/v1/shapes", ShapesQuery, shapes),
        endpoint("/v1/describe", str, node.machine.models.describe),
    ]


def _cache_routes(node: Node, cache: CacheControl) -> list[web.RouteDef]:
    async def change(order: CacheOrder) -> object:
        await asyncio.shield(cache.follow(order))  # a client that leaves must not leave some workers untrimmed
        if not order.check_only:
            await _freshen(node)
        return {}

    async def resizes(_: None) -> dict[str, DeviceResize]:
        return cache.resizer.resizes

    async def routes(query: RoutesQuery) -> list[RouteRecord]:
        return await node.gateway.routes(query) if node.gateway else []

    return [
        endpoint("/v1/cache", CacheOrder, change),
        endpoint("/v1/cache/resizes", None, resizes),
        endpoint("/v1/routes", RoutesQuery, routes),
    ]


async def _freshen(node: Node) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(node.poll(), _FRESH_WAIT_S)


async def _send_changes(node: Node, socket: web.WebSocketResponse, refresh_s: float) -> None:
    """A slow reader gets fewer messages, never a backlog: each one is computed when the last has gone."""
    sent = None
    with suppress(ConnectionError):
        while not node.stopped.is_set():
            changed, current = node.next_change(), node.status()
            await socket.send_str(msgspec.json.encode(changes(sent, current) if sent else current).decode())
            sent = current
            await asyncio.sleep(_STREAM_SPACING_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(refresh_s - _STREAM_SPACING_S):
                    await changed.wait()
