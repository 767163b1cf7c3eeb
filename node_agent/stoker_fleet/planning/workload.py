"""The traffic to plan for: the requests since it last changed, with unfinished answers estimated."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from stoker_fleet.traffic import RequestShape

HISTORY_S = 120.0
MIN_REQUESTS = 8
MAX_REQUESTS = 4096
MAX_REPLAYED = 512
_MIN_SPAN_S = 2.0  # a burst alone says nothing of the rate
_CHANGE_EVIDENCE = 14.0  # a log-likelihood ratio, which steady traffic reaches about once in thousands of looks
_MAX_CHANGES = 4
_MAX_CUTS = 128
_LEAST_VARIANCE = 0.02  # of a length's logarithm, or a change of a few tokens in uniform traffic would count
_SILENT_GAPS = 10
_PAUSED_S = 1.5
_ENDED_S = 10.0
_UNSEEN_ANSWER_TOKENS = 512


class Prompt(NamedTuple):
    at_s: float
    tokens: int  # those that are not cached
    pairs: float  # as in `StepShape`


@dataclass(frozen=True)
class Workload:
    requests: int
    span_s: float
    requests_per_s: float
    silent_s: float  # since the last arrival
    # Means over requests:
    prompt_tokens: float
    uncached_tokens: float
    prompt_pairs: float
    output_tokens: float
    context_tokens: float  # of a stream, over its life
    prompts: list[Prompt]  # the latest, spaced so that they load a worker as the whole does

    @property
    def input_output_ratio(self) -> float:
        return self.prompt_tokens / self.output_tokens

    @property
    def stream_tokens_per_s(self) -> float:
        """The first token of an answer comes with its prompt."""
        return self.requests_per_s * (self.output_tokens - 1)

    @property
    def paused(self) -> bool:
        """It has been silent for longer than chance explains."""
        return self.silent_s > max(_PAUSED_S, _SILENT_GAPS / self.requests_per_s)

    @property
    def ended(self) -> bool:
        return self.paused and self.silent_s > _ENDED_S


def workload_of(shapes: Sequence[RequestShape], now: float) -> Workload | None:
    """`shapes` are oldest first. None if there are too few."""
    history = shapes[-MAX_REQUESTS:]
    if len(history) < MIN_REQUESTS:
        return None
    recent = history[_last_change(history) :]
    span_s = max(_MIN_SPAN_S if len(history) < MAX_REQUESTS else 1e-3, recent[-1].at - recent[0].at)
    requests_per_s = (len(recent) - 1) / span_s
    prompts, outputs = _prompts(recent), _output_tokens(recent)
    count, uncached_tokens = len(recent), sum(prompt.tokens for prompt in prompts)
    contexts = sum((out - 1) * (shape.prompt_tokens + out / 2) for shape, out in zip(recent, outputs, strict=True))
    return Workload(
        requests=count,
        span_s=span_s,
        requests_per_s=requests_per_s,
        silent_s=max(0.0, now - recent[-1].at),
        prompt_tokens=sum(shape.prompt_tokens for shape in recent) / count,
        uncached_tokens=uncached_tokens / count,
        prompt_pairs=sum(prompt.pairs for prompt in prompts) / count,
        output_tokens=sum(outputs) / count,
        context_tokens=contexts / max(1.0, sum(outputs) - count),
        prompts=_latest(prompts, uncached_tokens / span_s),
    )


def _prompts(shapes: Sequence[RequestShape]) -> list[Prompt]:
    """One that has not begun is assumed to find as much of itself cached as the others did."""
    begun = [shape for shape in shapes if shape.output_tokens]
    cached_share = sum(shape.cached_tokens for shape in begun) / max(1, sum(shape.prompt_tokens for shape in begun))
    prompts = []
    for shape in shapes:
        cached = shape.cached_tokens if shape.output_tokens else int(cached_share * shape.prompt_tokens)
        tokens = max(1, shape.prompt_tokens - cached)
        prompts.append(Prompt(shape.at - shapes[0].at, tokens, tokens * (cached + tokens / 2)))
    return prompts


def _latest(prompts: list[Prompt], tokens_per_s: float) -> list[Prompt]:
    latest = prompts[-MAX_REPLAYED:]
    start_s, span_s = latest[0].at_s, latest[-1].at_s - latest[0].at_s
    if len(latest) == len(prompts) or not span_s:
        return latest
    stretch = sum(prompt.tokens for prompt in latest) / tokens_per_s / span_s
    return [Prompt((at_s - start_s) * stretch, tokens, pairs) for at_s, tokens, pairs in latest]


def _output_tokens(shapes: Sequence[RequestShape]) -> list[float]:
    """Short answers finish first, so the finished ones alone would mislead. This is Kaplan and Meier's estimate."""
    seen = sorted((shape.output_tokens, not _stopped_early(shape)) for shape in shapes)
    lengths, surviving, areas = [0], [1.0], [0.0]
    for index, (length, goes_on) in enumerate(seen):
        if not goes_on:
            areas.append(areas[-1] + surviving[-1] * (length - lengths[-1]))
            surviving.append(surviving[-1] * (1 - 1 / (len(seen) - index)))
            lengths.append(length)
    horizon = max(_UNSEEN_ANSWER_TOKENS, 2 * seen[-1][0])  # `max_tokens` is often just the model's whole context

    def expected(shape: RequestShape) -> float:
        done, limit = shape.output_tokens, min(shape.max_tokens, horizon)
        if shape.finished or done >= limit:
            return done
        first, last = bisect_right(lengths, done) - 1, bisect_right(lengths, limit) - 1
        before = areas[first] + surviving[first] * (done - lengths[first])
        after = areas[last] + surviving[last] * (limit - lengths[last])
        return done + (after - before) / surviving[first]

    return [max(1.0, expected(shape)) for shape in shapes]


def _stopped_early(shape: RequestShape) -> bool:
    return shape.finished and shape.output_tokens < shape.max_tokens


def _last_change(shapes: Sequence[RequestShape]) -> int:
    """The index from which the lengths and the rate have been steady."""
    tests = [
        _length_evidence([shape.prompt_tokens for shape in shapes]),
        _length_evidence([shape.max_tokens for shape in shapes]),
        _rate_evidence(shapes),
    ]
    start, last_cut = 0, len(shapes) - MIN_REQUESTS
    if len(shapes) < MAX_REQUESTS:
        last_cut = min(last_cut, bisect_right(shapes, shapes[-1].at - _MIN_SPAN_S, key=lambda shape: shape.at))

    def evidence(cut: int) -> float:
        return sum(test(start, cut) for test in tests)

    for _ in range(_MAX_CHANGES):
        stride = max(1, (last_cut - start) // _MAX_CUTS)
        if not (cuts := range(last_cut, start + 1, -stride)):
            break
        near = max(cuts, key=evidence)
        cut = max(range(max(start + 2, near - stride), min(last_cut, near + stride) + 1), key=evidence)
        if evidence(cut) < _CHANGE_EVIDENCE:
            break
        start = cut
    return start


def _length_evidence(lengths: list[int]) -> Callable[[int, int], float]:
    """That those from `cut` on differ from those between `start` and it."""
    logs = [math.log(max(1, length)) for length in lengths]
    sums, squares = [0.0, *accumulate(logs)], [0.0, *accumulate(log * log for log in logs)]
    end = len(logs)

    def scatter(first: int, last: int) -> float:
        return squares[last] - squares[first] - (sums[last] - sums[first]) ** 2 / (last - first)

    def evidence(start: int, cut: int) -> float:
        floor = _LEAST_VARIANCE * (end - start)
        apart = scatter(start, cut) + scatter(cut, end)
        return (end - start) / 2 * math.log((scatter(start, end) + floor) / (apart + floor))

    return evidence


def _rate_evidence(shapes: Sequence[RequestShape]) -> Callable[[int, int], float]:
    def likelihood(first: int, last: int) -> float:
        return (last - first) * math.log((last - first) / max(_MIN_SPAN_S / 4, shapes[last].at - shapes[first].at))

    end = len(shapes) - 1
    return lambda start, cut: likelihood(start, cut) + likelihood(cut, end) - likelihood(start, end)
