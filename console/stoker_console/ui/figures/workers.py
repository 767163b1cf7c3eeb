"""Workers with the age of what is known of them, and their sums by pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker_core.external import Figure
from stoker_core.protocol import Role
from stoker_core.report import WorkerReport
from stoker_fleet import known
from stoker_fleet.state import Replacement, State, WorkerRates, WorkerStatus
from stoker_fleet.view import FleetView, NodeView

_SILENT_STATES = (State.LOADING, State.DOWN)
_FAILING_STATES = (State.STALLED, State.DOWN)
_STATES_WORST_FIRST = (*_FAILING_STATES, State.LOADING, State.DRAINING, State.CORDONED, State.READY)
_CROWDED_SHARE = 0.75


@dataclass(slots=True)
class Worker:
    status: WorkerStatus
    node: NodeView
    reporting: bool = field(init=False)  # whether its figures describe the present
    ready: bool = field(init=False)
    failing: bool = field(init=False)
    report: WorkerReport | None = field(init=False)
    rates: WorkerRates | None = field(init=False)

    def __post_init__(self) -> None:
        status, live = self.status, not self.node.stale
        self.reporting = live and status.state not in _SILENT_STATES
        self.ready = live and status.state is State.READY
        self.failing = live and status.state in _FAILING_STATES
        self.report, self.rates = (status.report, status.rates) if self.reporting else (None, None)

    @property
    def native_rates(self) -> WorkerRates | None:
        """For what only our own engine measures."""
        return None if self.status.external else self.rates

    @property
    def busy_share(self) -> float | None:
        return rates.busy_share if (rates := self.native_rates) else None

    @property
    def prompt_tokens_per_s(self) -> float | None:
        rates = self.rates
        return rates.prefill_tokens_per_s if rates and self._knows(Figure.PROMPT_TOKENS) else None

    @property
    def output_tokens_per_s(self) -> float | None:
        rates = self.rates
        return rates.output_tokens_per_s if rates and self._knows(Figure.GENERATED_TOKENS) else None

    @property
    def tokens_per_s(self) -> float | None:
        """Prompt tokens computed plus tokens generated, since a worker of any role may do both."""
        prompt, output = self.prompt_tokens_per_s, self.output_tokens_per_s
        return None if prompt is None or output is None else prompt + output

    def _knows(self, figure: Figure) -> bool:
        return not self.status.external or known.knows(self.report, figure)

    @property
    def identity(self) -> tuple[str, int]:
        return self.status.id, self.status.incarnation

    @property
    def incoming(self) -> Replacement | None:
        """The process that is on its way to take over."""
        replacement = self.status.replacement
        return replacement if replacement and not replacement.error and not self.node.stale else None


@dataclass(frozen=True)
class KvShares:
    held: float
    reusable: float

    @property
    def crowded(self) -> bool:
        return self.held >= _CROWDED_SHARE


@dataclass(frozen=True)
class Pool:
    """Sums over the members that report each figure; None when none does."""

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


def searched_words(worker: Worker) -> str:
    status = worker.status
    state = "stale" if worker.node.stale else status.state
    flags = {"halted": status.halted, "retiring": status.retiring, "cordoned": status.cordoned}
    words = (status.id, status.node, status.model, status.version, status.role, state, status.pin, status.error)
    server = (known.engine_words(status), known.server_url(status))
    return " ".join(filter(None, (*words, *server, *(flag for flag, is_set in flags.items() if is_set))))


def _most_first(figure: Callable[[Worker], float | None]) -> Callable[[Worker], float]:
    """Unknown comes last."""
    return lambda worker: 1.0 if (amount := figure(worker)) is None else -amount


SORTS: dict[str, Callable[[Worker], Any]] = {
    "busy": _most_first(lambda worker: worker.busy_share),
    "queue": _most_first(lambda worker: known.queued(worker.report)),
    "KV": _most_first(lambda worker: known.kv_share(worker.report)),
    "tok/s": _most_first(lambda worker: worker.tokens_per_s),
    "restarts": _most_first(lambda worker: worker.status.restarts),
    "state": lambda worker: (worker.ready, _STATES_WORST_FIRST.index(worker.status.state)),
    "role": lambda worker: list(Role).index(worker.status.role),
}


def kv_shares(reports: Sequence[WorkerReport]) -> KvShares | None:
    """Other engines give a share and often no size, so where there is one, each worker counts alike."""
    if any(report.external for report in reports):
        shares = [share for report in reports if (share := known.kv_share(report)) is not None]
        return KvShares(sum(shares) / len(shares), 0.0) if shares else None
    pools = [report.kv for report in reports]
    total_blocks = sum(kv.total_blocks for kv in pools)
    if not total_blocks:
        return None
    held_blocks, reusable_blocks = sum(kv.held_blocks for kv in pools), sum(kv.reusable_blocks for kv in pools)
    return KvShares(held_blocks / total_blocks, reusable_blocks / total_blocks)


def sum_pool(workers: Sequence[Worker], role: Role) -> Pool:
    members = [worker for worker in workers if worker.status.role is role]
    reports = [report for worker in members if (report := worker.report)]
    rates = [rate for worker in members if (rate := worker.native_rates)]
    return Pool(
        role=role,
        size=len(members),
        ready=sum(worker.ready for worker in members),
        stale=sum(worker.node.stale for worker in members),
        busy_share=sum(rate.busy_share for rate in rates) / len(rates) if rates else None,
        running=known.total(map(known.running, reports)),
        queued=known.total(map(known.queued, reports)),
        tokens_per_s=known.total(worker.tokens_per_s for worker in members),
        kv=kv_shares(reports),
    )


def kv_flow_bytes_per_s(workers: Sequence[Worker]) -> float | None:
    """Counted where it arrives, so that no byte counts twice."""
    rates = [rate for worker in workers if (rate := worker.native_rates)]
    return sum(rate.received_bytes_per_s for rate in rates) if rates else None
