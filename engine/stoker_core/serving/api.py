"""A worker's listener. It answers from the first moment, so that the agent can show the progress of loading."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from aiohttp import web

from stoker_core.auth import require_token
from stoker_core.channel import HEARTBEAT_S, Channel
from stoker_core.launch import json_response
from stoker_core.protocol import MAX_MESSAGE_BYTES, Role, TextFiles, ToWorker
from stoker_core.report import Progress, WorkerReport
from stoker_core.serving.service import WorkerService

_DECODER: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)


@dataclass(frozen=True)
class Loaded:
    service: WorkerService
    text_files: TextFiles
    facts: Mapping[str, object]  # the fields of `WorkerReport` that never change


class WorkerApi:
    def __init__(self, role: Role, token: str) -> None:
        self._role = role
        self._loaded: Loaded | None = None
        self._progress = Progress("starting")
        self.app = web.Application(middlewares=[require_token(token)])
        self.app.router.add_get("/v1/report", self._report)
        self.app.router.add_put("/v1/role", self._set_role)
        self.app.router.add_get("/v1/text-files", self._text_files)
        self.app.router.add_get("/v1/requests", self._requests)

    def show_progress(self, progress: Progress) -> None:
        """Safe to call from the loading thread."""
        self._progress = progress

    def start_serving(self, loaded: Loaded) -> None:
        loaded.service.set_role(self._role)
        self._loaded = loaded

    def _require_loaded(self) -> Loaded:
        if self._loaded is None:
            raise web.HTTPServiceUnavailable(text="the worker is loading")
        return self._loaded

    async def _report(self, _: web.Request) -> web.Response:
        if self._loaded is None:
            return json_response(WorkerReport(self._role, loading=self._progress))
        return json_response(msgspec.structs.replace(self._loaded.service.report(), **self._loaded.facts))

    async def _set_role(self, request: web.Request) -> web.Response:
        try:
            self._role = msgspec.json.decode(await request.read(), type=Role)
        except msgspec.DecodeError as error:
            return json_response({"error": str(error)}, 400)
        if self._loaded:
            self._loaded.service.set_role(self._role)
        return await self._report(request)

    async def _text_files(self, _: web.Request) -> web.Response:
        return json_response(self._require_loaded().text_files)

    async def _requests(self, request: web.Request) -> web.WebSocketResponse:
        service = self._require_loaded().service
        socket = web.WebSocketResponse(heartbeat=HEARTBEAT_S, max_msg_size=MAX_MESSAGE_BYTES, compress=False)
        await socket.prepare(request)
        channel = Channel(socket)
        client = channel.send
        service.connect(client)
        try:
            await channel.run(_DECODER, lambda message: service.receive(client, message))
        finally:
            service.disconnect(client)
        return socket
