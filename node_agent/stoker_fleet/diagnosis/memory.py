"""What the rules keep of earlier views: a few figures for each worker, node and model."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_core.report import WorkerReport
from stoker_fleet.state import SERVING_STATES, NodeStatus, State, WorkerStatus
from stoker_fleet.view import FleetView, NodeView

CRASHES_IN_A_LOOP = 3
WORK_KEPT_S = 300.0
_MAX_WORK_SAMPLES = 600
_LEAVING_S = 120.0  # a node that still answers this long after its farewell has not left after all


class Work(NamedTuple):
    """A model's, over some span."""

    prompt_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    active_s: float = 0.0


class Baseline(NamedTuple):
    """A figure as it was before it changed. It is kept, since the change soon seeps into any moving average."""

    value: float
    changed_at: float


@dataclass(slots=True)
class WorkerPast:
    last: WorkerStatus
    serving_since: float | None = None
    disturbed_at: float | None = None  # when it was last out of service, having been in it
    was_ready: bool = False
    crashed_at: deque[float] = field(default_factory=lambda: deque(maxlen=CRASHES_IN_A_LOOP))
    last_error: str | None = None


@dataclass(slots=True)
class NodePast:
    farewell_at: float | None = None  # it was told to stop
    left: bool = False
    gateway_out_since: float | None = None
    gateway_was_ready: bool = False
    gateway_error: str | None = None


class Memory:
    def __init__(self) -> None:
        self.started_at: float | None = None
        self.workers: dict[str, WorkerPast] = {}
        self.nodes: dict[str, NodePast] = {}
        self.ratios: dict[str, Baseline] = {}  # of input to output, by model
        self.hit_rate: Baseline | None = None
        self._work: dict[str, deque[tuple[float, Work]]] = {}
        self._at: float | None = None

    def note_farewell(self, node_id: str, now: float) -> None:
        self.nodes[node_id] = NodePast(farewell_at=now)

    def absorb(self, view: FleetView) -> None:
        now, span_s = view.at, max(0.0, view.at - (self._at or view.at))
        self.started_at, self._at = min(self.started_at or now, now), now
        done: dict[str, list[int]] = {}
        for node in view.nodes:
            if self._absorb_node(node, now):
                for worker in node.workers:
                    self._absorb_worker(worker, now, done.setdefault(worker.model, [0, 0, 0]))
        for model, (prompt_tokens, output_tokens, preemptions) in done.items():
            if prompt_tokens or output_tokens or preemptions:
                samples = self._work.setdefault(model, deque(maxlen=_MAX_WORK_SAMPLES))
                samples.append((now, Work(prompt_tokens, output_tokens, preemptions, span_s)))
        for gone in self.workers.keys() - {worker.id for node in view.nodes for worker in node.workers}:
            del self.workers[gone]

    def work(self, model: str, since: float, until: float) -> Work:
        parts = [work for at, work in self._work.get(model, ()) if since < at <= until]
        return Work(*map(sum, zip(*parts, strict=True)))

    def _absorb_node(self, node: NodeView, now: float) -> bool:
        """Whether what it says can be believed."""
        past = self.nodes.setdefault(node.id, NodePast())
        if node.stale or node.status is None:
            past.left = past.farewell_at is not None and (past.left or node.error is not None)
            return False
        if past.farewell_at is not None and (past.left or now - past.farewell_at > _LEAVING_S):
            past = self.nodes[node.id] = NodePast()
        _absorb_gateway(past, node.status, now)
        return past.farewell_at is None

    def _absorb_worker(self, worker: WorkerStatus, now: float, done: list[int]) -> None:
        if (past := self.workers.get(worker.id)) is None:
            past = self.workers[worker.id] = WorkerPast(worker)
            # Crashes from before this memory began count only if it has not recovered from them.
            crashes = 0 if worker.state in SERVING_STATES else worker.crashes
        else:
            crashes = worker.crashes - past.last.crashes
        last, past.last = past.last, worker
        if crashes > 0:
            past.crashed_at.extend([now] * min(crashes, CRASHES_IN_A_LOOP))
        past.last_error = worker.error or past.last_error
        same_process = (last.incarnation, last.pid) == (worker.incarnation, worker.pid)
        if worker.state not in SERVING_STATES:
            past.serving_since = None
        elif past.serving_since is None or not same_process:
            past.serving_since = now
        if past.was_ready and not (same_process and worker.state is State.READY):
            past.disturbed_at = now
        past.was_ready |= worker.state is State.READY
        if same_process and (before := last.report) and (after := worker.report):
            for index, (earlier, later) in enumerate(zip(_foreground(before), _foreground(after), strict=True)):
                done[index] += max(0, later - earlier)


def _foreground(report: WorkerReport) -> tuple[int, int, int]:
    """As in `Work`. A batch's shape is no shift in traffic, and its preemptions hurt nobody."""
    background = report.background
    return (
        report.kv.prompt_tokens - background.prompt_tokens,
        report.generated_tokens - background.generated_tokens,
        report.preemptions - background.preemptions,
    )


def _absorb_gateway(past: NodePast, status: NodeStatus, now: float) -> None:
    """One that keeps dying is `loading` for much of the time, as one that starts for the first time is."""
    gateway = status.gateway
    if gateway is None or gateway.state is State.READY:
        past.gateway_out_since, past.gateway_error, past.gateway_was_ready = None, None, gateway is not None
    elif past.gateway_was_ready or gateway.state is not State.LOADING:
        past.gateway_out_since = past.gateway_out_since or now
        past.gateway_error = gateway.error or past.gateway_error
