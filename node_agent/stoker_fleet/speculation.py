"""A model's speculation across its workers, and how an operator changes its draft length."""

import shlex
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from msgspec import Struct

from stoker_core.errors import StokerError
from stoker_core.parallel.draft_needs import DraftNeeds
from stoker_core.parallel.layout import Layout
from stoker_core.speculation.settings import AUTO, NGRAM, DraftLength, SpeculationReport
from stoker_fleet.operation import Actor
from stoker_fleet.preview import Preview
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import FleetView

DRAFTS_PATH = "/v1/speculation"
DRAFT_FIT_PATH = "/v1/speculation/fit"
_MOST_WARNINGS = 3


class DraftChange(Struct, frozen=True, forbid_unknown_fields=True):
    """Every node gets it, so that a worker that joins the model later drafts as the others do."""

    model: str
    tokens: DraftLength
    actor: Actor = ""


class DraftQuery(Struct, frozen=True):
    """How a model's draft would go with some weights, on one kind of worker."""

    model: str
    source: str
    version_id: str | None  # a stored copy is read in place of the source
    layout: Layout
    on_gpus: bool


class DraftFit(Struct, frozen=True):
    """With neither field, the draft is not on that host yet."""

    needs: DraftNeeds | None = None
    misfit: str | None = None


@dataclass(frozen=True)
class Drafting:
    """Of one model. Counts are summed, and the recent figures are weighted by each worker's steps."""

    model: str
    proposers: list[str]
    orders: list[DraftLength]  # several, while a change has not reached every worker
    drafted_tokens: int
    accepted_tokens: int
    acceptance_by_position: list[float]
    tokens_per_step: float | None
    net_gain: float | None


def names_ngram(typed: str) -> bool:
    return unicodedata.normalize("NFKC", typed).strip().removesuffix(".").lower() in (NGRAM, "n-gram")


def length_words(tokens: DraftLength) -> str:
    return "off" if tokens == 0 else str(tokens)


def speculating(view: FleetView, model: str | None = None) -> list[tuple[WorkerStatus, SpeculationReport]]:
    workers = (worker for worker in view.workers if model in (None, worker.model))
    return [(each, each.report.speculation) for each in workers if each.report and each.report.speculation]


def drafting_of(view: FleetView, model: str) -> Drafting:
    reports = [report for _, report in speculating(view, model)]
    drafted = map(sum, zip_longest(*(each.drafted_by_position for each in reports), fillvalue=0))
    accepted = map(sum, zip_longest(*(each.accepted_by_position for each in reports), fillvalue=0))
    return Drafting(
        model,
        sorted({each.proposer for each in reports}),
        list(dict.fromkeys(each.order for each in reports)),
        sum(each.drafted_tokens for each in reports),
        sum(each.accepted_tokens for each in reports),
        [kept / tried for kept, tried in zip(accepted, drafted, strict=False) if tried],
        _mean(reports, lambda each: each.tokens_per_step),
        _mean(reports, lambda each: each.net_gain),
    )


def preview_draft_change(view: FleetView, model: str, tokens: DraftLength) -> Preview:
    now, workers = drafting_of(view, model), speculating(view, model)
    effects = {
        AUTO: "Each worker follows its measured acceptance and load, down to no drafts",
        0: "No token is drafted; the proposer stays loaded",
    }
    effect = effects.get(
        tokens, f"Each stream drafts up to {tokens} a step, even where that is slower than not drafting"
    )
    warnings = [f"{node.id} cannot be reached, and keeps its length" for node in view.nodes if node.error]
    warnings += [f"{worker.id} drafts nothing until it is restarted" for worker, report in workers if report.failed]
    if (more := len(warnings) - _MOST_WARNINGS) > 0:
        warnings[_MOST_WARNINGS:] = [f"and {more:,} more"]
    before = f" from {', '.join(map(length_words, now.orders))}" if now.orders else ""
    return Preview(
        f"Set the draft length of {model}{before} to {length_words(tokens)}",
        [effect, "It applies from the next step and outlasts restarts. No request is interrupted"],
        "; ".join(warnings) or None,
        f"stoker speculation {length_words(tokens)} --name {shlex.quote(model)}",
    )


def no_proposer(model: str) -> StokerError:
    return StokerError(f"{model} has no proposer: start it with --speculate, or give it speculate in the fleet file")


def _mean(reports: Sequence[SpeculationReport], figure: Callable[[SpeculationReport], float | None]) -> float | None:
    known = [(value, each.stream_steps) for each in reports if (value := figure(each)) is not None]
    steps = sum(weight for _, weight in known)
    return sum(value * weight for value, weight in known) / steps if steps else None
