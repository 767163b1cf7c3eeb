"""The rule for a canary that the lead has found wanting."""

from collections.abc import Callable, Iterator

from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.diagnosis.words import duration
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.operation import CanarySide, Operation, OperationState, Probe, Reload
from stoker_fleet.preview import command

_JUST_ENDED_S = 5.0  # the lead may undo a rollout between two looks


def bad_canaries(scene: Scene) -> Iterator[Finding]:
    operations = scene.lead.operations if scene.lead else []
    last_reloads = {each.change.model: each for each in operations if isinstance(each.change, Reload)}
    for operation in last_reloads.values():
        change = operation.change
        if not (operation.canary_fault and isinstance(change, Reload) and len(operation.canary) == 2):
            continue
        old, new = operation.canary
        workers = [w.id for w in scene.workers.values() if (w.model, w.version) == (change.model, new.version)]
        status = scene.model_status(change.model)
        still_served = status is not None and status.candidate is not None and status.candidate.id == new.version
        if operation.ended_at is not None and scene.now - operation.ended_at > _JUST_ENDED_S and not still_served:
            continue
        remedy = Remedy(f"None is needed: version {old.version} is being put back", command("operations", operation.id))
        needs_a_person = still_served and operation.state is not OperationState.UNDOING
        if needs_a_person:
            text = f"Roll {change.model} back to version {old.version}, which is still warm"
            remedy = remedies.roll_back(scene, text, change.model, new.version)
        elif operation.cancelled_by and not scene.is_open(IncidentKind.BAD_CANARY, change.model):
            continue
        yield Finding(
            kind=IncidentKind.BAD_CANARY,
            scope=change.model,
            severity=Severity.CRITICAL if needs_a_person else Severity.WARNING,
            summary=f"Bad canary of {change.model}: {operation.canary_fault}",
            cause=f"Version {new.version}, from {change.source}",
            remedy=remedy,
            evidence=[_progress(scene, operation, change), *_side_by_side(old, new)],
            workers=workers,
            opens_after_s=0.0,
        )


def _progress(scene: Scene, operation: Operation, change: Reload) -> str:
    lasted_s = max(1.0, (operation.ended_at or scene.now) - operation.started_at)
    return f"Operation {operation.id}: canary at {change.canary_share or 0:.0%} for {duration(lasted_s)}"


def _side_by_side(old: CanarySide, new: CanarySide) -> Iterator[str]:
    def row(name: str, before: float | None, after: float | None, word: Callable[[float], str]) -> str:
        return f"{name}: old {'n/a' if before is None else word(before)}, new {'n/a' if after is None else word(after)}"

    yield row("Answers", old.completed, new.completed, "{:,}".format)
    yield row("Failures", old.failed, new.failed, "{:,}".format)
    yield row("Length cut-offs", old.cut_short_share, new.cut_short_share, "{:.0%}".format)
    yield row("Tool calls that did not parse", old.malformed_share, new.malformed_share, "{:.0%}".format)
    yield row("p90 TTFT", old.ttft_p90_s, new.ttft_p90_s, duration)
    yield row("p90 inter-token latency", old.inter_token_p90_s, new.inter_token_p90_s, duration)
    yield f"The probe: old {_outcome(old.probe)}, new {_outcome(new.probe)}"


def _outcome(probe: Probe | None) -> str:
    if probe is None:
        return "n/a"
    return f"failed ({probe.error})" if probe.error else "ended by itself" if probe.ended else "cut off"
