"""A real agent over a simulated host whose GPUs fail."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from stoker_agent import gpu_guard
from stoker_agent.actions import record_action
from stoker_agent.duty import Post
from stoker_agent.gpu_guard import GpuGuard
from stoker_agent.node import Node
from stoker_agent.simulation.costs import GPU_TYPES
from stoker_agent.simulation.fabric import Fabric
from stoker_agent.simulation.faults import FaultKind
from stoker_agent.simulation.machine import SimulatedMachine
from stoker_agent.store import open_store
from stoker_agent.workers import managed as workers
from stoker_core.errors import StokerError
from stoker_fleet.action import Action, Verb
from stoker_fleet.client.fleet_client import fleet_session
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.gpu import GPU_GUARD, Recovery
from stoker_fleet.state import State

FLEET = """
version = 1
state_dir = "{directory}"
[simulation]
[[models]]
name = "model"
source = "v1"
[[nodes]]
id = "node"
url = "http://127.0.0.1:1"
[[nodes.workers]]
id = "sick"
role = "mixed"
kv_device = "1GiB"
[[nodes.workers]]
id = "well"
role = "mixed"
kv_device = "1GiB"
"""


class Host:
    def __init__(self, directory: Path):
        (directory / "fleet.toml").write_text(FLEET.format(directory=directory))
        self.directory, self.fleet = directory, load_fleet(directory / "fleet.toml")
        self.machine = SimulatedMachine("node", directory, GPU_TYPES["h100"], Fabric(0.05), [])

    @asynccontextmanager
    async def agent(self):
        """It ends as in a crash, which leaves its workers running."""
        with open_store(self.directory) as store:
            async with fleet_session("token") as session:
                fleet, stop = self.fleet, asyncio.Event()
                self.node = Node(
                    fleet, fleet.nodes[0], self.directory, store, "token", session, self.machine.attach, stop
                )
                guard = GpuGuard(Post(fleet, self.node, self.directory, None, session))
                running = asyncio.create_task(self.node.run(guard.run))
                try:
                    await self.until(lambda: self.worker("well").state is State.READY)
                    yield
                finally:
                    running.cancel()
                    await asyncio.wait([running])
                    self.machine.detach()

    def worker(self, worker_id="sick"):
        return self.node.workers[worker_id].status()

    def gpu(self, index=0):
        return self.node.status().host.gpus[index]

    def ask(self, verb, worker_id="sick"):
        record_action(self.node, Action(verb, "node", worker_id, actor="ana"))

    async def until(self, probe):
        async with asyncio.timeout(60):
            while not probe():
                await asyncio.sleep(0.01)

    async def halted(self):
        await self.until(lambda: self.worker().halted and self.worker().state is State.DOWN)

    def hide_the_drivers_verdict(self):
        """As on a driver that has none, and a card that does not remap rows."""
        gpus = self.machine.gpus
        self.machine.gpus = lambda: [replace(gpu, driver_verdict=None, remap_pending=None) for gpu in gpus()]


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_guard, "_LOOK_EVERY_S", 0.01)
    monkeypatch.setattr(workers, "POLL_S", 0.05)
    monkeypatch.setattr(workers, "CHANGING_POLL_S", 0.02)
    host = Host(tmp_path)
    yield host
    await host.machine.power_off()


async def test_a_lost_gpu_halts_its_worker_and_the_cordon_outlasts_the_reboot(host):
    async with host.agent():
        host.machine.inject(FaultKind.GPU_ERROR, "sick")
        await host.halted()
        gpu, worker = host.gpu(), host.worker()
        assert (gpu.workers, gpu.recovery, gpu.fault) == (["sick"], Recovery.RESTART_HOST, "Xid 79, fallen off the bus")
        assert worker.error == "restarts halted: GPU 0: Xid 79, fallen off the bus; restart the host"
        (cordon,) = [event for event in host.node.store.events if event.actor == GPU_GUARD]
        assert (cordon.subject, gpu.uuid in cordon.text) == ("sick", True)
        assert (worker.cordoned, host.worker("well").cordoned) == (True, False)
        with pytest.raises(StokerError, match="restart the host first"):
            host.ask(Verb.UNCORDON)
        host.ask(Verb.UNCORDON, None)
        assert host.worker().cordoned

        host.ask(Verb.RESTART)  # one try
        await host.until(lambda: host.worker().incarnation == worker.incarnation + 1)
        await host.halted()
    async with host.agent():
        assert (host.worker().halted, host.worker().incarnation) == (True, worker.incarnation + 1)
        assert host.node.status().spare_devices == [f"cuda:{index}" for index in range(2, 8)]
    await host.machine.power_off()
    host.machine.clear("node")
    async with host.agent():
        await host.until(lambda: host.worker().state is State.CORDONED)
        assert (host.worker().halted, host.gpu().xids) == (False, [])
        host.ask(Verb.UNCORDON)
        await host.until(lambda: host.worker().state is State.READY)


async def test_without_the_drivers_verdict_an_xid_stands_until_an_operator_vouches(host):
    host.hide_the_drivers_verdict()
    async with host.agent():
        host.machine.inject(FaultKind.ECC_ERROR, "sick")
        await host.halted()
    host.machine.clear("sick")  # the next agent is told of no Xid
    async with host.agent():
        assert (host.worker().halted, host.gpu().recovery) == (True, Recovery.RESET_GPU)
        host.ask(Verb.UNCORDON)
        await host.until(lambda: host.worker().state is State.READY)
    async with host.agent():
        assert (host.worker().cordoned, host.gpu().recovery) == (False, Recovery.NONE)
        assert {xid.code for xid in host.gpu().xids} == {48, 63}


async def test_heat_and_a_bad_link_are_shown_and_cordon_nobody(host):
    (host.directory / "gpus.json").write_text("{damaged")
    async with host.agent():
        for kind in (FaultKind.OVERHEAT, FaultKind.NVLINK_ERROR):
            host.machine.inject(kind, "sick")
        await host.until(lambda: host.gpu().recovery is Recovery.CHECK_NVLINK)
        assert (host.gpu().slowed, host.gpu().nvlinks_up, host.gpu(1).slowed) == (True, 17, False)
        assert not host.worker().cordoned


async def test_a_reset_lifts_the_halt_and_leaves_the_cordon(host):
    async with host.agent():
        host.machine.inject(FaultKind.ECC_ERROR, "sick")
        await host.halted()
        assert (host.gpu().ecc_uncorrected, host.gpu().fault) == (1, "Xid 48, double-bit ECC error")
        host.machine.clear("sick")
        await host.until(lambda: host.worker().state is State.CORDONED)
        assert not host.worker().halted
