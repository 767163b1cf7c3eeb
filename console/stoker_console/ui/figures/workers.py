"""Workers with the age of what is known of them, and their sums by pool."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker_core.cache_report import KvReport
from stoker_core.protocol import Role
from stoker_core.report import WorkerReport
from stoker_fleet.state import Replacement, State, WorkerRates, WorkerStatus
from stoker_fleet.view import FleetView, NodeView


@dataclass(frozen=True)
class Worker:
    status: WorkerStatus
    node: NodeView

    @property
    def reporting(self) -> bool:
        """Whether its figures describe the present."""
        return not self.node.stale and self.status.state not in (State.LOADING, State.DOWN)

    @property
    def ready(self) -> bool:
        return not self.node.stale and self.status.state is State.READY

    @property
    def report(self) -> WorkerReport | None:
        return self.status.report if self.reporting else None

    @property
    def incoming(self) -> Replacement | None:
        """The process that is on its way to take over."""
        replacement = self.status.replacement
        return replacement if replacement and not replacement.error and not self.node.stale else None

    @property
    def rates(self) -> WorkerRates | None:
        return self.status.rates if self.reporting else None


@dataclass(frozen=True)
class KvShares:
    held: float
    reusable: float


@dataclass(frozen=True)
class Pool:
    """Sums over the members that are reporting; None when none is."""

    role: Role
    size: int
    ready: int
    stale: int
    busy_share: float | None
    running: int | None
    queued: int | None
    tokens_per_s: float | None
    kv: KvShares | None


def list_workers(view: FleetView) -> list[Worker]:
    """In the fleet's own order, which no change of role or load disturbs."""
    return [Worker(status, node) for node in view.nodes for status in node.workers]


def tokens_per_s(rates: WorkerRates) -> float:
    """Prompt tokens computed plus tokens generated, since a worker of any role may do both."""
    return rates.prefill_tokens_per_s + rates.output_tokens_per_s


def kv_shares(reports: Sequence[KvReport]) -> KvShares | None:
    total_blocks = sum(kv.total_blocks for kv in reports)
    if not total_blocks:
        return None
    held_blocks, reusable_blocks = sum(kv.held_blocks for kv in reports), sum(kv.reusable_blocks for kv in reports)
    return KvShares(held_blocks / total_blocks, reusable_blocks / total_blocks)


def sum_pool(workers: Sequence[Worker], role: Role) -> Pool:
    members = [worker for worker in workers if worker.status.role is role]
    reports = [report for worker in members if (report := worker.report)]
    rates = [rate for worker in members if (rate := worker.rates)]
    return Pool(
        role=role,
        size=len(members),
        ready=sum(worker.ready for worker in members),
        stale=sum(worker.node.stale for worker in members),
        busy_share=sum(rate.busy_share for rate in rates) / len(rates) if rates else None,
        running=sum(report.running for report in reports) if reports else None,
        queued=sum(report.queued for report in reports) if reports else None,
        tokens_per_s=sum(map(tokens_per_s, rates)) if rates else None,
        kv=kv_shares([report.kv for report in reports]),
    )


def kv_flow_bytes_per_s(workers: Sequence[Worker]) -> float | None:
    """Counted where it arrives, so that no byte counts twice."""
    rates = [rate for worker in workers if (rate := worker.rates)]
    return sum(rate.received_bytes_per_s for rate in rates) if rates else None
