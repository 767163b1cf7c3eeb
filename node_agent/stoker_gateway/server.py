"""The gateway process: wires the client APIs to the workers."""

import asyncio
import socket
import time
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from stoker_core.connections import drop_stalled_readers
from stoker_core.launch import json_response, serving
from stoker_core.tls import TlsFiles, inherited_tls
from stoker_fleet.control import (
    GATEWAY_REPORT_PATH,
    GATEWAY_ROUTES_PATH,
    GATEWAY_SHAPES_PATH,
    GatewayPoll,
    GatewaySpec,
    ShapesQuery,
)
from stoker_fleet.fleet_file.exposure import is_secure
from stoker_fleet.routes import RoutesQuery
from stoker_fleet.session import fleet_session
from stoker_fleet.state import GatewayReport
from stoker_gateway.backend import RequestError
from stoker_gateway.browsers import keep_pages_out
from stoker_gateway.by_model import ByModel
from stoker_gateway.dispatch.directory import Directory
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.tally import Tally
from stoker_gateway.external.backend import ExternalBackend
from stoker_gateway.metrics import LoadCollector, MeasuredBackend, PhaseMeter, TrafficLog
from stoker_gateway.native.backend import NativeBackend
from stoker_gateway.native.models import ServedModels
from stoker_gateway.notices import Notices
from stoker_gateway.openai_api.bodies import bound_bodies
from stoker_gateway.openai_api.errors import openai_errors
from stoker_gateway.openai_api.routes import MAX_BODY_BYTES, add_openai_routes
from stoker_gateway.openai_api.token_routes import add_token_routes
from stoker_gateway.queue.service import QueueService
from stoker_gateway.routing.policies import POLICIES
from stoker_gateway.splitting import SplitBackend, Splits, SplitVocabulary
from stoker_gateway.tenants.door import caller_of
from stoker_gateway.tenants.service import Tenants
from stoker_gateway.tracing.backend import TracedBackend
from stoker_gateway.tracing.book import RequestBook
from stoker_gateway.tracing.routes import TRACING_PATHS, tracing_routes
from stoker_gateway.workers_ai.routes import add_workers_ai_routes

_AGENT_PATHS = (GATEWAY_REPORT_PATH, GATEWAY_SHAPES_PATH, GATEWAY_ROUTES_PATH, *TRACING_PATHS)

Query = TypeVar("Query")


async def serve(spec: GatewaySpec, listener: socket.socket, token: str) -> None:
    drop_stalled_readers(listener)
    tls = inherited_tls()
    async with fleet_session(token, tls) as session:
        await Gateway(spec, session, token).run(listener, tls if is_secure(spec.settings.url) else None)


class Gateway:
    def __init__(self, spec: GatewaySpec, session: aiohttp.ClientSession, token: str) -> None:
        settings, models, theirs = spec.settings, spec.models, spec.external or []
        self._spec, self._started_at = spec, time.time()
        self._dispatcher = dispatcher = Dispatcher(
            settings.max_wait_s, settings.max_waiting, POLICIES[settings.routing]
        )
        served = ServedModels(session, dispatcher, settings.image_hosts)
        self._directory = directory = Directory(spec, session, dispatcher, served)
        self._notices = Notices(spec, directory.set_nodes)
        dispatcher.router.inter_token_target_s = self._notices.inter_token_s
        self._tenants = Tenants(spec, session, token)
        self._splits = Splits(spec.node, models, directory, dispatcher.versions)

        self._registry = registry = CollectorRegistry()
        registry.register(LoadCollector(dispatcher))
        self._tally, self._traffic = Tally(dispatcher.versions), TrafficLog()
        phases = PhaseMeter(models, self._traffic, registry)
        self._book = RequestBook(spec.node, asyncio.get_running_loop().time, phases.count)

        # A client's request passes these from the last to the first. Queued work enters at the split.
        ours = [model for model in models if model not in theirs]
        native = NativeBackend(ours, directory, dispatcher, self._tally, served)
        external = ExternalBackend(theirs, directory, dispatcher, self._tally, settings.image_hosts)
        self._engines = ByModel(models, [native, external])
        split = SplitBackend(self._engines, self._splits)
        measured = MeasuredBackend(TracedBackend(split, self._book), self._traffic, registry)
        self._backend = self._tenants.around(measured)
        self._queue = QueueService(spec, session, directory, dispatcher, split, self._splits, registry)

    async def run(self, listener: socket.socket, tls: TlsFiles | None = None) -> None:
        directory, tenants = self._directory, self._tenants
        await tenants.keys.catch_up()
        try:
            async with serving(self._app(), listener, tls=tls), asyncio.TaskGroup() as tasks:
                for work in (directory.run, self._notices.follow, tenants.keys.follow, tenants.outbox.run):
                    tasks.create_task(work())
                tasks.create_task(self._queue.run())
                tasks.create_task(tenants.share_limits(lambda: directory.statuses))
        finally:
            await tenants.outbox.close()  # only now have the last streams ended

    def _app(self) -> web.Application:
        backend, aliases = self._backend, self._spec.aliases
        app = web.Application(middlewares=[openai_errors], client_max_size=MAX_BODY_BYTES)
        bound_bodies(app)
        add_openai_routes(app, backend, caller_of, aliases)
        add_token_routes(app, SplitVocabulary(self._engines, self._splits), caller_of, self._spec.models, aliases)
        add_workers_ai_routes(app, backend, caller_of, self._queue.batches, aliases)
        app.middlewares.append(self._tenants.door.middleware(_AGENT_PATHS))
        app.middlewares.append(keep_pages_out(exempt_paths=(*_AGENT_PATHS, "/health")))
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_get(GATEWAY_REPORT_PATH, self._report)
        app.router.add_get(GATEWAY_SHAPES_PATH, self._shapes)
        app.router.add_get(GATEWAY_ROUTES_PATH, self._routes)
        app.add_routes(tracing_routes(self._book, backend))
        return app

    async def _health(self, _: web.Request) -> web.Response:
        dispatcher = self._dispatcher
        workers = len({worker.id for worker in dispatcher.router.workers if worker.open})
        well = workers or any(map(dispatcher.versions.changing_over, self._spec.models))  # then it holds requests
        well = well and self._tenants.door.admits_anyone and not self._notices.drained
        return json_response({"status": "ok" if well else "unavailable", "workers": workers}, 200 if well else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _report(self, request: web.Request) -> web.Response:
        dispatcher, since = self._dispatcher, request.query.get("since", "")
        report = GatewayReport(
            dispatcher.active,
            dispatcher.admission.waiting,
            sorted({worker.id for worker in dispatcher.router.workers}),
            [*self._directory.warnings, *self._tenants.warnings, *self._notices.warnings],
            self._tally.canary_sides(),
            dispatcher.ledger.report(time.time()),
            self._book.report(),
            queue=self._queue.report(),
            spendings=self._tenants.sharing.spendings,
            splits=self._splits.sides(),
        )
        traffic = self._traffic.since(int(since) if since.isdecimal() else 0)
        return json_response(GatewayPoll(self._started_at, time.time(), report, traffic))

    async def _shapes(self, request: web.Request) -> web.Response:
        query = _query_of(request, ShapesQuery)
        return json_response(self._tally.shapes(query.model, query.since))

    async def _routes(self, request: web.Request) -> web.Response:
        return json_response(self._dispatcher.ledger.find(_query_of(request, RoutesQuery)))


def _query_of(request: web.Request, query_type: type[Query]) -> Query:
    try:
        return msgspec.convert(dict(request.query), query_type, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from error
