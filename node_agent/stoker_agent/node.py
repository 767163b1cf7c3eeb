"""Everything that one agent runs on its own host."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path

import aiohttp
from msgspec.structs import replace

from stoker_agent.cluster_cache.parts import ManagedPart, cluster_parts
from stoker_agent.gateway import ManagedGateway
from stoker_agent.host.machine import Hooks, Machine
from stoker_agent.host.polling import POLL_S
from stoker_agent.host.processes import find_survivors
from stoker_agent.host.supervisor import NodeContext
from stoker_agent.host.trend import TrendKeeper
from stoker_agent.placement import gateway_spec, guest_specs, has_groups
from stoker_agent.server_traffic import ServerTraffic
from stoker_agent.store import NodeStore
from stoker_agent.workers.drafts import Drafts
from stoker_agent.workers.guests import Guests
from stoker_agent.workers.keeper import Keeper
from stoker_agent.workers.kinds import OtherEngine, OwnEngine
from stoker_agent.workers.managed import ManagedWorker
from stoker_agent.workers.roster import Roster
from stoker_core.errors import StokerError
from stoker_core.external import AdapterSpec
from stoker_core.host import usable_cores
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Availability
from stoker_fleet.config import FleetConfig, NodeEntry
from stoker_fleet.file_stamp import FileStamp
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.incident import Incident
from stoker_fleet.leadership import Leadership
from stoker_fleet.operation import LeadStatus
from stoker_fleet.orders import AddWorker
from stoker_fleet.queue import QueueStatus
from stoker_fleet.split import Split
from stoker_fleet.state import SERVING_STATES, HostStatus, NodeStatus, WorkerStatus
from stoker_fleet.timeline import RecorderStatus

log = logging.getLogger(__name__)


class Node:
    def __init__(
        self,
        fleet: FleetConfig,
        entry: NodeEntry,
        directory: Path,
        store: NodeStore,
        token: str,
        session: aiohttp.ClientSession,
        machine_for: Callable[[Hooks], Machine],
        stop_wanted: asyncio.Event,
    ) -> None:
        self.id = entry.id
        self._zone = entry.zone
        self._owners = {worker.id: worker.reserved_for for worker in entry.workers}
        self.store = store
        self._session = session
        self._changed = asyncio.Event()
        self.machine = machine_for(Hooks(self.announce, store.journal))
        self._context = NodeContext(directory, store, token, self.announce, self.machine, fleet.tls)
        gpu_order = self._gpu_order = self.machine.gpu_order() if has_groups(fleet, entry) else ()
        self.roster = Roster(fleet, entry, store, gpu_order)
        self.drafts = Drafts(fleet, store)
        external_models = {model.name for model in fleet.models if model.is_external}
        guests = guest_specs(fleet, entry, usable_cores(), gpu_order)
        self.keeper = Keeper(entry.id, store, self.machine.models, external_models, [spec.id for spec in guests])
        self.guests = Guests(
            entry.id, guests, self._context, self.keeper.keep_for_guest, lambda: self._host().gpus, self.drafts
        )
        specs = self.roster.specs() | self.roster.adapter_specs()
        self.workers = {worker.id: self._manage(specs[worker.id]) for worker in self.roster.entry().workers}
        counts_at_servers = external_models and not any(node.gateway for node in fleet.nodes)
        self._server_traffic = ServerTraffic(self.workers, session) if counts_at_servers else None
        spec = gateway_spec(fleet, entry)
        self.gateway = ManagedGateway(spec, self._context, session) if spec else None
        self._cluster_parts = cluster_parts(fleet, entry, self._context, session)
        self.lead_status: Callable[[], LeadStatus | None] = lambda: None
        self.leadership: Callable[[], Leadership | None] = lambda: None
        self.standing_aside: Callable[[], AbstractAsyncContextManager[None]] = nullcontext  # from the election
        self.judged_gpu: Callable[[GpuStatus], GpuStatus] = lambda gpu: gpu  # this and the next are the GPU guard's
        self.before_uncordon: Callable[[str | None], None] = lambda worker_id: None  # raises `StokerError` to refuse
        self.incidents: list[Incident] = []  # as its duties last set them
        self.recorder = RecorderStatus()
        self.queue: QueueStatus | None = None
        self.fleet_file: FileStamp | None = None
        self.splits: list[Split] = []
        self._watched = self._server_traffic if fleet.watch_only else None
        self.is_removed = False  # from the fleet, which is why it stops
        self._trend = TrendKeeper()
        self._group: asyncio.TaskGroup | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self.stop_wanted = stop_wanted
        self.stopped = asyncio.Event()

    async def run(self, duties: Callable[[], Coroutine[None, None, None]]) -> None:
        """Supervise until `stop_wanted`, then stop it all. If the agent ends in any other way, all keeps running."""
        await self._adopt_or_stop_survivors()
        async with asyncio.TaskGroup() as self._group:
            for worker_id in self.workers:
                self._spawn(self._run_worker(worker_id))
            for service in self._services:
                self._spawn(service.supervisor.run())
                self._spawn(service.watch())
            self._spawn(self._keep_versions())
            if self._server_traffic:
                self._spawn(self._server_traffic.watch())
            self._spawn(duties())
            await self.stop_wanted.wait()
            for task in self._tasks:
                task.cancel()
        await asyncio.gather(self.guests.stop(), *(member.stop() for member in self._members))
        self.stopped.set()

    async def poll(self) -> None:
        await asyncio.gather(*(member.poll() for member in self._members))

    def worker(self, worker_id: str) -> ManagedWorker:
        if worker_id not in self.workers:
            raise StokerError(f"{self.id} has no {worker_id!r}")
        return self.workers[worker_id]

    def workers_on(self, gpu: GpuStatus) -> list[str]:
        return self._placements(self.machine.gpus()).get(gpu.device, [])

    def add_worker(self, order: AddWorker, actor: str) -> None:
        if self._group is None or self.stop_wanted.is_set():
            raise StokerError(f"the agent of {self.id} is starting or stopping")
        self.roster.add(order, actor)
        self.workers[order.worker] = self._manage(self.roster.specs()[order.worker])
        self._spawn(self._run_worker(order.worker))

    def next_change(self) -> asyncio.Event:
        """Set when a process starts, ends, makes progress in loading or changes its duty."""
        return self._changed

    def announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def status(self) -> NodeStatus:
        workers = [
            replace(worker.status(), zone=self._zone, reserved_for=self._owners.get(worker_id, ""))
            for worker_id, worker in self.workers.items()
        ]
        host, meter = self._host(), self.gateway or self._server_traffic
        return NodeStatus(
            id=self.id,
            pid=os.getpid(),
            at=time.time(),
            host=host,
            gateway=self.gateway.status() if self.gateway else None,
            workers=workers,
            traffic=meter.traffic if meter else [],
            events=list(self.store.events),
            cordoned=self.store.availability(self.id) is not Availability.OPEN,
            spare_devices=self._spare_devices(workers, host.gpus),
            store=self.machine.models.status(),
            releases=list(self.store.releases.values()),
            sources=self.roster.origins,
            epoch=self.store.epoch,
            lead=self.lead_status(),
            cluster_cache=[part.status() for part in self._cluster_parts],
            incidents=self.incidents,
            recorder=self.recorder,
            queue=self.queue,
            zone=self._zone,
            leadership=self.leadership(),
            fleet_file=self.fleet_file,
            splits=self.splits,
            sqlite_lead=self.store.sqlite_lead,
            watching_since=self._watched.since if self._watched else None,
        )

    @property
    def _services(self) -> list[ManagedGateway | ManagedPart]:
        return [*([self.gateway] if self.gateway else []), *self._cluster_parts]

    @property
    def _members(self) -> list[ManagedWorker | ManagedGateway | ManagedPart]:
        return [*self.workers.values(), *self._services]

    def _manage(self, spec: WorkerSpec | AdapterSpec) -> ManagedWorker:
        if isinstance(spec, AdapterSpec):
            return ManagedWorker(OtherEngine(spec, self.store), self.id, self._context, self._session)
        kind = OwnEngine(spec, self.store, self.machine.models, self._session, self.drafts)
        return ManagedWorker(kind, self.id, self._context, self._session, spec.kv_budget)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        assert self._group is not None
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _host(self) -> HostStatus:
        host = self.machine.status()
        placed = self._placements(host.gpus)
        gpus = [replace(self.judged_gpu(gpu), workers=placed.get(gpu.device, [])) for gpu in host.gpus]
        return replace(host, gpus=gpus, trend=self._trend.hear(host, time.monotonic()))

    def _placements(self, gpus: list[GpuStatus]) -> dict[str | None, list[str]]:
        """The workers' ids, by device."""
        visible = sum(gpu.device is not None for gpu in gpus)
        placed: dict[str | None, list[str]] = {}
        for worker_id, worker in self.workers.items():
            for device in worker.devices_among(visible):
                placed.setdefault(device, []).append(worker_id)
        return placed

    def _spare_devices(self, workers: list[WorkerStatus], gpus: list[GpuStatus]) -> list[str]:
        """A GPU looks idle while its worker is loading or down."""
        if any(worker.device is None and not worker.halted and self._is_choosing(worker) for worker in workers):
            return []
        taken = {gpu.device for gpu in gpus if gpu.workers or gpu.recovery.needs_a_person}
        taken |= self.guests.devices(sum(gpu.device is not None for gpu in gpus))
        spare = [device for device in self.machine.idle_gpus() if device not in taken]
        near_together = [f"cuda:{number}" for number in self._gpu_order]
        return [device for device in near_together if device in spare] if near_together else spare

    def _is_choosing(self, worker: WorkerStatus) -> bool:
        """Its device. A server never says which it took, but once it serves, that no longer looks idle."""
        return self.workers[worker.id].kind.owns_server and not (worker.external and worker.state in SERVING_STATES)

    async def _run_worker(self, worker_id: str) -> None:
        await self.workers[worker_id].run()
        del self.workers[worker_id]
        self.store.journal(worker_id, "retired")
        self.announce()
        try:
            self.roster.remove(worker_id)
        except StokerError as error:
            log.warning("%s", error)

    async def _keep_versions(self) -> None:
        while True:
            try:
                self.keeper.tend()
            except (StokerError, OSError) as error:
                log.warning("the model store: %s", error)
            await asyncio.sleep(POLL_S)

    async def _adopt_or_stop_survivors(self) -> None:
        supervisors = {each.name: each for worker in self.workers.values() for each in worker.generations.supervisors}
        supervisors |= {service.supervisor.name: service.supervisor for service in self._services}
        records = self.store.processes()
        survivors = self.machine.survivors(record.mark for record in records.values())
        for name, record in records.items():
            survivor = survivors.get(record.mark)
            if survivor and not (name in supervisors and supervisors[name].adopt(survivor)):
                await survivor.stop()
                self.store.journal(name, f"stopped process {survivor.pid}, which predates an edit or an upgrade")
            if name not in supervisors:
                self.store.forget_process(name)


async def stop_leftovers(store: NodeStore) -> int:
    """Stop what a dead agent left running, and return how many processes that was."""
    records = store.processes()
    survivors = find_survivors(record.mark for record in records.values())
    await asyncio.gather(*(survivor.stop() for survivor in survivors.values()))
    for name in records:
        store.forget_process(name)
    return len(survivors)
