"""The one shape of a control route: a JSON body in, a JSON answer or a reason out."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web

from stoker_agent.access import named_actor, signed
from stoker_core.errors import StokerError
from stoker_core.launch import json_response
from stoker_fleet.operation import Actor


def endpoint(path: str, body_type: Any, handle: Callable[..., Awaitable[object]]) -> web.RouteDef:
    """`handle` is given the body, and the path's variables by name."""

    async def handler(request: web.Request) -> web.Response:
        try:
            body = msgspec.json.decode(await request.read(), type=body_type)
        except ValueError as error:
            return json_response({"error": str(error)}, 400)
        body = (named_actor(request) or body) if body_type is Actor else signed(request, body)
        try:
            return json_response(await handle(body, **request.match_info))
        except StokerError as error:
            return json_response({"error": str(error)}, 409)

    return web.post(path, handler)
