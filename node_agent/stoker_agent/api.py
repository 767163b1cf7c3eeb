"""The agent's control API. Every route needs the fleet's token."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec
from aiohttp import web

from stoker_agent.node import Node
from stoker_core.auth import require_token
from stoker_core.channel import HEARTBEAT_S
from stoker_core.errors import StokerError
from stoker_core.launch import json_response
from stoker_fleet.action import Action
from stoker_fleet.control import RoleChange, changes

_MAX_BODY_BYTES = 64 * 1024
_FRESH_WAIT_S = 1.5  # for a poll; after that, the last figures serve
_STREAM_INTERVAL_S = 1.0
_STREAM_SPACING_S = 0.05

Body = TypeVar("Body")


def control_app(node: Node, token: str) -> web.Application:
    async def status(_: web.Request) -> web.Response:
        with suppress(TimeoutError):
            await asyncio.wait_for(node.poll(), _FRESH_WAIT_S)
        return json_response(node.status())

    async def stream(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(heartbeat=HEARTBEAT_S, max_msg_size=_MAX_BODY_BYTES)
        await socket.prepare(request)
        sending = asyncio.create_task(_send_changes(node, socket))
        try:
            async for _ in socket:  # reading is what answers pings and notices the end
                pass
        finally:
            sending.cancel()
        return socket

    async def set_role(request: web.Request) -> web.Response:
        worker = node.workers.get(request.match_info["id"])
        if worker is None:
            return json_response({"error": f"{node.id} has no worker {request.match_info['id']!r}"}, 404)
        return await _change(node, request, RoleChange, worker.change_role)

    async def act(request: web.Request) -> web.Response:
        return await _change(node, request, Action, node.act)

    async def stop(request: web.Request) -> web.Response:
        node.stop_wanted.set()
        if request.query.get("wait") != "false":
            await node.stopped.wait()
        return json_response({"stopped": node.stopped.is_set()})

    app = web.Application(middlewares=[require_token(token)], client_max_size=_MAX_BODY_BYTES)
    app.router.add_get("/v1/status", status)
    app.router.add_get("/v1/stream", stream)
    app.router.add_post("/v1/workers/{id}/role", set_role)
    app.router.add_post("/v1/actions", act)
    app.router.add_post("/v1/stop", stop)
    return app


async def _change(
    node: Node, request: web.Request, body_type: type[Body], record: Callable[[Body], None]
) -> web.Response:
    try:
        record(msgspec.json.decode(await request.read(), type=body_type))
    except ValueError as error:
        return json_response({"error": str(error)}, 400)
    except StokerError as error:
        return json_response({"error": str(error)}, 409)
    with suppress(TimeoutError):
        await asyncio.wait_for(node.poll(), _FRESH_WAIT_S)
    return json_response({})


async def _send_changes(node: Node, socket: web.WebSocketResponse) -> None:
    """A slow reader gets fewer messages, never a backlog: each one is computed when the last has gone."""
    sent = None
    with suppress(ConnectionError):
        while not node.stopped.is_set():
            changed, current = node.next_change(), node.status()
            await socket.send_str(msgspec.json.encode(changes(sent, current) if sent else current).decode())
            sent = current
            await asyncio.sleep(_STREAM_SPACING_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _STREAM_INTERVAL_S - _STREAM_SPACING_S)
