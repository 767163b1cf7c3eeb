"""Every node of a simulated fleet, each with its real agent, on one event loop."""

import asyncio
from collections.abc import Awaitable
from itertools import cycle

from stoker_agent.agent import serve_node
from stoker_agent.endpoint import endpoint
from stoker_agent.placement import node_directory, state_root
from stoker_agent.simulation.costs import GPU_TYPES
from stoker_agent.simulation.fabric import Fabric
from stoker_agent.simulation.faults import AGENT_RESTART_S, FAULTS_PATH, Fault, FaultKind
from stoker_agent.simulation.logs import log_file, split_logs
from stoker_agent.simulation.machine import SimulatedMachine
from stoker_core.errors import StokerError
from stoker_core.host import allow_open_files
from stoker_fleet.config import AGENT_ID, FleetConfig, NodeEntry, SimulationEntry

_POLLS_PER_S = 250  # of all agents together, which here share one core


async def run_simulation(fleet: FleetConfig, settings: SimulationEntry, stop: asyncio.Event) -> None:
    """Until `stop` is set, or every agent has been told to stop."""
    split_logs()
    allow_open_files()
    await _Cluster(fleet, settings).run(stop)


class _Host:
    """Runs one node's agent, and starts it again after a fault, as systemd would."""

    def __init__(self, fleet: FleetConfig, entry: NodeEntry, machine: SimulatedMachine) -> None:
        self.id = entry.id
        self.machine = machine
        self.stop = asyncio.Event()
        self.ended = False
        self._fleet = fleet
        self._entry = entry
        self._agent_killed = asyncio.Event()
        self._power_cut = False  # until its processes have gone, however soon the power is back
        self._powered = asyncio.Event()
        self._powered.set()

    @property
    def lost(self) -> bool:
        return not self._powered.is_set()

    def kill_agent(self) -> None:
        self._agent_killed.set()

    def cut_power(self) -> None:
        self._power_cut = True
        self._powered.clear()
        self.kill_agent()

    def restore_power(self) -> None:
        self._powered.set()

    async def run(self) -> None:
        log_file.set(node_directory(state_root(self._fleet), self.id) / f"{AGENT_ID}.log")
        while await self._run_agent():
            if not self._power_cut:
                await _first_of(asyncio.sleep(AGENT_RESTART_S), self.stop.wait(), self._agent_killed.wait())
            while self._power_cut:
                self._power_cut = False
                await self.machine.power_off()
                await _first_of(self._powered.wait(), self.stop.wait())
            if self.stop.is_set():
                await self.machine.power_off()
                break
            self._agent_killed.clear()
        self.ended = True

    async def _run_agent(self) -> bool:
        """Returns whether a fault ended it."""
        agent = asyncio.create_task(serve_node(self._fleet, self._entry, self.machine.attach, self.stop))
        await _first_of(agent, self._agent_killed.wait())
        self._agent_killed.clear()
        self.machine.detach()
        if not agent.cancelled():
            agent.result()
        return agent.cancelled()


class _Cluster:
    def __init__(self, fleet: FleetConfig, settings: SimulationEntry) -> None:
        fabric, routes = Fabric(settings.slowdown), [endpoint(FAULTS_PATH, Fault, self._take_fault)]
        self._hosts, workers = [], sum(len(entry.workers) for entry in fleet.nodes)
        for entry, gpu in zip(fleet.nodes, cycle(settings.gpus)):
            directory = node_directory(state_root(fleet), entry.id)
            machine = SimulatedMachine(entry.id, directory, GPU_TYPES[gpu], fabric, routes)
            machine.least_poll_s = workers / _POLLS_PER_S
            self._hosts.append(_Host(fleet, entry, machine))

    async def run(self, stop: asyncio.Event) -> None:
        async def run_host(host: _Host) -> None:
            await host.run()
            if not self._reachable():
                stop.set()

        try:
            async with asyncio.TaskGroup() as tasks:
                for host in self._hosts:
                    tasks.create_task(run_host(host))
                await stop.wait()
                for host in self._hosts:
                    host.stop.set()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _reachable(self) -> list[_Host]:
        return [host for host in self._hosts if not host.ended and not host.lost]

    async def _take_fault(self, fault: Fault) -> object:
        """Any agent takes a fault for any node, since a lost node has no agent to bring it back."""
        for host in self._hosts_of(fault):
            self._apply(fault, host, fault.target or host.id)
        return {}

    def _hosts_of(self, fault: Fault) -> list[_Host]:
        if fault.target is None:
            if fault.kind is not FaultKind.CLEAR:
                raise StokerError(f"{fault.kind} needs a target")
            return [host for host in self._hosts if not host.ended]
        for host in self._hosts:
            if not host.ended and (fault.target == host.id or host.machine.has_run(fault.target)):
                return [host]
        raise StokerError(f"there is no worker or running node {fault.target!r}")

    def _apply(self, fault: Fault, host: _Host, target: str) -> None:
        kind = fault.kind
        if kind.needs_node and target != host.id:
            raise StokerError(f"{kind} needs a node, and {target} is a worker of {host.id}")
        if host.lost and (kind, target) != (FaultKind.CLEAR, host.id):
            raise StokerError(f"{host.id} is lost: run `stoker fault clear {host.id}` first")
        if kind is FaultKind.LOST_NODE and self._reachable() == [host]:
            raise StokerError(f"{host.id} is the last node, and no agent would be left to bring it back")
        if kind is FaultKind.CLEAR:
            host.machine.clear(target)
            host.restore_power()
        elif kind is FaultKind.LOST_NODE:
            host.cut_power()
        elif kind is FaultKind.AGENT_CRASH:
            host.kill_agent()
        else:
            host.machine.inject(kind, target)
        what = "simulated faults cleared" if kind is FaultKind.CLEAR else f"simulated {kind} injected"
        host.machine.journal(target, f"{what} by {fault.actor}", fault.actor)


async def _first_of(*waits: Awaitable[object]) -> None:
    """Cancels the others, and waits for them to end."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
