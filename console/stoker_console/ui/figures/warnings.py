"""Everything that is wrong with a fleet right now."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from stoker_console.formatting import duration
from stoker_core.cache_report import TierName
from stoker_core.report import WorkerReport
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView, NodeView

_TIER_NAMES = tuple(TierName)  # walking the enum itself for each of a thousand workers is slow


@dataclass(frozen=True)
class FleetWarning:
    subject: str
    text: str
    severe: bool = False


def list_warnings(view: FleetView) -> list[FleetWarning]:
    """Severe ones first. Subjects that say the same thing share one entry."""
    subjects: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for node in view.nodes:
        for warning in _silence(node) if node.stale else reported_by(view, node):
            subjects[warning.text, warning.severe].append(warning.subject)
    warnings = [
        FleetWarning(names[0] if len(names) == 1 else f"{names[0]} +{len(names) - 1}", text, severe)
        for (text, severe), names in subjects.items()
    ]
    return sorted(warnings, key=lambda warning: not warning.severe)


def warnings_of(worker: WorkerStatus, node: NodeView) -> list[FleetWarning]:
    return list(_silence(node) if node.stale else _of_worker(worker))


def worker_warnings(report: WorkerReport) -> list[str]:
    """With those of its tiers, unless it repeats them itself."""
    tiers = {name: warning for name in _TIER_NAMES if (warning := getattr(report.kv.tiers, name).warning)}
    if not tiers:
        return report.warnings
    unsaid = [f"{name} tier: {each}" for name, each in tiers.items() if not any(each in w for w in report.warnings)]
    return [*report.warnings, *unsaid]


def _silence(node: NodeView) -> Iterator[FleetWarning]:
    if node.error is not None:
        since = "" if node.age_s is None else f" for {duration(node.age_s)}"
        yield FleetWarning(node.id, f"unreachable{since}: {node.error}", severe=True)
    elif node.age_s is not None:
        yield FleetWarning(node.id, f"silent for {duration(node.age_s)}")


def reported_by(view: FleetView, node: NodeView) -> Iterator[FleetWarning]:
    """For `stoker status` too."""
    if node.status and (gateway := node.status.gateway):
        name = f"gateway on {node.id}" if len(view.gateways) > 1 else "gateway"
        if gateway.state in (State.DOWN, State.STALLED):
            yield _failure(name, gateway.state, gateway.error)
        elif gateway.report:
            yield from (FleetWarning(name, text) for text in gateway.report.warnings)
    if node.status and (error := node.status.recorder.error):
        yield FleetWarning(node.id, f"history is not being recorded: {error}")
    leadership = node.status.leadership if node.status else None
    if leadership and leadership.store_error and view.acting_lead:  # else `lead_problem` says so, once
        yield FleetWarning(node.id, leadership.store_error)
    for worker in node.workers:
        yield from _of_worker(worker)
    for process in node.status.cluster_cache if node.status else ():
        if process.state in (State.DOWN, State.STALLED):
            yield _failure(f"{process.id} on {node.id}", process.state, process.error)
    for gpu in node.status.host.gpus if node.status else ():
        if gpu.error:
            yield FleetWarning(node.id, f"GPU {gpu.index}: {gpu.error}", severe=True)


def _of_worker(worker: WorkerStatus) -> Iterator[FleetWarning]:
    if worker.state in (State.DOWN, State.STALLED):
        yield _failure(worker.id, worker.state, worker.error)
    elif worker.error:
        yield FleetWarning(worker.id, worker.error, severe=True)
    elif worker.report and (texts := worker_warnings(worker.report)):
        yield from (FleetWarning(worker.id, text) for text in texts)
    if worker.replacement and worker.replacement.error:
        yield FleetWarning(worker.id, f"its replacement failed: {worker.replacement.error}")


def _failure(subject: str, state: State, error: str | None) -> FleetWarning:
    return FleetWarning(subject, f"{state}: {error}" if error else str(state), severe=True)
