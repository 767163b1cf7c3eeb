"""The gateway process: wires the client APIs to the workers."""

import asyncio
import socket
import time
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from stoker_core.auth import carries
from stoker_core.launch import json_response, serving
from stoker_fleet.client import fleet_session
from stoker_fleet.control import (
    GATEWAY_REPORT_PATH,
    GATEWAY_ROUTES_PATH,
    GATEWAY_SHAPES_PATH,
    GatewayPoll,
    GatewaySpec,
    ShapesQuery,
)
from stoker_fleet.fleet_file import read_secrets
from stoker_fleet.routes import RoutesQuery
from stoker_fleet.state import GatewayReport
from stoker_gateway.backend import ANONYMOUS, Caller, RequestError
from stoker_gateway.metrics import LoadCollector, MeasuredBackend, PhaseMeter, TrafficLog
from stoker_gateway.native.backend import NativeBackend
from stoker_gateway.native.directory import Directory
from stoker_gateway.native.dispatcher import Dispatcher
from stoker_gateway.native.tally import Tally
from stoker_gateway.openai_api.errors import openai_errors
from stoker_gateway.openai_api.routes import MAX_BODY_BYTES, add_openai_routes
from stoker_gateway.routing.policies import POLICIES
from stoker_gateway.tracing.backend import TracedBackend
from stoker_gateway.tracing.book import RequestBook
from stoker_gateway.tracing.routes import TRACING_PATHS, tracing_routes

_AGENT_PATHS = (GATEWAY_REPORT_PATH, GATEWAY_SHAPES_PATH, GATEWAY_ROUTES_PATH, *TRACING_PATHS)

Query = TypeVar("Query")


async def serve(spec: GatewaySpec, listener: socket.socket, token: str) -> None:
    settings = spec.settings
    api_keys = read_secrets(settings.api_keys_file) if settings.api_keys_file else []
    dispatcher = Dispatcher(settings.max_wait_s, settings.max_waiting, POLICIES[settings.routing])
    async with fleet_session(token) as session:
        directory = Directory(spec, session, dispatcher)
        app = _build_app(spec, api_keys, directory, dispatcher)
        app.middlewares.append(_guard(token, api_keys))
        async with serving(app, listener):
            await directory.run()


def _build_app(
    spec: GatewaySpec, api_keys: Sequence[str], directory: Directory, dispatcher: Dispatcher
) -> web.Application:
    models, started_at = spec.models, time.time()
    registry = CollectorRegistry()
    registry.register(LoadCollector(dispatcher))
    tally = Tally(dispatcher.versions)
    traffic = TrafficLog()
    book = RequestBook(spec.node, asyncio.get_running_loop().time, PhaseMeter(models, traffic, registry).count)
    backend = MeasuredBackend(
        TracedBackend(NativeBackend(models, directory, dispatcher, tally), book), traffic, registry
    )

    async def health(_: web.Request) -> web.Response:
        workers = len({worker.id for worker in dispatcher.router.workers if worker.open})
        well = workers or any(map(dispatcher.versions.changing_over, models))  # then it holds requests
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
            directory.warnings,
            tally.canary_sides(),
            dispatcher.ledger.report(time.time()),
            book.report(),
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
    add_openai_routes(app, backend, lambda request: Caller(_tenant_of(api_keys, request)))
    app.router.add_get("/health", health)
    app.router.add_get("/metrics", metrics)
    app.router.add_get(GATEWAY_REPORT_PATH, report)
    app.router.add_get(GATEWAY_SHAPES_PATH, shapes)
    app.router.add_get(GATEWAY_ROUTES_PATH, routes)
    app.add_routes(tracing_routes(book, backend))
    return app


def _query_of(request: web.Request, query_type: type[Query]) -> Query:
    try:
        return msgspec.convert(dict(request.query), query_type, strict=False)
    except msgspec.ValidationError as error:
        raise RequestError(400, str(error)) from error


def _tenant_of(api_keys: Sequence[str], request: web.Request) -> str:
    """A key's place in its file says whose it is, and nothing of the key itself."""
    return next((f"key-{place}" for place, key in enumerate(api_keys, 1) if carries(request, key)), ANONYMOUS)


def _guard(token: str, api_keys: Sequence[str]) -> Middleware:
    """Load balancers probe `/health` with no key. The agent's routes need the fleet's token, never a client's key."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        accepted = [token] if request.path in _AGENT_PATHS else [] if request.path == "/health" else api_keys
        if accepted and not any(carries(request, secret) for secret in accepted):
            raise RequestError(401, "The API key is missing or wrong.", code="invalid_api_key")
        return await handler(request)

    return middleware
