"""An adapter between a server and a caller that speaks as the agent and a gateway do."""

import asyncio
import json
import os
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import msgspec
import psutil
import pytest
from aiohttp import web

from stoker_agent.external import adapter, child, health, meter, monitor, relay, roles, server
from stoker_agent.external.api import serve
from stoker_agent.external.engines import vllm
from stoker_agent.external.recognition import recognise
from stoker_agent.host.machine import Launch
from stoker_agent.host.real_machine import start_process
from stoker_core.auth import bearer
from stoker_core.errors import StokerError
from stoker_core.external import ADAPTER_MODULE, Ability, AdapterSpec, Figure
from stoker_core.launch import serving
from stoker_core.network import http_url, listen
from stoker_core.protocol import (
    Availability,
    Duty,
    Engine,
    Forward,
    FromWorker,
    HandOff,
    Offer,
    Refusal,
    Refused,
    Release,
    Role,
    Welcome,
)
from stoker_core.report import WorkerReport
from stoker_fleet.traffic import TrafficSample
from support.llama_server import LlamaServer, write_tiny_llama
from support.stand_ins import Sglang, Vllm, command

HOST, TOKEN = "127.0.0.1", "the-fleets-own-token"
PATIENCE_S = 60


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr(monitor, "CHECK_EVERY_S", 0.05)
    monkeypatch.setattr(monitor, "_CHECK_WHILE_OUT_S", 0.03)
    monkeypatch.setattr(meter, "READ_EVERY_S", 0.05)
    monkeypatch.setattr(meter, "_FIRST_READING_S", PATIENCE_S)
    monkeypatch.setattr(roles, "SETTLE_S", 0.05)
    monkeypatch.setattr(adapter, "_TICK_S", 0.03)


def spec_of(**fields):
    return AdapterSpec(**{"id": "a", "model": "chat", "source": "weights-1", "role": Role.MIXED, "host": HOST} | fields)


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.01)


class Caller:
    def __init__(self, session, running=None):
        self.session, self.running = session, running

    async def call(self, method, path, body=None, kind=WorkerReport):
        async with self.session.request(method, path, data=body and msgspec.json.encode(body)) as answer:
            return msgspec.json.decode(await answer.read(), type=kind)

    async def report(self, condition=lambda report: not report.loading and not report.external.outage):
        async with asyncio.timeout(PATIENCE_S):
            while not condition(report := await self.call("GET", "/v1/report")):
                if self.running and self.running.done():
                    self.running.result()
                await asyncio.sleep(0.02)
        return report

    async def connect(self):
        await self.report()
        self.socket = await self.session.ws_connect("/v1/requests")
        await self.send(Welcome())
        return await self.offer()

    async def send(self, message):
        await self.socket.send_bytes(msgspec.msgpack.encode(message))

    async def hear(self, condition):
        while True:
            message = msgspec.msgpack.decode(await self.socket.receive_bytes(timeout=PATIENCE_S), type=FromWorker)
            if condition(message):
                return message

    async def offer(self, condition=lambda _: True):
        return await self.hear(lambda message: isinstance(message, Offer) and condition(message))

    async def begin(self, request_id="r", path="/v1/completions", headers=None, **fields):
        body = {"model": "weights-1", "prompt": "Feed the fire. " * 9, "max_tokens": 4, "stream": True} | fields
        await self.send(Forward(request_id, path, json.dumps(body).encode(), headers or {"X-Request-Id": request_id}))

    async def ask(self, request_id="r", **fields):
        """The answer's bytes, or the refusal."""
        await self.begin(request_id, **fields)
        data = b""
        while True:
            message = await self.hear(lambda message: getattr(message, "request_id", None) == request_id)
            if isinstance(message, Refused):
                return message
            data += message.data
            if message.last:
                return data


def session_for(listener):
    return aiohttp.ClientSession(http_url(*listener.getsockname()), headers=bearer(TOKEN))


@pytest.fixture
async def adapt():
    async def stop(running):
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)

    async with AsyncExitStack() as stack:

        async def start(**fields):
            listener = stack.enter_context(listen(HOST))
            running = asyncio.create_task(serve(spec_of(**fields), listener, TOKEN))
            stack.push_async_callback(stop, running)
            return Caller(await stack.enter_async_context(session_for(listener)), running)

        yield start


@asynccontextmanager
async def site(pages):
    """Yields its URL, and the paths that were asked for. A page is JSON, or makes a response."""
    asked = []

    async def answer(request):
        asked.append(request.path)
        page = pages.get(request.path, lambda: web.Response(status=404))
        return page() if callable(page) else web.json_response(page)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    with listen(HOST) as listener:
        url = http_url(*listener.getsockname())
        async with serving(app, listener):
            yield url, asked


def models(owner, name="weights-1"):
    return {"/v1/models": {"data": [{"id": name, "owned_by": owner}]}}


@pytest.mark.parametrize("kind", [Vllm, Sglang])
async def test_it_relays_and_counts_through_a_restart(adapt, kind, tmp_path):
    (tmp_path / "key").write_text("the-servers-key\n")
    with kind(api_key="the-servers-key") as engine:
        caller = await adapt(url=f"{engine.url}/v1/", api_key_file=str(tmp_path / "key"))
        offer = await caller.connect()
        assert (offer.external.engine, offer.external.served_name, offer.kv_tokens) == (kind.engine, "weights-1", 65536)
        for request_id in "ab":
            assert (await caller.ask(request_id)).endswith(b"data: [DONE]\n\n")
        report = await caller.report(lambda report: report.generated_tokens == 8 and not report.running)
        assert report.gateways == 1 and report.external.known >= {Figure.KV_USE, Figure.TTFT, Figure.CACHED_TOKENS}

        engine.stop()
        await caller.offer(lambda offer: offer.stalled)
        assert (await caller.ask()).reason is Refusal.LOST
        await caller.report(lambda report: "connection refused" in report.external.outage)
        engine.start()
        assert (await caller.offer(lambda offer: not offer.stalled)).external.starts == 2
        await caller.ask()
        report = await caller.report(lambda report: report.generated_tokens == 12 and not report.running)
        traffic = TrafficSample.merged(await caller.call("GET", "/v1/traffic?since=0", kind=list[TrafficSample]))
        assert (traffic.completed, traffic.output_tokens, traffic.ttft.total, report.external.starts) == (3, 12, 3, 2)
        assert traffic.cached_tokens == sum(leg.cached_tokens for leg in engine.legs) > 0
        assert traffic.prompt_tokens == sum(leg.prompt_tokens for leg in engine.legs)
        assert engine.departures == []


async def test_calls_are_bounded_and_end_with_their_gateway(adapt, monkeypatch):
    with Vllm() as engine:
        engine.faults.no_metrics = True
        caller = await adapt(url=engine.url)
        await caller.connect()
        report = await caller.report()
        assert not report.external.known and "--disable-log-stats" in report.warnings[0]
        for bad in ({"path": "/sleep"}, {"headers": {"Authorization": "x"}}, {"headers": {"X-A": "a\r\nB: c"}}):
            assert (await caller.ask(**bad)).reason is Refusal.INVALID
        assert not engine.legs

        engine.faults.cut_after = 2
        assert (await caller.ask()).reason is Refusal.LOST
        engine.faults.cut_after, engine.faults.hang_after = None, 1
        monkeypatch.setattr(relay, "MAX_CALLS", 2)
        for request_id in "ab":
            await caller.begin(request_id)
        assert (await caller.ask("c")).reason is Refusal.BUSY
        assert (await caller.report()).running == 2
        await until(lambda: len(engine.open_legs) == 2)
        await caller.send(Release("a"))
        await until(lambda: len(engine.open_legs) == 1)
        monkeypatch.setattr(relay, "MAX_ANSWER_BYTES", 10)
        assert "over 10 bytes" in (await caller.ask("d")).message
        await caller.socket.close()
        await until(lambda: not engine.open_legs)
        await caller.report(lambda report: not report.running and not report.gateways)


async def test_a_hung_engine_is_stalled_though_its_health_page_is_well(adapt, monkeypatch):
    with Vllm() as engine:
        caller = await adapt(url=engine.url)
        await caller.connect()
        monkeypatch.setattr(vllm.Vllm, "patience_s", 0.3)
        engine.faults.hang_after = 2
        await caller.begin()
        await caller.offer(lambda offer: offer.stalled)
        await caller.report(lambda report: report.stalled_s and not report.external.outage)
        engine.faults.hang_after = None
        await caller.offer(lambda offer: not offer.stalled)


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ({}, "no known engine"),
        (models("library"), "no known engine"),
        (models("vllm", "a\x1b[2J"), "no known engine"),
        ({"/v1/models": lambda: web.Response(body=b"[" * 10**5)}, "no known engine"),
        ({"/v1/models": lambda: web.Response(body=b" " * 2**21)}, "over 1 MiB"),
        ({"/v1/models": lambda: web.Response(status=302, headers={"Location": "/elsewhere"})}, "redirects"),
        ({"/v1/models": lambda: web.json_response({"message": "a\x1b[2J" * 999}, status=500)}, "HTTP 500: a .2J"),
        (models("llamacpp") | {"/props": lambda: web.Response(status=401)}, "needs an API key"),
        (models("llamacpp") | {"/props": {"role": "router"}}, "router of several models"),
    ],
)
async def test_what_cannot_be_recognised_says_why(pages, cause, monkeypatch):
    monkeypatch.setattr(server, "MAX_BODY_BYTES", 2**20)
    async with site(pages) as (url, asked), site({}) as (proxy_url, proxied):
        monkeypatch.setenv("http_proxy", proxy_url)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(StokerError, match=cause) as raised:
            await recognise(url)
    assert str(raised.value).isprintable() and len(str(raised.value)) < 400
    assert "/elsewhere" not in asked and not proxied


async def test_another_engine_than_the_models_is_an_outage(adapt):
    async with site(models("other") | {"/metrics": lambda: web.Response(text="vllm:x 1\n")}) as (url, _):
        caller = await adapt(url=url, engine=Engine.SGLANG)
        report = await caller.report(lambda report: report.external.outage)
        assert "is vllm, but" in report.external.outage and not report.loading
        with pytest.raises(aiohttp.WSServerHandshakeError, match="503"):
            await caller.session.ws_connect("/v1/requests")


SWITCHABLE = models("sglang") | {"/server_info": {"enable_pd_role_switch": True, "disaggregation_mode": "decode"}}


async def test_a_watched_server_is_only_read(adapt):
    async with site(SWITCHABLE) as (url, asked):
        caller = await adapt(url=url, role=Role.PREFILL, watch_only=True, updates_weights=True)
        await caller.connect()
        assert (await caller.ask()).reason is Refusal.INVALID
        await until(lambda: asked.count("/ready") > 6)
        report = await caller.report()
    assert report.role is Role.DECODE and not report.external.abilities and "--enable-metrics" in report.warnings[0]
    assert set(asked) == {"/v1/models", "/ready", "/metrics", "/server_info", "/model_info", "/get_model_info"}


async def test_sglang_switches_role_once_it_is_idle(adapt):
    with Sglang(role="prefill") as engine:
        caller = await adapt(url=engine.url, role=Role.PREFILL, hand_off=HandOff.SGLANG)
        assert (await caller.connect()).external.bootstrap == (HOST, engine.bootstrap_port)
        await caller.begin(bootstrap_host=HOST, bootstrap_port=engine.bootstrap_port, bootstrap_room=1)
        await until(lambda: engine.open_legs)
        await caller.call("PUT", "/v1/duty", Duty(Role.DECODE))
        assert (await caller.offer()).availability is Availability.CORDONED
        assert engine.role == "prefill"
        await caller.send(Release("r"))
        offer = await caller.offer(lambda offer: offer.role is Role.DECODE)
        assert (offer.availability, offer.external.bootstrap, engine.role) == (Availability.OPEN, None, "decode")
        assert (await caller.report()).external.abilities == {Ability.ROLE, Ability.RELOAD}
        assert engine.departures == []


@pytest.mark.parametrize("safe", [True, False])
async def test_a_switch_is_retried_while_not_idle_and_its_failure_restores_only_if_safe(adapt, safe):
    answers = [("instance is not idle", True)] * 2 + [("no room", safe)]

    def refuse():
        message, safe = answers.pop(0)
        return web.json_response({"success": False, "message": message, "safe_to_restore": safe}, status=400)

    async with site(SWITCHABLE | {"/pd_role_switch": refuse}) as (url, asked):
        caller = await adapt(url=url, role=Role.PREFILL, hand_off=HandOff.SGLANG)
        await caller.report(lambda report: "no room" in "".join(report.warnings))
        checks = asked.count("/ready")
        await until(lambda: asked.count("/ready") > checks + 5)
        report = await caller.call("GET", "/v1/report")
        assert (report.role, report.external.outage is None) == (Role.DECODE, safe)
        assert asked.count("/pd_role_switch") == 3


async def test_sglang_takes_and_keeps_a_reloads_weights_and_a_refusal_is_the_failure(adapt):
    with Sglang() as engine:
        refused = await adapt(url=engine.url, source="missing", updates_weights=True)
        with pytest.raises(ExceptionGroup) as raised:
            await refused.running
        assert raised.group_contains(StokerError, match="refused missing: Failed to get weights")

        caller = await adapt(url=engine.url, source="weights-2", updates_weights=True, waits_to_load=True)
        assert (await caller.call("GET", "/v1/report")).loading.phase == "waiting" and engine.weights == "weights-1"
        await caller.call("POST", "/v1/load")
        assert (await caller.connect()).external.served_name == engine.weights == "weights-2"
        engine.weights = "weights-3"
        await until(lambda: engine.weights == "weights-2")
        assert (await caller.report()).external.weights == "weights-2"


async def test_mooncakes_engine_id_is_asked_again_after_a_restart(adapt):
    with Vllm(role="prefill", connector="mooncake") as engine:
        fields = {"role": Role.PREFILL, "hand_off": HandOff.MOONCAKE, "bootstrap_port": engine.bootstrap_port}
        caller = await adapt(url=engine.url, **fields)
        first = (await caller.connect()).external.engine_ids
        assert first == (engine.engine_id,)
        engine.stop()
        engine.start()
        offer = await caller.offer(lambda offer: not offer.stalled and offer.external.engine_ids != first)
        assert offer.external.engine_ids == (engine.engine_id,)

        await caller.call("PUT", "/v1/duty", Duty(Role.DECODE))
        report = await caller.report(lambda report: report.warnings)
        assert report.role is Role.PREFILL and not report.external.abilities


def test_a_servers_gpus_are_counted_within_those_that_its_agent_sees(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-5e1f,7")
    assert child.environment_for(spec_of(device="cuda:2,1"), {}, TOKEN)["CUDA_VISIBLE_DEVICES"] == "7,GPU-5e1f"
    with pytest.raises(StokerError, match="the agent's CUDA_VISIBLE_DEVICES is"):
        child.environment_for(spec_of(device="cuda:3"), {}, TOKEN)


@pytest.mark.full
async def test_a_launched_server_is_relaunched_for_a_role_and_its_death_is_the_adapters(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("A_COPY", f"Bearer {TOKEN}")
    flags = ("--port", "{port}", "--connector", "nixl", "--role", "{kv_role}")
    spec = spec_of(
        command=tuple(command("vllm", *flags)),
        role=Role.PREFILL,
        hand_off=HandOff.NIXL,
        device="cuda:2,3",
        source="{port} $(x)",
        environment={"CONFIG": '{"path":"{source}"}'},
    )
    with listen(HOST) as listener:
        group = start_process(Launch(ADAPTER_MODULE, spec, listener, TOKEN, "m", tmp_path / "log", tmp_path / "why"))
        try:
            async with session_for(listener) as session:
                caller = Caller(session)
                first = (await caller.report()).external
                environment = psutil.Process(first.pid).environ()
                assert TOKEN not in str(environment) and os.getpgid(first.pid) == group.pid
                assert environment["CONFIG"] == '{"path":"{port} $(x)"}'
                assert environment["CUDA_VISIBLE_DEVICES"] == "2,3" and first.abilities == set(Ability)
                async with session.get("/v1/report", headers=bearer("wrong")) as answer:
                    assert answer.status == 401

                await caller.call("PUT", "/v1/duty", Duty(Role.DECODE))
                second = (
                    await caller.report(lambda report: report.role is Role.DECODE and not report.loading)
                ).external
                assert "kv_consumer" in psutil.Process(second.pid).cmdline()
                assert second.starts == 2 and not psutil.pid_exists(first.pid)
            os.kill(second.pid, signal.SIGKILL)
            assert await group.wait() == "exited with status 1"
            assert "was killed by signal 9" in (tmp_path / "why").read_text()
        finally:
            await group.stop()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("no-such-server", "{port}"), "cannot run no-such-server: No such file"),
        ((sys.executable, "-c", "raise SystemExit(3)", "{port}"), "exited with status 3"),
    ],
)
async def test_a_command_that_does_not_serve_is_the_failure(adapt, words, cause):
    caller = await adapt(command=words)
    with pytest.raises((StokerError, ExceptionGroup)) as raised:
        await caller.running
    assert cause in repr(raised.value)


@pytest.mark.full
@pytest.mark.parametrize("metrics", [True, False])
async def test_a_real_llama_server_is_described_counted_frozen_and_restarted(adapt, tmp_path, monkeypatch, metrics):
    monkeypatch.setattr(health, "FROZEN_AFTER_S", 1.0)
    with LlamaServer(write_tiny_llama(tmp_path).gguf, "-np", 2, "-c", 1024, metrics=metrics) as engine:
        caller = await adapt(url=engine.url)
        offer = await caller.connect()
        assert (offer.max_running, offer.context_tokens, offer.kv_tokens) == (2, 512, 1024)
        assert b"[DONE]" in await caller.ask()
        report = await caller.report(lambda report: report.generated_tokens == 4 * metrics)
        assert report.external.engine is Engine.LLAMA_CPP and report.external.engine_version
        assert metrics != ("--metrics" in "".join(report.warnings)) and Figure.TTFT not in report.external.known
        with engine.frozen():
            await caller.report(lambda report: report.stalled_s)
        await caller.report(lambda report: not report.stalled_s)
        engine.kill()
        await caller.report(lambda report: report.external.outage)
        engine.start()
        assert (await caller.report()).external.starts == 2
        await caller.ask()
        await caller.report(lambda report: report.generated_tokens == 8 * metrics)
