"""Every route of every listener, as its router lists them, over TLS and with each kind of token."""

import asyncio
import os
import re
import socket
from contextlib import asynccontextmanager, suppress
from functools import partial

import aiohttp
import msgspec
import pytest

from stoker_agent import agent
from stoker_agent.cluster_cache import storage
from stoker_agent.placement import gateway_spec
from stoker_agent.renewal.duty import RenewalDuty
from stoker_agent.renewal.own_file import OwnFile
from stoker_console.setting_up.invitation import await_guest
from stoker_core import launch
from stoker_core.auth import bearer, readonly_token
from stoker_core.network import http_url, listen
from stoker_core.tls import TLS_VARIABLE, client_context
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import GatewayEntry
from stoker_fleet.tokens import EXCHANGE_PATH, Exchange, TokenRole, new_token
from stoker_gateway import server
from support.secure_fleet import CA, TOKEN, simulating, until, write_fleet

HOST = f"127.{7 + os.getpid() % 200}.21.1"
VIEWERS = {"/v1/status", "/v1/stream", "/v1/routes", "/v1/cache/resizes", "/v1/models/list"}
VIEWERS |= {"/v1/lead/forecast", "/v1/lead/history"}
# Beside those under /v1/read/. A route that is in none of these must refuse an operator.
OPERATORS = re.compile(
    r"/v1/(stop|actions|cache|trial|promote|workers/.*|lead/.*|speculation.*|splits|gateway/drain|simulation/faults"
    r"|requests/cancel|queue/change|keys/(create|revoke|open)|incidents/(triage|test-page)"
    r"|models/(describe|pull|cancel|verify|remove))"
)


@pytest.fixture
def listeners(monkeypatch):
    """The app behind each URL that this process comes to serve."""
    found, make_site = {}, launch.BoundedSite

    def noting(runner, sock, tls):
        found[http_url(*sock.getsockname(), tls is not None)] = runner.app
        return make_site(runner, sock, tls)

    monkeypatch.setattr(launch, "BoundedSite", noting)
    return found


@asynccontextmanager
async def running(work):
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def statuses(config, url, app, token, skip=()):
    """By path. The body is one that no route accepts, so that nothing is changed."""
    found, headers = {}, bearer(token) if token else {}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=client_context(config.tls.ca_file))) as session:
        for route in app.router.routes():
            if (path := route.resource.canonical) not in skip:
                target = url + re.sub(r"\{\w+\}", "1", path)
                async with session.request(route.method, target, data=b"[", headers=headers) as response:
                    found[route.method, path] = response.status
    assert found
    return found


async def walk_agent(config, url, app):
    (viewer, viewers_secret), (operator, operators_secret) = (new_token(role.value, role) for role in TokenRole)
    async with connect(config) as client:
        await client.link(next(n.id for n in config.nodes if n.url == url)).post(
            EXCHANGE_PATH, Exchange((viewer, operator))
        )
    for token in (None, "wrong", viewer.digest, operator.digest):
        assert set((await statuses(config, url, app, token)).values()) == {401}
    for token in (viewers_secret, readonly_token(TOKEN), readonly_token(operators_secret)):
        for (_, path), status in (await statuses(config, url, app, token)).items():
            reads = path in VIEWERS or path.startswith("/v1/read/")
            assert status != 401 and (status != 403) == reads, (path, status)
    for (_, path), status in (await statuses(config, url, app, operators_secret, skip=["/v1/stop"])).items():
        allowed = path in VIEWERS or path.startswith("/v1/read/") or bool(OPERATORS.fullmatch(path))
        assert status != 401 and (status != 403) == allowed, (path, status)
    return [None, "wrong", viewers_secret, operators_secret, readonly_token(TOKEN)]


async def test_agents_workers_and_the_gateway(tmp_path, listeners, monkeypatch):
    config = write_fleet(tmp_path, HOST, [[{"id": "w"}], []], gateway=False, simulation={"slowdown": 0.05})
    monkeypatch.setenv(TLS_VARIABLE, msgspec.json.encode(config.tls).decode())
    async with simulating(config):
        assert len(listeners) == 3 and all(url.startswith("https://") for url in listeners)
        await walk_agent(config, config.nodes[1].url, listeners.pop(config.nodes[1].url))
        outsiders = await walk_agent(config, config.nodes[0].url, listeners.pop(config.nodes[0].url))
        worker = listeners.popitem()
        for token in outsiders:
            assert set((await statuses(config, *worker, token)).values()) == {401}

        with listen(HOST) as listener:
            entry = GatewayEntry(http_url(*listener.getsockname(), secure=True), require_key=True)
            spec = gateway_spec(config, msgspec.structs.replace(config.nodes[0], gateway=entry))
            async with running(server.serve(spec, listener, TOKEN)):
                app = await until(lambda: asyncio.sleep(0, listeners.get(entry.url)))
                for token in outsiders:
                    found = await statuses(config, entry.url, app, token)
                    assert {path for (_, path), status in found.items() if status != 401} == {"/health"}
                # A web page can send a GET with no `Origin`, so clients' GETs must only read.
                gets = {path for method, path in found if method == "GET" and path not in server._AGENT_PATHS}
                assert all(re.fullmatch(r"/health|/metrics|.*/v1/models(/\{name\})?", path) for path in gets), gets


@pytest.fixture
def dead_store():
    with socket.socket() as unlistening:
        unlistening.bind((HOST, 0))
        yield f"postgresql://stoker@{HOST}:{unlistening.getsockname()[1]}/stoker"


async def test_an_agent_on_a_real_host_with_a_store_which_has_more_routes(tmp_path, listeners, monkeypatch, dead_store):
    config, stop = write_fleet(tmp_path, HOST, [[]], gateway=False, store=dead_store), asyncio.Event()
    monkeypatch.setattr(agent, "stop_on_interrupt", lambda _: stop)
    duties = (partial(RenewalDuty, OwnFile(tmp_path / "fleet.toml")),)
    serving = asyncio.create_task(agent.run_agent(config, config.nodes[0], more_duties=duties))
    try:
        await until(lambda: asyncio.sleep(0, listeners or serving.done()))
        await walk_agent(config, *listeners.popitem())
    finally:
        stop.set()
        await serving


async def test_a_storage_process(tmp_path, listeners, monkeypatch):
    class WithoutMooncake(storage.Storage):
        def __init__(self, _spec):
            self.run = asyncio.Event().wait

    config = write_fleet(tmp_path, HOST, [[]])
    monkeypatch.setattr(storage, "Storage", WithoutMooncake)
    with listen(HOST) as listener:
        async with running(storage.serve(None, listener, TOKEN)):
            await until(lambda: asyncio.sleep(0, listeners))
            url, app = listeners.popitem()
            for token in (None, "wrong", readonly_token(TOKEN)):
                assert set((await statuses(config, url, app, token)).values()) == {401}


async def test_an_invitation(tmp_path, listeners):
    config, announced = write_fleet(tmp_path, HOST, [[]]), asyncio.Queue()
    async with running(await_guest(CA, (HOST, 0), 60, announced.put_nowait, pytest.fail)):
        await announced.get()
        url, app = listeners.popitem()
        for token in (None, "wrong", readonly_token(TOKEN)):
            assert set((await statuses(config, url, app, token)).values()) == {401}
