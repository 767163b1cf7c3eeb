"""A trace, scaled to fit a server: its schedule, and what a cache with no limit would have made of the run."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stoker_console.load.open_loop import Outcome
from stoker_console.load.prefix_reuse import KV_BLOCK_TOKENS, UnlimitedCache
from stoker_console.load.schedule import Arrival, Phase, Request, Schedule
from stoker_console.load.target import Target
from stoker_console.load.trace_file import HASH_BLOCK_TOKENS, Trace, TraceRequest
from stoker_console.load.trace_lengths import Lengths, fit_lengths
from stoker_console.load.trace_prompts import PromptMaker
from stoker_console.load.trace_times import Pace, time_requests


@dataclass(frozen=True)
class Scaling:
    """What was done to the trace. These are the fields of `trace` in `stoker bench --json`."""

    file: str
    format: str
    requests_read: int
    unread_from_line: int | None
    requests: int
    sampled: bool
    speed: float
    block_tokens: int | None  # None if the trace says nothing of prefixes
    limit_tokens: int
    limit_source: str
    shortened: int  # requests that were still too long once scaled


@dataclass(frozen=True)
class Ceiling:
    """Shares of the prompt tokens of completed requests."""

    share: float
    overlapping_share: float  # the part of `share` that was still being computed when its request arrived


@dataclass(frozen=True)
class Replay:
    requests: list[TraceRequest]  # as they are sent
    duration_s: float
    lengths: Lengths
    scaling: Scaling

    def schedule(self, seed: int) -> Schedule:
        return Schedule(self._arrivals(seed), (Phase("trace", 0.0, self.duration_s),))

    def _arrivals(self, seed: int) -> Iterator[Arrival]:
        maker = PromptMaker(self.lengths.block_tokens, seed)
        for request in self.requests:
            yield Arrival(request.at_s, Request((), request.output_tokens, token_ids=maker.token_ids(request)))

    def ceiling(self, outcomes: Sequence[Outcome]) -> Ceiling | None:
        """Over the same requests as the hit rate. One that was cut off may still have left its prompt in a cache."""
        begun, computed = UnlimitedCache(self.lengths.block_tokens), UnlimitedCache(self.lengths.block_tokens)
        computing: list[tuple[float, TraceRequest]] = []  # by the time of the first token
        total = cached = settled = 0
        for request, outcome in zip(self.requests, outcomes, strict=False):
            while computing and computing[0][0] <= outcome.at_s:
                computed.add(heapq.heappop(computing)[1])
            failure, first_token_s = outcome.reply.failure, outcome.reply.first_token_s
            if failure is None:
                total += request.prompt_tokens
                cached += begun.cached_tokens(request)
                settled += computed.cached_tokens(request)
            elif failure.kind == "over_limit" or failure.kind.startswith("http_"):
                continue
            begun.add(request)
            if first_token_s is not None:
                heapq.heappush(computing, (outcome.at_s + first_token_s, request))
        return Ceiling(round(cached / total, 6), round((cached - settled) / total, 6)) if total else None

    def describe(self) -> list[str]:
        scaling, lengths, count = self.scaling, self.lengths, len(self.requests)
        chosen = "all" if count == scaling.requests_read else f"the first {count:,} of"
        if scaling.sampled:
            chosen = f"whole conversations that make {count:,} of"
        unread = f" before line {scaling.unread_from_line:,}, where reading stops" if scaling.unread_from_line else ""
        prompts = [request.prompt_tokens for request in self.requests]
        answers = [request.output_tokens for request in self.requests]
        lines = [
            f"Trace: {scaling.file} ({scaling.format}), {chosen} its {scaling.requests_read:,} requests{unread}",
            f"Time: {scaling.speed:.4g} times the trace's speed, so they arrive over {self.duration_s:.4g} s",
            f"Lengths: prompts x{lengths.input_scale:.3g} (mean {sum(prompts) / count:,.0f} tokens, longest "
            f"{max(prompts):,}), answers x{lengths.output_scale:.3g} (mean {sum(answers) / count:,.0f})",
            f"Limit: {scaling.limit_tokens:,} tokens a request, from {scaling.limit_source}",
        ]
        if scaling.shortened:
            lines[-1] += f"; {scaling.shortened:,} requests were still too long, and lose their ends"
        if scaling.block_tokens is None:
            return [*lines, "Prefixes: the trace records none, so no two prompts share one"]
        split = f", less than a KV block of {KV_BLOCK_TOKENS}" if scaling.block_tokens < KV_BLOCK_TOKENS else ""
        return [*lines, f"Prefixes: each block of {HASH_BLOCK_TOKENS} tokens is sent as {scaling.block_tokens}{split}"]


def plan_replay(
    name: str,
    trace: Trace,
    target: Target,
    pace: Pace,
    input_scale: float | None = None,
    output_scale: float | None = None,
) -> Replay:
    timing = time_requests(trace.requests, pace, target.workers.rate_per_s)
    chosen = timing.requests
    lengths = fit_lengths(chosen, target.limit.tokens, target.workers.mean_prompt_tokens, input_scale, output_scale)
    scaling = Scaling(
        file=name,
        format=trace.format,
        requests_read=len(trace.requests),
        unread_from_line=trace.unread_from_line,
        requests=len(chosen),
        sampled=timing.sampled,
        speed=timing.speed,
        block_tokens=lengths.block_tokens if any(request.hash_ids for request in chosen) else None,
        limit_tokens=lengths.limit_tokens,
        limit_source=target.limit.source,
        shortened=sum(not lengths.fits(request) for request in chosen),
    )
    return Replay([lengths.apply(request) for request in chosen], timing.duration_s, lengths, scaling)
