"""The rule for GPUs: one finding for a node, however many of its cards and workers are hit."""

from collections.abc import Iterator

from stoker_core.words import counted, named
from stoker_fleet.action import Verb
from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.gpu import GpuStatus, Recovery
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.state import NodeStatus, WorkerStatus

_GRAVE = (Recovery.CHECK_NVLINK, Recovery.RESET_GPU, Recovery.RESTART_HOST)
_AILING_S = 15.0  # heat and a slow driver come and go, and an agent restarts a worker by itself
_MOST_XIDS = 3


def gpu_faults(scene: Scene) -> Iterator[Finding]:
    # Agents that share a host all see its GPUs. A card is the business of the one that uses it, or else of the first.
    owners: dict[tuple[str, str], tuple[NodeStatus, GpuStatus]] = {}
    for node in scene.nodes.values():
        for gpu in node.host.gpus:
            if gpu.recovery is not Recovery.NONE or gpu.slowed or gpu.error:
                card = (node.host.hostname, gpu.key)
                if card not in owners or (gpu.workers and not owners[card][1].workers):
                    owners[card] = node, gpu
    faulty: dict[str, list[GpuStatus]] = {}
    for node, gpu in owners.values():
        faulty.setdefault(node.id, []).append(gpu)
    for node_id, gpus in faulty.items():
        yield _finding(scene, scene.nodes[node_id], sorted(gpus, key=lambda gpu: gpu.recovery.rank, reverse=True))


def _finding(scene: Scene, node: NodeStatus, gpus: list[GpuStatus]) -> Finding:
    worst = gpus[0]
    placed = {worker_id for gpu in gpus for worker_id in gpu.workers}
    workers = [worker for worker in node.workers if worker.id in placed or worker.halted]
    halted = [worker.id for worker in workers if worker.halted]
    evidence = [line for gpu in gpus[:2] for line in _evidence(gpu)]
    evidence += [f"Also faulty: {named([f'GPU {gpu.index}' for gpu in gpus[2:]])}"] if gpus[2:] else []
    evidence.append(f"Affected workers: {named([worker.id for worker in workers]) or 'none'}")
    evidence += [f"Restarts are already halted: {named(halted)}"] if halted else []
    where = f"GPU {worst.index} of {node.id}" + (f" and {counted(len(gpus) - 1, 'other')}" if gpus[1:] else "")
    code, cause = _trouble(worst)
    return Finding(
        kind=IncidentKind.GPU_FAULT,
        scope=node.id,
        subject=node.id,
        severity=Severity.CRITICAL if worst.recovery in _GRAVE and workers else Severity.WARNING,
        summary=f"{code} on {where}" + (f": {worst.recovery}" if worst.recovery in _GRAVE else ""),
        cause=cause,
        remedy=_remedy(node, worst, workers),
        evidence=evidence,
        workers=[worker.id for worker in workers],
        opens_after_s=0.0 if worst.recovery in (Recovery.UNKNOWN, *_GRAVE) else _AILING_S,
    )


def _trouble(gpu: GpuStatus) -> tuple[str, str]:
    """In a word or two, and in full."""
    if gpu.recovery is not Recovery.NONE:
        fault = gpu.fault or gpu.error or "the driver asks for a recovery"
        xid = next((xid for xid in reversed(gpu.xids) if xid.recovery is gpu.recovery), None)
        return f"Xid {xid.code}" if xid else "Fault", f"GPU {gpu.index}: {fault}"
    if gpu.error:
        return "Driver error", f"The driver cannot read GPU {gpu.index}: {gpu.error}"
    return "Throttling", f"The clocks of GPU {gpu.index} are held down: {', '.join(gpu.throttled_by or ['n/a'])}"


def _evidence(gpu: GpuStatus) -> Iterator[str]:
    yield f"GPU {gpu.index}: {gpu.name or 'n/a'}, UUID {gpu.uuid or 'n/a'}"
    yield from dict.fromkeys(f"Xid {xid.code}: {xid.meaning}" for xid in gpu.xids[-_MOST_XIDS:])
    if gpu.error:
        yield f"The driver says: {gpu.error}"
    if gpu.ecc_uncorrected:
        yield f"{counted(gpu.ecc_uncorrected, 'uncorrected ECC error')} since the driver loaded"
    if gpu.remap_failed or gpu.remap_pending:
        yield "A row remap has failed" if gpu.remap_failed else "A row remap waits for a reset"
    if gpu.nvlinks and gpu.nvlinks_up is not None and gpu.nvlinks_up < gpu.nvlinks:
        yield f"{gpu.nvlinks_up} of {gpu.nvlinks} NVLinks are up"
    if gpu.slowed and gpu.temperature_c is not None:
        yield f"It is throttled, at {gpu.temperature_c} °C"


def _remedy(node: NodeStatus, gpu: GpuStatus, workers: list[WorkerStatus]) -> Remedy:
    repair = gpu.recovery.value if gpu.recovery in _GRAVE else "have the GPU and its cooling looked at"
    if gpu.recovery is Recovery.RESTART_WORKER and workers:
        return remedies.on_process(f"Restart {workers[0].id}", Verb.RESTART, workers[0])
    whole_node = gpu.recovery is Recovery.RESTART_HOST or len(workers) > 1
    if all(worker.drained for worker in (node.workers if whole_node else workers)):
        return Remedy(f"Nothing is left to drain: {repair}, then uncordon {node.id}")
    if whole_node:
        return remedies.on_node(f"Drain {node.id}, then {repair}", Verb.DRAIN, node.id)
    return remedies.on_worker(f"Drain {workers[0].id}, then {repair}", Verb.DRAIN, workers[0])
