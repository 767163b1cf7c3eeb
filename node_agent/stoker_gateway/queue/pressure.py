"""Reads each worker's load and GPU utilisation out of its agent's status."""

from collections.abc import Iterable

from stoker_fleet.state import NodeStatus, WorkerStatus
from stoker_gateway.routing.headroom import Pressure

_IDLE_SHARE = 0.02


def pressures(statuses: Iterable[NodeStatus]) -> dict[str, Pressure]:
    """By worker."""
    return {worker.id: _pressure(worker, status) for status in statuses for worker in status.workers}


def _pressure(worker: WorkerStatus, node: NodeStatus) -> Pressure:
    if (report := worker.report) is None:
        return Pressure()
    own_gpus = (gpu.utilisation_percent for gpu in node.host.gpus if gpu.workers == [worker.id])  # not shared
    gpu_share = max((percent / 100 for percent in own_gpus if percent is not None), default=None)
    utilisation = foreign = 0.0
    if rates := worker.rates:
        utilisation = rates.foreground_share if gpu_share is None else max(0.0, gpu_share - rates.background_share)
        # The two figures cover different seconds, so they are compared only while the worker has been idle.
        foreign = 0.0 if report.running or rates.busy_share > _IDLE_SHARE else gpu_share or 0.0
    background = report.background
    return Pressure(
        running=report.running - background.running,
        queued=report.queued - background.queued,
        kv_share=(report.kv.held_blocks - background.held_blocks) / max(1, report.kv.total_blocks),
        utilisation=utilisation,
        foreign_utilisation=foreign,
        gateways=report.gateways,
    )
