"""An agent and its lead, over adopted and launched stand-ins."""

import asyncio
import json
import subprocess
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
from aiohttp import web

from stoker_agent.host.real_machine import start_process
from stoker_agent.host.supervisor import NodeContext
from stoker_agent.store import open_store
from stoker_agent.workers import managed as workers_module
from stoker_agent.workers.kinds import OtherEngine
from stoker_agent.workers.record import Posting, WorkerRecord
from stoker_core.errors import StokerError
from stoker_core.external import AdapterSpec, external_version
from stoker_core.protocol import Role
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.previews.cache import preview_cache_change
from stoker_fleet.session import fleet_session
from stoker_fleet.state import State
from support.fleet import DEADLINE_S, eventually
from support.own_fleet import free_url, own_fleet
from support.stand_ins import Sglang, Vllm, command

pytestmark = pytest.mark.full

LAUNCH = command("vllm", "--port", "{port}", "--model", "{source}")
SECRET = "a-secret-for-the-server-only"


class Choosy(Sglang):
    """Only the first of them to try can load "weights-for-one"."""

    taken = False

    async def _update(self, request):
        if (await request.json())["model_path"] == "weights-for-one":
            if Choosy.taken:
                return web.json_response({"success": False, "message": "No such file"}, status=400)
            Choosy.taken = True
        return await super()._update(request)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Its models: "model" is a launched vLLM, "plain" an adopted one, and "pair" adopted SGLang with a hand-off."""
    with ExitStack() as stack:
        plain = stack.enter_context(Vllm())
        pair = [stack.enter_context(Choosy(role=role)) for role in ("prefill", "decode", "decode")]
        entries = [
            {"id": "launched", "model": "model", "command": LAUNCH, "environment": {"MY_TOKEN": SECRET}},
            {"id": "adopted", "model": "plain", "url": f"{plain.url}/v1"},
            *({"id": f"s{n}", "model": "pair", "url": each.url, "role": each.role} for n, each in enumerate(pair)),
        ]
        others = [
            {"name": "plain", "source": "a-label", "engine": "auto"},
            {"name": "pair", "source": "weights-1", "engine": "SGLang"},
        ]
        folder = tmp_path_factory.mktemp("fleet")
        fleet = stack.enter_context(own_fleet(folder, ["weights-1"], [entries], None, {"engine": "vLLM"}, others))
        fleet.plain, fleet.pair = plain, pair
        fleet.wait_until_routed(5)
        yield fleet
        assert [departure for server in (plain, *pair) for departure in server.departures] == []


def view(fleet):
    return asyncio.run(read_fleet(load_fleet(fleet.file)))


def worker(fleet, worker_id):
    return next(each for each in view(fleet).workers if each.id == worker_id)


def wait_for(fleet, worker_id, state):
    return eventually(lambda: (found := worker(fleet, worker_id)).state is state and found, f"{worker_id} {state}")


def answer(fleet, model):
    return fleet.client.completions.create(model=model, prompt="Hello", max_tokens=6).usage.completion_tokens


def refusal(fleet, path, body):
    """As the agent words it, whatever a console would have said first."""
    with pytest.raises(urllib.error.HTTPError) as refused:
        fleet.ask_agent("node-0", path, body)
    with refused.value:
        return json.load(refused.value)["error"]


def act(fleet, verb, worker_id):
    fleet.ask_agent("node-0", "/v1/actions", {"verb": verb, "node": "node-0", "worker": worker_id, "actor": "a test"})


def operate(fleet, **change):
    begun = fleet.ask_agent("node-0", "/v1/lead/operations", {"change": change, "actor": "a test"})

    def ended():
        operations = view(fleet).nodes[0].status.lead.operations
        return next((each for each in operations if each.id == begun["id"] and each.ended_at), None)

    return eventually(ended, "the operation to end")


def test_they_serve_and_take_nothing_of_the_model_store(fleet):
    assert [answer(fleet, model) for model in ("model", "plain", "pair")] == [6] * 3
    status = view(fleet).nodes[0].status
    assert all(each.external and each.state is State.READY for each in status.workers)
    assert (status.store.pulls, status.store.versions) == ([], [])
    assert not any("keeps no copy" in event.text for event in status.events)


def test_an_environment_reaches_the_server_and_no_command_line(fleet):
    server = psutil.Process(worker(fleet, "launched").report.external.pid)
    assert server.environ()["MY_TOKEN"] == SECRET
    assert not any(SECRET in word for process in (server, *server.parents()[:2]) for word in process.cmdline())


def test_what_a_server_cannot_take_is_refused_with_the_reason(fleet):
    def of_change(**change):
        return refusal(fleet, "/v1/lead/operations", {"change": change, "actor": "a test"})

    action = {"node": "node-0", "worker": "adopted", "actor": "a test"}
    assert "adopted by URL" in refusal(fleet, "/v1/actions", action | {"verb": "restart"})
    assert "no KV to reclaim" in refusal(fleet, "/v1/actions", action | {"verb": "reclaim"})
    flush = {"change": {"verb": "flush", "target": "adopted"}, "actor": "a test"}
    assert "another engine's" in refusal(fleet, "/v1/cache", flush)
    with pytest.raises(StokerError, match="another engine's"):
        preview_cache_change(view(fleet), CacheChange(CacheVerb.FLUSH))
    assert "needs hand_off" in refusal(fleet, "/v1/workers/launched/role", {"role": "prefill"})
    assert "prefill or decode" in refusal(fleet, "/v1/workers/s0/role", {"role": "mixed"})
    assert "only SGLang updates" in of_change(kind="reload", model="plain", source="weights-2")
    assert "give new weights a new path" in of_change(kind="reload", model="pair", source="weights-1")
    assert "in the fleet file" in of_change(kind="scale", model="model", workers=2)
    assert "in the fleet file" in of_change(kind="move", model="model", worker="adopted")
    assert "needs both" in of_change(kind="rebalance", model="pair", prefill=3, decode=0)


def test_an_outage_is_down_with_its_cause_until_the_server_is_back(fleet):
    adapter_pid = worker(fleet, "adopted").pid
    fleet.plain.stop()
    down = wait_for(fleet, "adopted", State.DOWN)
    assert down.error == down.report.external.outage
    assert down.restart_at is None
    fleet.plain.start()
    assert wait_for(fleet, "adopted", State.READY).pid == adapter_pid
    assert answer(fleet, "plain") == 6


def test_a_drain_lets_a_stream_finish_in_place(fleet):
    fleet.plain.faults.hang_after = 2
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(answer, fleet, "plain")
        eventually(lambda: fleet.plain.open_legs)
        act(fleet, "drain", "adopted")
        wait_for(fleet, "adopted", State.DRAINING)
        fleet.plain.faults.hang_after = None
        assert running.result() == 6
    wait_for(fleet, "adopted", State.CORDONED)
    act(fleet, "uncordon", "adopted")
    assert answer(fleet, "plain") == 6


def test_a_rebalance_ends_once_the_server_has_switched_or_refused(fleet):
    for server in fleet.pair:
        server.switches_role = False
    assert "--enable-pd-role-switch" in operate(fleet, kind="rebalance", model="pair", prefill=2, decode=1).cause
    eventually(lambda: not any(each.report.external.role_refusal for each in view(fleet).workers))
    for server in fleet.pair:
        server.switches_role = True
    assert operate(fleet, kind="rebalance", model="pair", prefill=2, decode=1).state == "done"
    assert sorted(server.role for server in fleet.pair) == ["decode", "prefill", "prefill"]
    assert answer(fleet, "pair") == 6


def test_a_launched_server_is_relaunched_from_a_new_source(fleet):
    before = psutil.Process(worker(fleet, "launched").report.external.pid)
    assert operate(fleet, kind="reload", model="model", source="weights-2").state == "done"
    after = worker(fleet, "launched")
    assert after.version == external_version("weights-2")
    assert "weights-2" in psutil.Process(after.report.external.pid).cmdline()
    assert not before.is_running() or before.status() == psutil.STATUS_ZOMBIE
    assert answer(fleet, "model") == 6


def test_adopted_servers_update_in_place_and_a_failure_half_way_restores_them(fleet):
    def weights():
        return [server.weights for server in fleet.pair]

    assert operate(fleet, kind="reload", model="pair", source="weights-2").state == "done"
    assert weights() == ["weights-2"] * 3
    assert answer(fleet, "pair") == 6
    failed = operate(fleet, kind="reload", model="pair", source="weights-for-one")
    assert (failed.state, Choosy.taken) == ("failed", True)
    assert "No such file" in failed.cause
    assert weights() == ["weights-2"] * 3
    assert operate(fleet, kind="rollback", model="pair").state == "done"
    assert weights() == ["weights-1"] * 3
    assert answer(fleet, "pair") == 6


async def test_a_stalled_server_is_restarted_only_if_it_was_launched(tmp_path, monkeypatch):
    async def until(holds):
        async with asyncio.timeout(DEADLINE_S):
            while not holds():
                await asyncio.sleep(0.05)

    monkeypatch.setattr(workers_module, "RESTART_STALLED_AFTER_S", 0.1)
    machine = SimpleNamespace(start=start_process, models=None, least_poll_s=0)
    url = free_url("127.0.0.1")
    with open_store(tmp_path) as store, subprocess.Popen(command("vllm", "--port", url.rpartition(":")[2])) as server:
        async with fleet_session("the-token-of-this-test", None) as session:

            def manage(worker_id, **where):
                store.workers.save(worker_id, WorkerRecord("model", Posting("model", "weights-1")))
                spec = AdapterSpec(worker_id, "model", "weights-1", Role.MIXED, "127.0.0.1", **where)
                context = NodeContext(tmp_path, store, "the-token-of-this-test", lambda: None, machine)
                return workers_module.ManagedWorker(OtherEngine(spec, store), "node", context, session)

            both = adopted, launched = manage("adopted", url=url), manage("launched", command=tuple(LAUNCH))
            tasks = [asyncio.create_task(each.run()) for each in both]
            try:
                await until(lambda: all(each.status().state is State.READY for each in both))
                for pid in (server.pid, launched.status().report.external.pid):
                    psutil.Process(pid).suspend()
                await until(lambda: adopted.status().state is State.STALLED)
                await until(lambda: launched.status().restarts and launched.status().state is State.READY)
                assert (adopted.status().restarts, adopted.status().restart_at) == (0, None)
                psutil.Process(server.pid).resume()
                await until(lambda: adopted.status().state is State.READY)
            finally:
                server.kill()
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                await asyncio.gather(*(each.stop() for each in both))
