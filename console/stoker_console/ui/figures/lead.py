"""What the lead is doing, and whether it is there to do it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from stoker_core.protocol import Role
from stoker_core.words import counted
from stoker_fleet.operation import Advice, ModelStatus, Operation, Rebalance, Scale, Step, StepState
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView


class Split(NamedTuple):
    prefill: int
    decode: int
    mixed: int

    def __str__(self) -> str:
        return " + ".join(f"{size}{letter}" for size, letter in zip(self, "PDM", strict=True) if size) or "none"


def split_of(view: FleetView, model: str) -> Split:
    return _split(worker for worker in view.workers if worker.model == model)


def ready_split_of(view: FleetView, model: str) -> Split:
    """A rebalance shares out the ready workers only."""
    return _split(worker for worker in view.workers if worker.model == model and worker.state is State.READY)


def _split(workers: Iterable[WorkerStatus]) -> Split:
    roles = Counter(worker.role for worker in workers if not worker.retiring)
    return Split(roles[Role.PREFILL], roles[Role.DECODE], roles[Role.MIXED])


def model_names(view: FleetView) -> list[str]:
    """The lead also knows those that have no worker."""
    known = [model.name for model in view.lead.models] if view.lead else []
    return list(dict.fromkeys([*known, *(worker.model for worker in view.workers)]))


def model_status(view: FleetView, model: str) -> ModelStatus:
    """With no versions, if the lead has not told of it."""
    known = view.lead.models if view.lead else []
    return next((each for each in known if each.name == model), ModelStatus(model, None))


def canary_share(view: FleetView, model: str) -> float | None:
    releases = (each for node in view.nodes if node.status for each in node.status.releases if each.model == model)
    latest = max(releases, key=lambda release: release.serial, default=None)
    return latest.canary_share if latest and latest.candidate else None


def is_simulated(view: FleetView) -> bool:
    return any(node.status.host.simulated for node in view.nodes if node.status)


def lead_problem(view: FleetView) -> str | None:
    """Why operations cannot start or go on. None also while the first connection is being made."""
    if view.leaderships and not view.acting_lead and all(each.store_error for each in view.leaderships):
        return f"Nobody leads: {view.leaderships[0].store_error}"
    node = next((node for node in view.nodes if node.id == view.lead_id), None)
    if node is None or (node.status is None and node.error is None):
        return None
    if node.stale:
        return f"The lead ({node.id}) is down: {node.error or 'it is silent'}"
    if node.status and node.status.leadership and not node.status.leadership.acting:
        return "Nobody leads: an election is under way"
    lead = node.status.lead if node.status else None
    if lead is None:
        return f"The lead ({node.id}) is not leading yet"
    return f"The lead ({node.id}) runs no operations: {lead.error}" if lead.error else None


def operations_of(view: FleetView) -> list[Operation]:
    return view.lead.operations if view.lead else []


def running_operations(view: FleetView) -> list[Operation]:
    return [operation for operation in operations_of(view) if operation.ended_at is None]


def advice_of(view: FleetView) -> list[Advice]:
    """None from a lead that is down, and none for a model that an operation holds."""
    if view.lead is None or lead_problem(view):
        return []
    busy = {model for operation in running_operations(view) for model in operation.models}
    return [model.advice for model in view.lead.models if model.advice and model.name not in busy]


def advised(view: FleetView, change: Rebalance | Scale) -> str:
    """Such as "4P + 4D → 2P + 6D"."""
    if isinstance(change, Rebalance):
        now = ready_split_of(view, change.model)
        move = f"{now} → {Split(change.prefill, change.decode, max(0, sum(now) - change.prefill - change.decode))}"
    else:
        move = f"{sum(split_of(view, change.model))} → {counted(change.workers, 'worker')}"
    return f"{move} for {change.model}" if len(model_names(view)) > 1 else move


def finished_steps(operation: Operation) -> int:
    return sum(step.state not in (StepState.WAITING, StepState.RUNNING) for step in operation.steps)


def steps_words(operation: Operation) -> str:
    return f"{finished_steps(operation)} of {counted(len(operation.steps), 'step')}"


def current_step(operation: Operation) -> Step | None:
    return next((step for step in operation.steps if step.state is StepState.RUNNING), None)


def elapsed_s(operation: Operation, now: float) -> float:
    return operation.ended_at - operation.started_at if operation.ended_at else int(now - operation.started_at)


def longest_phases_s(operation: Operation) -> dict[str, float]:
    longest: dict[str, float] = {}
    for step in operation.steps:
        for phase, seconds in step.phases_s.items():
            longest[phase] = max(seconds, longest.get(phase, 0.0))
    return longest
