"""Everything that one agent runs."""

import asyncio
import os
import time
from pathlib import Path

import aiohttp

from stoker_agent.gateway import ManagedGateway
from stoker_agent.placement import gateway_spec, worker_specs
from stoker_agent.processes import find_survivors
from stoker_agent.store import NodeStore
from stoker_agent.supervisor import NodeContext
from stoker_agent.telemetry import HostMonitor
from stoker_agent.workers import ManagedWorker
from stoker_core.errors import StokerError
from stoker_core.host import usable_cores
from stoker_core.protocol import Availability
from stoker_fleet.action import Action, Verb
from stoker_fleet.config import FleetConfig, NodeEntry
from stoker_fleet.state import NodeStatus

_POLL_S = 1.0
_CHANGING_POLL_S = 0.15


class Node:
    def __init__(
        self,
        fleet: FleetConfig,
        entry: NodeEntry,
        directory: Path,
        store: NodeStore,
        token: str,
        session: aiohttp.ClientSession,
    ) -> None:
        self.id = entry.id
        self._store = store
        self._host = HostMonitor()
        self._changed = asyncio.Event()
        context = NodeContext(directory, store, token, self._announce)
        specs = worker_specs(fleet, entry, usable_cores())
        self.workers = {spec.id: ManagedWorker(spec, entry.id, context, session) for spec in specs}
        spec = gateway_spec(fleet, entry)
        self._gateway = ManagedGateway(spec, context, session) if spec else None
        self._members: list[ManagedWorker | ManagedGateway] = [*self.workers.values()]
        if self._gateway:
            self._members.append(self._gateway)
        self.stop_wanted = asyncio.Event()
        self.stopped = asyncio.Event()

    async def run(self) -> None:
        """Supervise until `stop_wanted`, then stop it all. If the agent ends in any other way, all keeps running."""
        await self._adopt_or_stop_survivors()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(member.supervisor.run()) for member in self._members]
            tasks += [group.create_task(self._watch(member)) for member in self._members]
            await self.stop_wanted.wait()
            for task in tasks:
                task.cancel()
        await asyncio.gather(*(member.supervisor.stop() for member in self._members))
        self.stopped.set()

    async def poll(self) -> None:
        await asyncio.gather(*(member.poll() for member in self._members))

    def act(self, action: Action) -> None:
        """Record an action. Polls carry it out, under this agent or the next."""
        if action.node != self.id or (action.worker and action.worker not in self.workers):
            raise StokerError(f"{self.id} has no {action.worker or action.node!r}")
        store, subject = self._store, action.worker or self.id
        worker_ids = [action.worker] if action.worker else list(self.workers)
        if action.worker:
            self.workers[action.worker].check_incarnation(action.incarnation)
        if action.verb is Verb.RESTART:
            for worker_id in worker_ids:
                self.workers[worker_id].ask_restart(action.drain_s)
        elif action.verb is Verb.UNCORDON:
            if action.worker and store.availability(self.id) is not Availability.OPEN:
                raise StokerError(f"its whole node is cordoned: run `stoker uncordon {self.id}`")
            for each in {subject, *worker_ids}:
                store.set_availability(each, Availability.OPEN)
        elif store.availability(subject) is not Availability.DRAINING:  # a cordon must not call off a drain
            store.set_availability(
                subject, Availability.DRAINING if action.verb is Verb.DRAIN else Availability.CORDONED
            )
        store.journal(subject, f"{action.verb} asked for")

    def next_change(self) -> asyncio.Event:
        """Set when a process starts, ends, makes progress in loading or changes its duty."""
        return self._changed

    def status(self) -> NodeStatus:
        return NodeStatus(
            id=self.id,
            pid=os.getpid(),
            at=time.time(),
            host=self._host.status(),
            gateway=self._gateway.status() if self._gateway else None,
            workers=[worker.status() for worker in self.workers.values()],
            traffic=self._gateway.traffic if self._gateway else [],
            events=list(self._store.events),
            cordoned=self._store.availability(self.id) is not Availability.OPEN,
        )

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _watch(self, member: ManagedWorker | ManagedGateway) -> None:
        while True:
            await member.tend()
            member.supervisor.trim_log()
            await asyncio.sleep(_CHANGING_POLL_S if member.changing else _POLL_S)

    async def _adopt_or_stop_survivors(self) -> None:
        supervisors = {member.supervisor.name: member.supervisor for member in self._members}
        records = self._store.processes()
        survivors = find_survivors(record.mark for record in records.values())
        for name, record in records.items():
            survivor = survivors.get(record.mark)
            if survivor and not (name in supervisors and supervisors[name].adopt(survivor)):
                await survivor.stop()
                self._store.journal(name, f"stopped process {survivor.pid}, which the fleet file no longer describes")
            if name not in supervisors:
                self._store.forget_process(name)


async def stop_leftovers(store: NodeStore) -> int:
    """Stop what a dead agent left running, and return how many processes that was."""
    records = store.processes()
    survivors = find_survivors(record.mark for record in records.values())
    await asyncio.gather(*(survivor.stop() for survivor in survivors.values()))
    for name in records:
        store.forget_process(name)
    return len(survivors)
