"""The adapter's listener: the part of a worker's that another engine can answer, and its traffic."""

import socket

import msgspec
from aiohttp import web

from stoker_agent.external.adapter import Adapter
from stoker_agent.external.server import open_session, positive
from stoker_core.auth import require_token
from stoker_core.channel import HEARTBEAT_S, Channel
from stoker_core.external import AdapterSpec
from stoker_core.launch import json_response, serving
from stoker_core.protocol import MAX_MESSAGE_BYTES, Duty, ToWorker
from stoker_core.tls import inherited_tls

_DECODER: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)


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
        try:
            self._adapter.set_duty(msgspec.json.decode(await request.read(), type=Duty))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return json_response({"error": str(error)}, 400)
        return await self._report(request)

    async def _allow_loading(self, request: web.Request) -> web.Response:
        self._adapter.may_load.set()
        return await self._report(request)

    async def _traffic(self, request: web.Request) -> web.Response:
        since = positive(request.query.get("since"), 2**63) or 0
        return json_response(self._adapter.monitor.meter.ledger.traffic_since(since))

    async def _requests(self, request: web.Request) -> web.WebSocketResponse:
        adapter = self._adapter
        if not adapter.can_offer:
            raise web.HTTPServiceUnavailable(text="the worker's server is not ready")
        connection = web.WebSocketResponse(heartbeat=HEARTBEAT_S, max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        await connection.prepare(request)
        channel = Channel(connection)
        client = channel.send
        adapter.connect(client)
        try:
            await channel.run(_DECODER, lambda message: adapter.receive(client, message))
        finally:
            adapter.disconnect(client)
        return connection
