"""A simulated worker process: the real listener and service, as a task."""

import asyncio
import itertools
import logging
import secrets
import socket
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from msgspec import UNSET

from stoker_agent.host.machine import Launch
from stoker_agent.simulation import costs, language
from stoker_agent.simulation.executor import SimulatedExecutor, kv_format
from stoker_agent.simulation.fabric import Fabric, Port, SimulatedLane
from stoker_agent.simulation.faults import LEAKED_SHARE, SLOW_STEP_FACTOR, THROTTLED_STEP_FACTOR, FaultKind
from stoker_agent.simulation.gpu import Gpu
from stoker_agent.simulation.logs import log_file
from stoker_agent.simulation.sources import Defect, defect_of, version_of
from stoker_agent.simulation.store import take_time
from stoker_agent.simulation.tiers import SimulatedTier, scale_bytes, simulated_tiers
from stoker_core import memory_plan
from stoker_core.cache_report import TierName, Trim
from stoker_core.cost import StepShape
from stoker_core.errors import StokerError
from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.launch import WorkerSpec, serving
from stoker_core.protocol import Duty
from stoker_core.report import Progress, WorkerReport
from stoker_core.serving.api import Loaded, WorkerApi
from stoker_core.serving.peers import PeerSource
from stoker_core.serving.service import ServiceConfig, WorkerService
from stoker_core.serving.transfer import staging_bytes
from stoker_core.speculation.control import Speculation
from stoker_core.speculation.ngram import NgramLookup
from stoker_core.speculation.settings import AUTO

log = logging.getLogger(__name__)

GPU_FAILURE = "CUDA error: the GPU has fallen off the bus (simulated)"
ECC_FAILURE = "CUDA error: uncorrectable ECC error encountered (simulated)"
_CHUNK_TOKENS = 512
_RESIDENT_BYTES = 3 * 2**30
_CLOSING_S = 0.001  # aiohttp takes 0 for no limit
_STEPS_BEFORE_A_CRASH = 20
# Far above 2**22, the highest that Linux gives out, so a signal to one of these reaches nobody. The start is random
# so that a restarted simulation repeats none.
_PIDS = itertools.count(10_000_000 + 100_000 * secrets.randbelow(800))


@dataclass(frozen=True)
class Surroundings:
    gpu: Gpu
    fabric: Fabric
    suffers: Callable[[FaultKind], bool]


class SimulatedWorker:
    """It is a `Process` to its agent."""

    def __init__(self, launch: Launch, spec: WorkerSpec, around: Surroundings) -> None:
        self.pid = next(_PIDS)
        self.id = spec.id
        self.gpu = around.gpu
        self.stalled = False
        self._launch = launch
        self._spec = spec
        self._around = around
        self._version = version_of(spec.source)
        self._defect = defect_of(spec.source)
        self._cost = costs.cost_model(around.gpu.kind, around.fabric.slowdown)
        self._steps = 0
        self._hung_at = ""
        self._service: _ScaledService | None = None  # once it serves
        self._disk: SimulatedTier | None = None
        self._ending = "exited with status 0"
        listener = launch.listener.dup()
        self._task = asyncio.create_task(self._run(listener))
        self._task.add_done_callback(lambda _: listener.close())

    @property
    def alive(self) -> bool:
        return not self._task.done()

    @property
    def memory_bytes(self) -> int | None:
        return _RESIDENT_BYTES if self.alive else None

    async def wait(self) -> str:
        await asyncio.wait([self._task])
        return self._ending

    async def stop(self) -> None:
        self._end()
        await self.wait()

    def ask_for_stacks(self) -> str:
        if self._launch.dump_file:
            with suppress(OSError):
                self._launch.dump_file.write_text(self._hung_at)
        return f"Process {self.pid} is simulated: it is a task, and has no threads."

    def remains(self) -> list[int]:
        return [self.pid] if self.alive else []

    def leak(self) -> None:
        if self._service:
            self._service.leak()

    def fill_disk(self) -> bool:
        """Returns whether it has one."""
        if self._disk is None or not self._disk.enabled:
            return False
        self._disk.bypassed = True
        return True

    def mend(self) -> None:
        self.stalled = False
        if self._disk:
            self._disk.bypassed = False
        if self._service and self._service.has_leaked:
            self._service.reclaim()

    def kill(self, last_words: str | None = None) -> None:
        if self.alive:
            self._ending = "was killed by signal 9"
            if last_words:
                self._fail(last_words)
            self._end()

    def _end(self) -> None:
        if not self._task.cancelling():  # a second cancellation would cut short the closing of its sockets
            self._task.cancel()

    def _fail(self, reason: str) -> None:
        self._ending = "exited with status 1"
        earlier = log_file.set(self._launch.log_file)
        log.error("%s", reason)
        log_file.reset(earlier)
        with suppress(OSError):
            self._launch.failure_file.write_text(reason, errors="replace")

    async def _run(self, listener: socket.socket) -> None:
        log_file.set(self._launch.log_file)
        api = WorkerApi(Duty(self._spec.role, self._spec.availability), self._launch.token)
        try:
            async with serving(api.app, listener, _CLOSING_S, self._launch.tls):
                with ExitStack() as held:
                    await self._serve(api, held, listener.getsockname()[1])
        except* StokerError as failures:
            self._fail(str(failures.exceptions[0]))
        except* Exception as failures:
            log.exception("the simulation itself failed")
            self._fail(repr(failures.exceptions[0]))

    async def _serve(self, api: WorkerApi, held: ExitStack, port_number: int) -> None:
        spec, around = self._spec, self._around
        await asyncio.sleep(costs.START_S * around.fabric.slowdown)
        if spec.waits_to_load:
            await api.wait_for_room()
        kv = kv_format(self._version.id, spec.kv_dtype or "bfloat16", spec.block_size)
        model_kv = KvFormat(kv.weights, kv.dtype, kv.block_size, (CacheGroup("full", *costs.KV_SHAPE),))
        limits = costs.limits(len(language.vocabulary()), spec.step_tokens)
        kv_blocks = self._take_memory(held, model_kv, limits.max_running * limits.context_tokens)
        await self._load(api)

        address = (spec.host, port_number)
        chunk_bytes = staging_bytes(kv, kv.blocks_for(_CHUNK_TOKENS) * kv.block_bytes)
        port = Port(chunk_bytes, model_kv.block_bytes, around.suffers)
        byte_scale = model_kv.block_bytes // kv.block_bytes
        lower = simulated_tiers(kv.block_bytes, byte_scale, kv_blocks, around.fabric.slowdown)
        self._disk = next(
            each for each in lower.tiers if isinstance(each, SimulatedTier) and each.name is TierName.DISK
        )
        config = ServiceConfig(spec.id, spec.model, self._version.id, kv, kv_blocks, limits, address, chunk_bytes)
        service = self._service = _ScaledService(
            replace(config, compiler=language.compiler(), speculation=_speculation(spec)),
            Duty(spec.role, spec.availability),
            SimulatedExecutor(kv, kv_blocks, self.gpu, self._step_s, self._hangs),
            PeerSource(lambda: SimulatedLane(around.fabric, port)),
            lower,
        )
        service.byte_scale = byte_scale
        service.tiers.set_budget(spec.kv_budget)
        held.enter_context(around.fabric.holding(address, port, service))
        facts = {
            "device": self.gpu.device,
            "device_name": self.gpu.kind.name,
            "kernels": "simulated",
            "transport": "simulated",
            "wire": "simulated",
            "weight_bytes": self._version.weight_bytes,
        }
        log.info("serving on %s, which is simulated, with %d KV blocks", self.gpu.device, kv_blocks)
        api.start_serving(
            Loaded(service, language.text_files(), facts, lambda: {"device_free_bytes": self.gpu.free_bytes()})
        )
        await service.run()

    def _take_memory(self, held: ExitStack, model_kv: KvFormat, wanted_tokens: int) -> int:
        """Returns the size of the KV pool in blocks, by the real worker's rule."""
        if self.gpu.lost:
            raise StokerError(GPU_FAILURE)
        fixed_bytes = self._version.weight_bytes + costs.RUNTIME_BYTES
        free_bytes = self.gpu.free_bytes()
        if fixed_bytes > free_bytes:
            raise StokerError(f"the model does not fit in {free_bytes / 2**30:.1f} GiB of {self.gpu.device}")
        room_bytes = int(free_bytes * memory_plan.GPU_USABLE_SHARE) - fixed_bytes
        kv_blocks = memory_plan.kv_blocks(model_kv, room_bytes, self._spec.kv_device_bytes, wanted_tokens)
        held.enter_context(self.gpu.holding(self.pid, fixed_bytes + kv_blocks * model_kv.block_bytes))
        return kv_blocks

    async def _load(self, api: WorkerApi) -> None:
        slowdown = self._around.fabric.slowdown
        await take_time("loading", self._version.weight_bytes, costs.LOAD_S * slowdown, api.show_progress)
        if self._defect in (Defect.MISSING, Defect.CORRUPT):
            raise StokerError(f"{self._spec.source} is {self._defect} (simulated)")
        api.show_progress(Progress("warming up"))
        await asyncio.sleep(costs.WARM_UP_S * slowdown)
        if self._around.suffers(FaultKind.CRASH_LOOP):
            raise StokerError("CUDA error: unspecified launch failure (simulated)")
        if self._defect is Defect.NAN:
            raise StokerError("the probe failed: these weights give NaN or infinite logits")

    def _step_s(self, shape: StepShape) -> float:
        self._steps += 1
        if self._defect is Defect.CRASH and self._steps > _STEPS_BEFORE_A_CRASH:
            raise StokerError("CUDA error: an illegal memory access was encountered (simulated)")
        slow = self._defect is Defect.SLOW or self._around.suffers(FaultKind.SLOW)
        factor = (SLOW_STEP_FACTOR if slow else 1) * (THROTTLED_STEP_FACTOR if self.gpu.overheated else 1)
        return self._cost.step_s(shape) * factor

    def _hangs(self) -> bool:
        if self.stalled:
            self._hung_at = "Its step (most recent call last):\n" + "".join(traceback.format_stack(limit=4)[:-1])
        return self.stalled


class _ScaledService(WorkerService):
    """Reports the bytes that the simulated model's KV would take, not the few that stand in for them."""

    byte_scale = 1
    has_leaked = False

    def leak(self) -> None:
        self.has_leaked = True
        for pool in self._cache.pools:
            pool.allocate(int(LEAKED_SHARE * pool.available))

    def report(self) -> WorkerReport:
        report = super().report()
        scale_bytes(report.kv, self.byte_scale)
        return report

    async def trim(self, trim: Trim) -> None:
        await super().trim(Trim({tier: size // self.byte_scale for tier, size in trim.keep_bytes.items()}))


def _speculation(spec: WorkerSpec) -> Speculation | None:
    """The real lookup and tuner. The fleet file allows no other proposer here."""
    order = AUTO if spec.speculate_tokens is UNSET else spec.speculate_tokens
    return Speculation(NgramLookup(), order, len(language.vocabulary())) if spec.speculate else None
