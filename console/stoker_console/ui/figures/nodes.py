"""What a node's memory holds, and what is wrong with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker_fleet.gpu import GpuStatus, Recovery
from stoker_fleet.state import SERVING_STATES, State, WorkerStatus
from stoker_fleet.view import NodeView


@dataclass(frozen=True)
class MemorySplit:
    weights_bytes: int
    kv_bytes: int
    overhead_bytes: int  # activations, the runtime, the driver, and other programs


@dataclass(frozen=True)
class Trouble:
    brief: str
    full: str
    severe: bool


def gpus_of(node: NodeView) -> list[GpuStatus]:
    return node.status.host.gpus if node.status else []


def workers_on(node: NodeView, gpu: GpuStatus) -> list[WorkerStatus]:
    return [worker for worker in node.workers if worker.id in gpu.workers]


def gpu_memory(gpu: GpuStatus, workers: Sequence[WorkerStatus]) -> MemorySplit | None:
    """A GPU's KV pool is taken whole, however little of it is in use."""
    if gpu.memory_used_bytes is None:
        return None
    reports = [worker.report for worker in workers if worker.report]
    parts = [(each.weight_bytes, each.kv.tiers.device.capacity_bytes) for each in reports if not each.ranks]
    for report in reports:  # its ranks on this host come first
        parts += [(rank.weight_bytes, rank.kv_bytes) for rank in report.ranks if rank.device == gpu.device][:1]
    return _split(gpu.memory_used_bytes, sum(weights for weights, _ in parts), sum(kv for _, kv in parts))


def worker_memory(worker: WorkerStatus) -> MemorySplit | None:
    """Of its RAM, where KV takes a page only once it is written."""
    if worker.memory_bytes is None or worker.external:
        return None
    if (report := worker.report) is None:
        return MemorySplit(0, 0, worker.memory_bytes)
    tiers, on_cpu = report.kv.tiers, report.device == "cpu"
    kv_bytes = tiers.host.used_bytes + (tiers.device.used_bytes if on_cpu else 0)
    return _split(worker.memory_bytes, report.weight_bytes if on_cpu else 0, kv_bytes)


def _split(used_bytes: int, weights_bytes: int, kv_bytes: int) -> MemorySplit:
    """The parts come from the workers and the whole from the system, at different moments."""
    weights_bytes = min(weights_bytes, used_bytes)
    kv_bytes = min(kv_bytes, used_bytes - weights_bytes)
    return MemorySplit(weights_bytes, kv_bytes, used_bytes - weights_bytes - kv_bytes)


def gpu_trouble(gpu: GpuStatus) -> Trouble | None:
    """The worst, if there are several."""
    if gpu.recovery is not Recovery.NONE:
        fault = gpu.fault or gpu.error or "a fault"
        advice = "look it up in NVIDIA's Xid catalog" if gpu.recovery is Recovery.UNKNOWN else gpu.recovery
        return Trouble(fault.partition(",")[0], f"{fault}: {advice}", gpu.recovery.needs_a_person)
    if gpu.error:
        return Trouble(gpu.error, gpu.error, True)
    if gpu.slowed:
        reasons = ", ".join(reason for reason in gpu.throttled_by or () if reason != "idle")
        return Trouble("throttled", f"throttled: {reasons}", False)
    if gpu.nvlinks and gpu.nvlinks_up is not None and gpu.nvlinks_up < gpu.nvlinks:
        return Trouble("link down", f"{gpu.nvlinks - gpu.nvlinks_up} of {gpu.nvlinks} NVLinks down", False)
    if gpu.ecc_uncorrected:
        return Trouble("ECC", f"uncorrected ECC errors since the driver loaded: {gpu.ecc_uncorrected:,}", False)
    return None


def node_troubles(node: NodeView) -> list[Trouble]:
    """Worst first."""
    found = [Trouble("no answer", f"Its agent does not answer: {node.error}", True)] if node.error else []
    for gpu in gpus_of(node):
        if trouble := gpu_trouble(gpu):
            name = f"GPU {gpu.index}"
            found.append(Trouble(f"{name} {trouble.brief}", f"{name}: {trouble.full}", trouble.severe))
    for worker in node.workers if node.status else ():
        if worker.state in (State.DOWN, State.STALLED) and not worker.halted:
            brief = f"{worker.id} {worker.state}"
            found.append(Trouble(brief, f"{brief}: {worker.error}" if worker.error else brief, True))
    return sorted(found, key=lambda trouble: not trouble.severe)


def node_state(node: NodeView) -> str:
    if node.stale:
        return "lost" if node.error else "stale" if node.status else "unknown"
    if node.status and node.status.cordoned:
        return "draining" if any(worker.state is State.DRAINING for worker in node.workers) else "cordoned"
    return "degraded" if any(trouble.severe for trouble in node_troubles(node)) else "ready"


def serving_count(node: NodeView) -> int:
    return sum(worker.state in SERVING_STATES for worker in node.workers)


def cpu_share(node: NodeView) -> float | None:
    percent = node.status.host.cpu_percent if node.status else None
    return None if percent is None else percent / 100


def ram_share(node: NodeView) -> float | None:
    host = node.status.host if node.status else None
    return host.memory_used_bytes / host.memory_total_bytes if host and host.memory_total_bytes else None


def known(node: NodeView, figure: Callable[[GpuStatus], float | None]) -> list[float]:
    """Of each of its GPUs that has that figure."""
    return [value for gpu in gpus_of(node) if (value := figure(gpu)) is not None]


def searched_words(node: NodeView) -> str:
    gpus = [word for gpu in gpus_of(node) for word in (gpu.name, gpu.uuid) if word]
    troubles = [trouble.full for trouble in node_troubles(node)]
    hostname = node.status.host.hostname if node.status else ""
    return " ".join([node.id, hostname, node_state(node), *(worker.id for worker in node.workers), *gpus, *troubles])


SORTS: dict[str, Callable[[NodeView], object]] = {
    "trouble": lambda node: sorted(not trouble.severe for trouble in node_troubles(node))[:1] or [2],
    "CPU": lambda node: -round(cpu_share(node) or 0.0, 1),  # in coarse steps, so that rows do not dance
    "RAM": lambda node: -round(ram_share(node) or 0.0, 1),
    "heat": lambda node: -(max(known(node, lambda gpu: gpu.temperature_c), default=0) // 5),
    "power": lambda node: -(sum(known(node, lambda gpu: gpu.power_w)) // 250),
}
