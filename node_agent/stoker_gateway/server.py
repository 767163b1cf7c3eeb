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
from stoker_core.tls import inherited_tls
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
    settings = spec.settings
    drop_stalled_readers(listener)
    dispatcher = Dispatcher(settings.max_wait_s, settings.max_waiting, POLICIES[settings.routing])
    tls = inherited_tls()
    async with fleet_session(token, tls) as session:
        directory, tenants = Directory(spec, session, dispatcher), Tenants(spec, session, token)
        notices = Notices(spec, directory.set_nodes)
        dispatcher.router.inter_token_target_s = notices.inter_token_s
        app, queue = _build_app(spec, session, directory, dispatcher, notices, tenants)
        await tenants.keys.catch_up()
        try:
            async with (
                serving(app, listener, tls=tls if is_secure(settings.url) else None),
                asyncio.TaskGroup() as tasks,
            ):
                for work in (directory.run, notices.follow, tenants.keys.follow, tenants.outbox.run, queue.run):
                    tasks.create_task(work())
                tasks.create_task(tenants.share_limits(lambda: directory.statuses))
        finally:
            await tenants.outbox.close()  # only now have the last streams ended


def _build_app(
    spec: GatewaySpec,
    session: aiohttp.ClientSession,
    directory: Directory,
    dispatcher: Dispatcher,
    notices: Notices,
    tenants: Tenants,
) -> tuple[web.Application, QueueService]:
    models, started_at = spec.models, time.time()
    registry = CollectorRegistry()
    registry.register(LoadCollector(dispatcher))
    tally = Tally(dispatcher.versions)
    traffic = TrafficLog()
    book = RequestBook(spec.node, asyncio.get_running_loop().time, PhaseMeter(models, traffic, registry).count)
    theirs = spec.external or []
    native = NativeBackend([model for model in models if model not in theirs], directory, dispatcher, tally)
    external = ExternalBackend(theirs, directory, dispatcher, tally, spec.settings.image_hosts)
    engines = ByModel(models, [native, external])
    splits = Splits(spec.node, models, directory, dispatcher.versions)
    divided = SplitBackend(engines, splits)
    backend = tenants.around(MeasuredBackend(TracedBackend(divided, book), traffic, registry))
    queue = QueueService(spec, session, directory, dispatcher, divided, splits, registry)

    async def health(_: web.Request) -> web.Response:
        workers = len({worker.id for worker in dispatcher.router.workers if worker.open})
        well = workers or any(map(dispatcher.versions.changing_over, models))  # then it holds requests
        well = well and tenants.door.admits_anyone and not notices.drained
        return json_response({"status": "ok" if well else "unavailable", "workers": workers}, 200 if well else 503)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def report(request: web.Request) -> web.Response:
        since = request.query.get("since", "")
        workers = sorted({worker.id for worker in dispatcher.router.workers})
        state = GatewayReport(
            dispatcher.active,
            dispatcher.admission.waiting,
            workers,
            [*directory.warnings, *tenants.warnings, *notices.warnings],
            tally.canary_sides(),
            dispatcher.ledger.report(time.time()),
            book.report(),
            queue=queue.report(),
            spendings=tenants.sharing.spendings,
            splits=splits.sides(),
        )
        return json_response(
            GatewayPoll(started_at, time.time(), state, traffic.since(int(since) if since.isdecimal() else 0))
        )

    async def shapes(request: web.Request) -> web.Response:
        query = _query_of(request, ShapesQuery)
        return json_response(tally.shapes(query.model, query.since))

    async def routes(request: web.Request) -> web.Response:
        return json_response(dispatcher.ledger.find(_query_of(request, RoutesQuery)))

    app = web.Application(middlewares=[openai_errors], client_max_size=MAX_BODY_BYTES)
    bound_bodies(app)
    add_openai_routes(app, backend, caller_of, spec.aliases)
    add_token_routes(app, SplitVocabulary(engines, splits), caller_of, models, spec.aliases)
    add_workers_ai_routes(app, backend, caller_of, queue.batches, spec.aliases)
    app.middlewares.append(tenants.door.middleware(_AGENT_PATHS))
    app.middlewares.append(keep_pages_out(exempt_paths=(*_AGENT_PATHS, "/health")))
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", metrics)
    app.router.add_get(GATEWAY_REPORT_PATH, report)
    app.router.add_get(GATEWAY_SHAPES_PATH, shapes)
    app.router.add_get(GATEWAY_ROUTES_PATH, routes)
    app.add_routes(tracing_routes(book, backend))
    return app, queue


def _query_of(request: web.Request, query_type: type[Query]) -> Query:
    try:
        return msgspec.convert(dict(request.query), query_type, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from error
