"""A simulated host, as an agent uses it."""

import asyncio
import os
import uuid
from types import SimpleNamespace

import pytest

from stoker_agent.host.machine import Hooks, Launch
from stoker_agent.simulation.costs import GPU_TYPES
from stoker_agent.simulation.fabric import Fabric
from stoker_agent.simulation.faults import FaultKind
from stoker_agent.simulation.machine import SimulatedMachine
from stoker_agent.simulation.store import SimulatedStore
from stoker_core.cache_report import TierBudget
from stoker_core.errors import StokerError
from stoker_core.launch import WorkerSpec
from stoker_core.network import listen
from stoker_core.protocol import Role
from stoker_fleet.client.fleet_client import fleet_session

GIB = 2**30
SLOWDOWN = 0.05
HOOKS = Hooks(lambda: None, lambda subject, text: None)


@pytest.fixture
async def host(tmp_path):
    machine = SimulatedMachine("node", tmp_path, GPU_TYPES["h100"], Fabric(SLOWDOWN), [])

    def start(source="v1", device="cuda:0", **settings):
        mark = uuid.uuid4().hex
        spec = WorkerSpec("worker", "model", source, Role.MIXED, "127.0.0.1", device=device, **settings)
        with listen("127.0.0.1") as listener:
            launch = Launch("stoker_engine", spec, listener, "token", mark, tmp_path / "log", tmp_path / mark)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return SimpleNamespace(process=machine.start(launch), url=url, failure_file=launch.failure_file)

    async def report_when(worker, wanted=lambda report: report["loading"] is None):
        while True:
            async with session.get(f"{worker.url}/v1/report") as response:
                if wanted(report := await response.json()):
                    return report
            await asyncio.sleep(0.01)

    async with fleet_session("token") as session:
        yield SimpleNamespace(machine=machine, start=start, report_when=report_when, session=session)
    await machine.power_off()


async def last_words(worker):
    assert await worker.process.wait() == "exited with status 1"
    return worker.failure_file.read_text()


async def finished(store, key):
    while not ((pull := next(pull for pull in store.status().pulls if pull.key == key)).version or pull.error):
        await asyncio.sleep(0.01)
    return pull


async def test_a_gpus_memory_follows_its_process(host):
    before = host.machine.status().gpus[0].memory_used_bytes
    worker = host.start(kv_device_bytes=5 * GIB)
    report = await host.report_when(worker)
    gpu = host.machine.status().gpus[0]
    assert report["kv"]["tiers"]["device"]["capacity_bytes"] == 5 * GIB
    assert report["kv"]["total_blocks"] == 5 * GIB // (16 * 320 * 1024)
    assert gpu.memory_used_bytes - before == report["weight_bytes"] + 6 * GIB
    assert report["device_free_bytes"] == gpu.memory_total_bytes - gpu.memory_used_bytes
    assert host.machine.idle_gpus() == [f"cuda:{index}" for index in range(1, 8)]
    await worker.process.stop()
    assert host.machine.status().gpus[0].memory_used_bytes == before
    assert len(host.machine.idle_gpus()) == 8


async def test_new_weights_fit_beside_the_old_only_with_a_small_pool(host):
    small = [host.start(source, "cuda:1", kv_device_bytes=2 * GIB) for source in ("v1", "v2")]
    assert len({(await host.report_when(worker))["version"] for worker in small}) == 2
    await host.report_when(host.start("v1"))
    assert "does not fit" in await last_words(host.start("v2"))


async def test_a_warm_process_takes_no_memory_until_it_is_told_to_load(host):
    await host.report_when(old := host.start("v1"))
    new = host.start("v2", waits_to_load=True)
    await host.report_when(new, lambda report: report["loading"]["phase"] == "waiting")
    await old.process.stop()
    assert "cuda:0" in host.machine.idle_gpus()
    (await host.session.post(f"{new.url}/v1/load")).close()
    assert set((await host.report_when(new))["start_phases_s"]) == {"starting", "waiting", "loading", "warming up"}


@pytest.mark.parametrize(("source", "words"), [("v2-nan", "NaN"), ("org/Huge", "does not fit"), ("corrupt", "corrupt")])
async def test_a_bad_version_never_serves(host, source, words):
    assert words in await last_words(host.start(source))
    assert len(host.machine.idle_gpus()) == 8


async def test_a_worker_that_is_stopped_before_it_begins_leaves_no_listener(host):
    worker = host.start()
    await worker.process.stop()
    with pytest.raises(OSError, match="Cannot connect"):
        await host.session.get(worker.url)


async def test_a_leak_and_a_full_disk_show_in_the_workers_own_report(host):
    worker = host.start(kv_device_bytes=GIB, kv_budget=TierBudget(disk_bytes=GIB, node_disk_bytes=GIB))
    await host.report_when(worker)
    for kind in (FaultKind.LEAK, FaultKind.FULL_DISK):
        host.machine.inject(kind, "worker")
    kv = (await host.report_when(worker))["kv"]
    assert kv["leaked_blocks"] == kv["held_blocks"] > kv["total_blocks"] // 2
    assert (kv["tiers"]["disk"]["full"], kv["tiers"]["disk"]["volume_free_bytes"]) == (True, 0)
    host.machine.clear("worker")
    kv = (await host.report_when(worker))["kv"]
    assert (kv["held_blocks"], kv["tiers"]["disk"]["full"]) == (0, False)
    await worker.process.stop()
    await host.report_when(host.start())
    with pytest.raises(StokerError, match="no disk tier"):
        host.machine.inject(FaultKind.FULL_DISK, "worker")


async def test_a_simulated_process_id_is_no_real_one(host):
    with pytest.raises(ProcessLookupError):
        os.kill(host.start().process.pid, 0)


async def test_a_device_that_the_host_lacks_is_refused(host):
    with pytest.raises(StokerError, match="cuda:0 to cuda:7, and no cpu"):
        host.start(device="cpu")


async def test_the_store_keeps_what_is_needed_through_a_restart(tmp_path):
    store = SimulatedStore("node", tmp_path, SLOWDOWN, HOOKS)
    for source in ("v1", "nano", "v3-corrupt"):
        store.start_pull(source, source)
    old, new = (await finished(store, "v1")).version, (await finished(store, "nano")).version
    assert "checksum" in (await finished(store, "v3-corrupt")).error
    store.start_pull("other", "v4", "0" * 12)
    assert "holds version" in (await finished(store, "other")).error
    store.keep([old.id, new.id])
    store.stop_pull("v1")
    store.keep([new.id])
    restarted = SimulatedStore("node", tmp_path, SLOWDOWN, HOOKS)
    assert (restarted.folder(old.id), restarted.folder(new.id)) == (None, "nano")
    with pytest.raises(StokerError, match="no model"):
        await restarted.describe("v5-missing")
