"""A simulated host with eight GPUs. It outlives its agents, as a real one does."""

import asyncio
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from aiohttp import web

from stoker_agent.host.machine import Hooks, Launch, Process
from stoker_agent.host.processes import find_survivors
from stoker_agent.host.real_machine import start_process
from stoker_agent.simulation.costs import GpuType
from stoker_agent.simulation.fabric import Fabric
from stoker_agent.simulation.faults import FaultKind
from stoker_agent.simulation.gpu import Gpu
from stoker_agent.simulation.store import SimulatedStore
from stoker_agent.simulation.worker import ECC_FAILURE, GPU_FAILURE, SimulatedWorker, Surroundings
from stoker_core.errors import StokerError
from stoker_core.launch import WorkerSpec
from stoker_fleet.config import SIMULATED_GPUS_PER_NODE
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.state import HostStatus

_CORES = 64
_MEMORY_BYTES = 2**40
_SYSTEM_BYTES = 12 * 2**30
_GPU_FAULTS = (FaultKind.GPU_ERROR, FaultKind.ECC_ERROR, FaultKind.OVERHEAT, FaultKind.NVLINK_ERROR)


class SimulatedMachine:
    def __init__(
        self, node_id: str, directory: Path, gpu_type: GpuType, fabric: Fabric, routes: list[web.RouteDef]
    ) -> None:
        self.models = SimulatedStore(node_id, directory, fabric.slowdown, Hooks(self._announce, self.journal))
        self.boot_id = secrets.token_hex(8)
        self.least_poll_s = 0.0
        self._node_id = node_id
        self._gpus = [Gpu(node_id, index, gpu_type) for index in range(SIMULATED_GPUS_PER_NODE)]
        self._fabric = fabric
        self._routes = routes
        self._hooks: Hooks | None = None
        self._processes: dict[str, Process] = {}  # by mark
        self._gpu_of: dict[str, Gpu] = {}  # by worker id, as of its last start
        self._faults: set[tuple[str, FaultKind]] = set()  # of a worker, or of the node and so of all its workers
        self._unjournalled: list[tuple[str, str, str | None]] = []

    def attach(self, hooks: Hooks) -> "SimulatedMachine":
        self._hooks = hooks
        while self._unjournalled:
            hooks.journal(*self._unjournalled.pop(0))
        return self

    def detach(self) -> None:
        self._hooks = None
        self.models.close()

    def status(self) -> HostStatus:
        gpus = self.gpus()
        busy_cores = 0.3 + sum(gpu.utilisation_percent or 0 for gpu in gpus) / 100  # a worker keeps one core busy
        return HostStatus(
            hostname=f"{self._node_id}.simulated",
            cores=_CORES,
            cpu_percent=round(100 * busy_cores / _CORES, 1),
            memory_used_bytes=_SYSTEM_BYTES + sum(worker.memory_bytes or 0 for worker in self._workers()),
            memory_total_bytes=_MEMORY_BYTES,
            gpus=gpus,
            simulated=True,
        )

    def gpus(self) -> list[GpuStatus]:
        return [gpu.status() for gpu in self._gpus]

    def idle_gpus(self) -> list[str]:
        return [gpu.device for gpu in self._gpus if gpu.idle]

    def gpu_order(self) -> tuple[int, ...]:
        return ()

    def start(self, launch: Launch) -> Process:
        spec = launch.spec
        process = self._start_worker(launch, spec) if isinstance(spec, WorkerSpec) else start_process(launch)
        self._processes = {mark: each for mark, each in self._processes.items() if each.alive}
        self._processes[launch.mark] = process
        return process

    def survivors(self, marks: Iterable[str]) -> Mapping[str, Process]:
        """The gateway is a real process, and so may also have outlived an earlier simulation."""
        marks = set(marks)
        self._processes |= find_survivors(marks - self._processes.keys())
        return {mark: process for mark, process in self._processes.items() if mark in marks and process.alive}

    def routes(self) -> list[web.RouteDef]:
        return self._routes

    def has_run(self, worker_id: str) -> bool:
        return worker_id in self._gpu_of

    def journal(self, subject: str, text: str, actor: str | None = None) -> None:
        if self._hooks:
            self._hooks.journal(subject, text, actor)
            self._hooks.on_change()
        else:
            self._unjournalled = [(subject, text, actor)]  # only the last, for the agent that comes next

    def inject(self, kind: FaultKind, target: str) -> None:
        """`target` is this node, or a worker that it `has_run`."""
        workers = self._workers(target)
        if kind in _GPU_FAULTS:
            for gpu in self._gpus_under(target):
                self._break(gpu, kind)
        elif kind is FaultKind.LEAK:
            for worker in workers:
                worker.leak()
        elif kind is FaultKind.FULL_DISK:
            if not sum(worker.fill_disk() for worker in workers):
                raise StokerError(f"{target} has no disk tier to fill: `stoker up --kv-disk SIZE` gives it one")
        elif kind is FaultKind.STALL:
            for worker in workers:
                worker.stalled = True
        elif kind is not FaultKind.CRASH:
            self._faults.add((target, kind))
        if kind in (FaultKind.CRASH, FaultKind.CRASH_LOOP):
            for worker in workers:
                worker.kill()

    def clear(self, target: str) -> None:
        if target != self._node_id and any(subject == self._node_id for subject, _ in self._faults):
            raise StokerError(f"its whole node has a fault: run `stoker fault clear {self._node_id}`")
        self._faults = {(subject, kind) for subject, kind in self._faults if target not in (subject, self._node_id)}
        for worker in self._workers(target):
            worker.mend()
        for gpu in self._gpus_under(target):
            gpu.mend()

    async def power_off(self) -> None:
        await asyncio.gather(*(process.stop() for process in self._processes.values() if process.alive))
        self.boot_id = secrets.token_hex(8)

    def _break(self, gpu: Gpu, kind: FaultKind) -> None:
        if kind is FaultKind.OVERHEAT:
            gpu.overheated = True
        elif kind is FaultKind.NVLINK_ERROR:
            gpu.drop_a_link()
        else:
            (gpu.fall_off_the_bus if kind is FaultKind.GPU_ERROR else gpu.flip_two_bits)()
            for worker in self._workers():
                if worker.gpu is gpu:
                    worker.kill(GPU_FAILURE if gpu.lost else ECC_FAILURE)

    def _start_worker(self, launch: Launch, spec: WorkerSpec) -> SimulatedWorker:
        device = f"cuda:{spec.peer_index % len(self._gpus)}" if spec.device == "auto" else spec.device
        gpu = next((gpu for gpu in self._gpus if gpu.device == device), None)
        if gpu is None:
            raise StokerError(f"a simulated node has cuda:0 to cuda:{len(self._gpus) - 1}, and no {device}")
        self._gpu_of[spec.id] = gpu

        def suffers(kind: FaultKind) -> bool:
            return (spec.id, kind) in self._faults or (self._node_id, kind) in self._faults

        return SimulatedWorker(launch, spec, Surroundings(gpu, self._fabric, suffers))

    def _workers(self, target: str | None = None) -> list[SimulatedWorker]:
        workers = [each for each in self._processes.values() if isinstance(each, SimulatedWorker) and each.alive]
        return [worker for worker in workers if target in (None, self._node_id, worker.id)]

    def _gpus_under(self, target: str) -> list[Gpu]:
        return self._gpus if target == self._node_id else [self._gpu_of[target]]

    def _announce(self) -> None:
        if self._hooks:
            self._hooks.on_change()
