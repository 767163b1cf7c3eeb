"""Whether new weights fit beside a worker's old ones, or only in their place, and how long they will take to load."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stoker_agent.lead.placing import Target
from stoker_core.errors import StokerError
from stoker_core.memory_plan import GPU_USABLE_SHARE
from stoker_core.parallel.draft_needs import NO_DRAFT, DraftNeeds
from stoker_core.report import WorkerReport
from stoker_fleet.config import FleetConfig
from stoker_fleet.sizes import about_size
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView

_RUNTIME_BYTES = 2**30  # of a process, apart from its weights and its KV


class Drafted(NamedTuple):
    """The draft that workers hold, and the one that they will. One that is not known counts as none."""

    old: DraftNeeds | None = NO_DRAFT
    new: DraftNeeds | None = NO_DRAFT

    @property
    def known(self) -> tuple[DraftNeeds, DraftNeeds]:
        return self.old or NO_DRAFT, self.new or NO_DRAFT


UNDRAFTED = Drafted()


def fit(
    config: FleetConfig,
    view: FleetView,
    workers: Sequence[WorkerStatus],
    weight_bytes: int,
    *,
    swap: bool = False,
    drafted: Drafted = UNDRAFTED,
) -> list[Target]:
    """Raises `StokerError` if they cannot fit at all. One that has no figures, being down, has nothing to drain."""
    old_draft, new_draft = drafted.known
    weight_bytes += new_draft.fixed_bytes
    hosts = {node.id: node.status.host.hostname for node in view.nodes if node.status}
    fixed_pools = {worker.id for node in config.nodes for worker in node.workers if worker.kv_device is not None}
    sharers: dict[tuple[str, str | None], dict[str, WorkerReport]] = defaultdict(dict)
    for worker in workers:
        if worker.report and worker.report.device_free_bytes is not None:
            sharers[hosts[worker.node], worker.report.device][worker.id] = worker.report

    beside: set[str] = set()
    for (host, device), reports in sharers.items():
        free_bytes = min(report.device_free_bytes or 0 for report in reports.values())
        pools = {worker_id: report.kv.tiers.device.capacity_bytes for worker_id, report in reports.items()}
        if (
            not swap
            and len(reports) * (weight_bytes + _RUNTIME_BYTES) + sum(pools.values()) <= free_bytes * GPU_USABLE_SHARE
        ):
            beside |= reports.keys()
        room_bytes = free_bytes + sum(report.weight_bytes + old_draft.fixed_bytes for report in reports.values())
        room_bytes += sum(size for worker_id, size in pools.items() if worker_id not in fixed_pools)
        if len(reports) * weight_bytes > room_bytes:
            what = "the weights and their draft" if new_draft.fixed_bytes else "the weights"
            raise StokerError(
                f"{what} take {about_size(weight_bytes)}, and {device} of {host} has room for "
                f"{about_size(room_bytes // len(reports))} in place of {next(iter(reports))}'s"
            )
    return [Target(worker.id, worker.node, worker.id in beside, _is_broken(worker)) for worker in workers]


def _is_broken(worker: WorkerStatus) -> bool:
    return bool(worker.error) or (worker.state is State.LOADING and worker.crashes > 0)


def load_s(workers: Sequence[WorkerStatus], weight_bytes: int, drafted: Drafted = UNDRAFTED) -> float | None:
    """Of the slowest, from how each last started. None if none has."""
    old_draft, new_draft = drafted.known

    def predict(report: WorkerReport) -> float:
        phases_s = report.start_phases_s
        growth = (weight_bytes + new_draft.weight_bytes) / (report.weight_bytes + old_draft.weight_bytes)
        loading_s = phases_s.get("loading", 0.0) * growth
        return phases_s.get("starting", 0.0) + loading_s + phases_s.get("warming up", 0.0)

    return max(
        (predict(worker.report) for worker in workers if worker.report and worker.report.weight_bytes), default=None
    )
