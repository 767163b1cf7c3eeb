"""The adapter's listener: the part of a worker's that another engine can answer, and its traffic."""

import socket

from aiohttp import web

from stoker_agent.external.adapter import Adapter
from stoker_agent.external.server import open_session, positive
from stoker_core.auth import require_token
from stoker_core.external import AdapterSpec
from stoker_core.launch import json_response, serving
from stoker_core.protocol import Duty
from stoker_core.serving.handlers import body_of, serve_gateway
from stoker_core.tls import inherited_tls


async def serve(spec: AdapterSpec, listener: socket.socket, token: str) -> None:
    async with open_session() as session:
        adapter = Adapter(spec, token, session)
        async with serving(AdapterApi(adapter, token).app, listener, tls=inherited_tls()):
            await adapter.run()


class AdapterApi:
    def __init__(self, adapter: Adapter, token: str) -> None:
        self._adapter = adapter
        self.app = web.Application(middlewares=[require_token(token)])
        self.app.router.add_get("/v1/report", self._report)
        self.app.router.add_put("/v1/duty", self._set_duty)
        self.app.router.add_post("/v1/load", self._allow_loading)
        self.app.router.add_get("/v1/traffic", self._traffic)
        self.app.router.add_get("/v1/requests", self._requests)

    async def _report(self, _: web.Request) -> web.Response:
        return json_response(self._adapter.report())

    async def _set_duty(self, request: web.Request) -> web.Response:
        self._adapter.set_duty(await body_of(request, Duty))
        return await self._report(request)

    async def _allow_loading(self, request: web.Request) -> web.Response:
        self._adapter.may_load.set()
        return await self._report(request)

    async def _traffic(self, request: web.Request) -> web.Response:
        since = positive(request.query.get("since"), 2**63) or 0
        return json_response(self._adapter.monitor.meter.ledger.traffic_since(since))

    async def _requests(self, request: web.Request) -> web.WebSocketResponse:
        if not self._adapter.can_offer:
            raise web.HTTPServiceUnavailable(text="the worker's server is not ready")
        return await serve_gateway(request, self._adapter)
