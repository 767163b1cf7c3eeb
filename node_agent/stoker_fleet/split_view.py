"""A split as a client sees it: both sides compared, and what a change would do."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from stoker_core.errors import StokerError
from stoker_core.words import named
from stoker_fleet import canary
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.operation import CanarySide
from stoker_fleet.preview import Preview
from stoker_fleet.split import Split, SplitChange, latest_splits, split_problem
from stoker_fleet.state import State
from stoker_fleet.view import FleetView

_OUR_ENGINE = "stoker"
_MOST_UNREACHABLE = 3


@dataclass(frozen=True)
class SplitSide:
    model: str
    engine: str | None  # None until a worker has told
    workers: int
    ready_workers: int
    traffic: CanarySide  # since the split last changed


@dataclass(frozen=True)
class Comparison:
    split: Split
    old: SplitSide
    new: SplitSide
    verdict: Literal["good", "bad", "unknown"]
    advice: str


def splits_of(view: FleetView) -> dict[str, Split]:
    """By model, of those that are on. Where fleet files differ, it is as a node with a gateway has it."""
    nodes = sorted(view.nodes, key=lambda node: (node.stale, not (node.status and node.status.gateway)))
    heard = [node.status.splits for node in nodes if node.status]
    latest = latest_splits((split for splits in heard for split in splits), next(iter(heard), None))
    return {model: split for model, split in latest.items() if split.to}


def split_with(view: FleetView, model: str) -> Split | None:
    """One that has the model on either side."""
    return next((split for split in splits_of(view).values() if model in (split.model, split.to)), None)


def takers_of(view: FleetView, model: str) -> list[str]:
    """The models whose workers may answer for that name."""
    split = splits_of(view).get(model)
    return list(split.shares) if split else [model]


def compare(view: FleetView, split: Split) -> Comparison:
    """The canary's rules judge it, but only as advice: nothing is undone."""
    reports = (gateway.report for gateway in view.gateways if gateway.report)
    traffic = [
        part for report in reports for part in report.splits if (part.model, part.serial) == (split.model, split.serial)
    ]
    old, new = canary.side(split.model, traffic), canary.side(split.to, traffic)
    sides = _side(view, old), _side(view, new)
    if fault := canary.early_verdict(old, new) or (new.answered and canary.verdict(old, new, view.targets)):
        return Comparison(split, *sides, "bad", f"{split.to}: {fault}")
    if len(split.shares) < 2:
        return Comparison(split, *sides, "unknown", f"{next(iter(split.shares))} has all the traffic")
    if min(old.completed, new.completed) < canary.MIN_COMPARED:
        return Comparison(split, *sides, "unknown", f"too few answers to compare: each needs {canary.MIN_COMPARED}")
    return Comparison(split, *sides, "good", f"nothing speaks against {split.to} so far")


def preview_split(view: FleetView, models: Collection[str], model: str, to: str, percent: float) -> Preview:
    """With no `to` it is switched off. Raises `StokerError` for a split that cannot be."""
    refuse_if_watching(view.watch_only)
    splits = splits_of(view)
    if problem := split_problem(model, to, models, {name: each.to for name, each in splits.items()}):
        raise StokerError(problem)
    now, wanted, name = splits.get(model), Split(model, to, percent), shlex.quote(model)
    if to:
        summary = f"Send {percent:g}% of the requests for {model} to {to}" + (f" (now {now.words})" if now else "")
        effects = [f"Clients, bills and metrics still see {model}. The comparison starts afresh"]
        command = f"stoker split {name} --to {shlex.quote(to)} {percent:g}%"
    else:
        summary = f"Switch off the split of {model} (now {now.words if now else 'off'})"
        effects, command = [f"Only its own workers answer for {model}"], f"stoker split {name} --off"
    effects.append("It applies to new requests and outlasts restarts. No request is interrupted")
    return Preview(summary, effects, "; ".join(_warnings(view, now, wanted)) or None, command)


def split_change(view: FleetView, model: str, to: str, percent: float, actor: str) -> SplitChange:
    """The clock puts it after any change that only an absent node has; the count, after one by a clock that is fast."""
    serials = (split.serial for node in view.nodes if node.status for split in node.status.splits)
    return SplitChange(model, to, percent, max(int(view.at * 1000), max(serials, default=0) + 1), actor)


def _warnings(view: FleetView, now: Split | None, wanted: Split) -> list[str]:
    idle = [side for side in wanted.shares if not _ready_workers(view, side)]
    failing = len(idle) == len(wanted.shares)
    outcome = f"requests for {wanted.model} will fail" if failing else "the other side takes its share"
    warnings = (
        [f"{' and '.join(idle)} {'have' if len(idle) > 1 else 'has'} no ready worker, so {outcome}"] if idle else []
    )
    if now and now.to == wanted.to and now.percent < wanted.percent and (so_far := compare(view, now)).verdict == "bad":
        warnings.append(so_far.advice)
    if away := [node.id for node in view.nodes if node.error]:
        warnings.append(f"{named(away, _MOST_UNREACHABLE)} cannot be reached, and will not record it")
    return warnings


def _side(view: FleetView, traffic: CanarySide) -> SplitSide:
    model = traffic.version
    workers = [worker for worker in view.workers if worker.model == model]
    reports = (worker.report for worker in workers if worker.report)
    engines = {report.external.engine if report.external else _OUR_ENGINE for report in reports}
    engine = ", ".join(sorted(filter(None, engines))) or None
    return SplitSide(model, engine, len(workers), _ready_workers(view, model), traffic)


def _ready_workers(view: FleetView, model: str) -> int:
    return sum(worker.model == model and worker.state is State.READY for worker in view.workers)
