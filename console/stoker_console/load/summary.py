"""Outcomes as figures. The fields here are those of `stoker bench --json`, which docs/bench.md defines."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from stoker_console.load.open_loop import OpenLoop, Outcome
from stoker_console.load.replay import Ceiling
from stoker_console.load.reply import Reply
from stoker_console.load.schedule import Phase


@dataclass(frozen=True)
class Goals:
    """What a request must meet to count as good."""

    ttft_ms: float
    inter_token_ms: float


@dataclass(frozen=True)
class Percentiles:
    p50: float | None
    p90: float | None
    p99: float | None


@dataclass(frozen=True)
class Summary:
    name: str
    elapsed_s: float
    requests: int
    completed: int
    good: int
    errors: dict[str, int]
    without_usage: int
    prompt_tokens: int | None
    output_tokens: int
    cached_share: float | None
    ceiling_share: float | None  # these two are known only of a trace
    overlapping_share: float | None
    requests_per_s: float
    output_tokens_per_s: float
    goodput_per_s: float
    ttft_ms: Percentiles
    inter_token_ms: Percentiles
    end_to_end_ms: Percentiles
    send_lag_ms: Percentiles


def summarize_run(run: OpenLoop, goals: Goals, ceiling: Ceiling | None = None) -> tuple[Summary, list[Summary]]:
    """The whole of it, and each phase that it reached. A run that has a `ceiling` has one phase."""
    end_s = run.schedule.duration_s if run.stopped_s is None else min(run.schedule.duration_s, run.stopped_s)
    phases = [
        summarize(run.outcomes, Phase(phase.name, phase.start_s, min(phase.end_s, end_s)), goals, ceiling)
        for phase in run.schedule.phases
        if phase.start_s < end_s
    ]
    return summarize(run.outcomes, Phase("total", 0.0, end_s), goals, ceiling), phases


def summarize(outcomes: Sequence[Outcome], phase: Phase, goals: Goals, ceiling: Ceiling | None = None) -> Summary:
    """Of the requests that arrived in `phase`, whenever they ended."""
    arrived = [outcome for outcome in outcomes if phase.start_s <= outcome.at_s < phase.end_s]
    completed = [outcome for outcome in arrived if outcome.reply.failure is None]
    replies = [outcome.reply for outcome in completed]
    ends_s = [outcome.at_s + (outcome.reply.finished_s or 0.0) for outcome in completed]
    elapsed_s = max([phase.end_s, *ends_s]) - phase.start_s
    errors = Counter(outcome.reply.failure.kind for outcome in arrived if outcome.reply.failure)
    prompts = [reply.prompt_tokens for reply in replies if reply.prompt_tokens is not None]
    output_tokens = sum(reply.output_tokens for reply in replies)
    good = sum(_is_good(reply, goals) for reply in replies)
    return Summary(
        name=phase.name,
        elapsed_s=round(elapsed_s, 6),
        requests=len(arrived),
        completed=len(replies),
        good=good,
        errors=dict(errors.most_common()),
        without_usage=sum(not reply.completion_tokens for reply in replies),
        prompt_tokens=sum(prompts) if prompts else None,
        output_tokens=output_tokens,
        cached_share=_cached_share(replies),
        ceiling_share=ceiling.share if ceiling else None,
        overlapping_share=ceiling.overlapping_share if ceiling else None,
        requests_per_s=_rate(len(replies), elapsed_s),
        output_tokens_per_s=_rate(output_tokens, elapsed_s),
        goodput_per_s=_rate(good, elapsed_s),
        ttft_ms=_percentiles_ms([reply.first_token_s or 0.0 for reply in replies]),
        inter_token_ms=_percentiles_ms(np.concatenate([reply.gaps_s for reply in replies]) if replies else []),
        end_to_end_ms=_percentiles_ms([reply.finished_s or 0.0 for reply in replies]),
        send_lag_ms=_percentiles_ms([outcome.send_lag_s for outcome in arrived]),
    )


def _is_good(reply: Reply, goals: Goals) -> bool:
    assert reply.first_token_s is not None and reply.finished_s is not None
    gaps = reply.output_tokens - 1
    mean_gap_s = (reply.finished_s - reply.first_token_s) / gaps if gaps else 0.0
    return reply.first_token_s * 1000 <= goals.ttft_ms and mean_gap_s * 1000 <= goals.inter_token_ms


def _cached_share(replies: Sequence[Reply]) -> float | None:
    """Some servers leave the count out when it is 0, so one report of it vouches for the rest."""
    known = [reply for reply in replies if reply.prompt_tokens]
    if all(reply.cached_tokens is None for reply in known):
        return None
    return round(sum(reply.cached_tokens or 0 for reply in known) / sum(reply.prompt_tokens or 0 for reply in known), 6)


def _rate(count: int, elapsed_s: float) -> float:
    return round(count / elapsed_s, 6) if count else 0.0


def _percentiles_ms(values_s: ArrayLike) -> Percentiles:
    """By nearest rank, so that each is a time that was really seen."""
    if not np.size(values_s):
        return Percentiles(None, None, None)
    ranked_s = np.percentile(np.asarray(values_s), [50, 90, 99], method="inverted_cdf")
    return Percentiles(*(round(float(value_s) * 1000, 3) for value_s in ranked_s))
