"""The rule for traffic that no longer suits the split of the pools."""

from collections.abc import Iterator

from stoker_core.protocol import Role
from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.kv import held_share
from stoker_fleet.diagnosis.memory import WORK_KEPT_S, Baseline, Work
from stoker_fleet.diagnosis.scene import RECENT_S, Scene
from stoker_fleet.diagnosis.words import ratio
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.operation import AutopilotMode, Rebalance
from stoker_fleet.preview import command
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import Targets

_SHIFTED, _BACK = 4.0, 2.0  # times the earlier ratio, either way
_LEAST_ACTIVE_S = 4.0
_REMEMBERED_S = 600.0  # a queue may take a while to build
_IDLE_SHARE = 0.35
_ADVISED_S, _UNADVISED_S = 2.0, 20.0  # advice has been confirmed by the autopilot already


def traffic_shifts(scene: Scene) -> Iterator[Finding]:
    """A shift alone is no incident: someone must be hurt, and another split must help."""
    for model, pools in scene.native_pools.items():
        work = scene.recent_work(model)
        if (now := _ratio(work)) is None or (before := _ratio_before_shift(scene, model, now)) is None:
            continue
        if not (scene.missed_targets or scene.recent.rejected or work.preemptions):
            continue
        short, spare = (Role.DECODE, Role.PREFILL) if now < before else (Role.PREFILL, Role.DECODE)
        evidence = [_load(role, workers, work) for role in Role if (workers := pools.get(role))] + scene.missed_targets
        advice = scene.advice(model)
        if advice and isinstance(advice.change, Rebalance):
            old = f"{len(pools.get(Role.PREFILL, ()))}P{len(pools.get(Role.DECODE, ()))}D"
            text = f"Rebalance {old} to {advice.change.prefill}P{advice.change.decode}D"
            remedy = remedies.resize_pools(scene, text, advice.change)
            evidence += [f"The autopilot: {advice.reason}", "No warm-up: workers keep their weights and cache"]
        elif _has_no_autopilot(scene) and len(pools.get(spare, ())) > 1 and (_busy(pools[spare]) or 0) < _IDLE_SHARE:
            words = ["--name", model] if scene.has_several_models else []
            remedy = Remedy(
                f"Move {spare} workers to {short}; the forecast says how many", command("rebalance", *words)
            )
        else:
            continue
        of_model = f" of {model}" if scene.has_several_models else ""
        yield Finding(
            kind=IncidentKind.TRAFFIC_SHIFT,
            scope=model,
            severity=Severity.CRITICAL if scene.recent.rejected else Severity.WARNING,
            summary=f"Traffic shift: input:output{of_model} {'fell' if now < before else 'rose'} "
            f"from {ratio(before)} to {ratio(now)}",
            cause=f"Traffic turned {'output' if now < before else 'input'}-heavy, and the {short} pool is too small",
            remedy=remedy,
            evidence=evidence,
            workers=[worker.id for worker in pools.get(short, ())],
            opens_after_s=_ADVISED_S if remedy.change else _UNADVISED_S,
        )


def _ratio(work: Work) -> float | None:
    known = work.prompt_tokens and work.output_tokens and work.active_s >= _LEAST_ACTIVE_S
    return work.prompt_tokens / work.output_tokens if known else None


def _ratio_before_shift(scene: Scene, model: str, now: float) -> float | None:
    ratios = scene.memory.ratios
    if noted := ratios.get(model):
        recalled = scene.now - noted.changed_at < _REMEMBERED_S or scene.is_open(IncidentKind.TRAFFIC_SHIFT, model)
        if recalled and max(now / noted.value, noted.value / now) >= _BACK:
            return noted.value
        del ratios[model]
    earlier = _ratio(scene.memory.work(model, scene.now - WORK_KEPT_S, scene.now - RECENT_S))
    if earlier is None or max(now / earlier, earlier / now) < _SHIFTED:
        return None
    ratios[model] = Baseline(earlier, scene.now)
    return earlier


def _has_no_autopilot(scene: Scene) -> bool:
    return scene.lead is None or scene.lead.autopilot is AutopilotMode.OFF or scene.view.targets == Targets()


def _busy(workers: list[WorkerStatus]) -> float | None:
    shares = [worker.rates.foreground_share for worker in workers if worker.rates]
    return sum(shares) / len(shares) if shares else None


def _load(role: Role, workers: list[WorkerStatus], work: Work) -> str:
    busy = "n/a" if (share := _busy(workers)) is None else f"{share:.0%}"
    preempting = " and preempting" if work.preemptions and role is not Role.PREFILL else ""
    return f"{role.capitalize()} {busy} busy, {role} KV {held_share(workers):.0%}{preempting}"
