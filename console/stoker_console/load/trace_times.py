"""Which of a trace's requests are replayed, and when. No seed plays a part, so that runs can be compared."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import xxhash

from stoker_console.load.trace_file import MAX_REQUESTS, TraceRequest

_DEFAULT_DURATION_S = 60.0
_FEWEST_DEFAULT_REQUESTS = 60  # a slow fleet's run is longer, or its sample would say little
_AFTER_LAST_S = 1e-3  # a run's end is not part of it
# A block that more requests have than both of these is a system prompt, and no sign of one conversation.
_COMMON_SHARE = 0.02
_COMMON_REQUESTS = 50


@dataclass(frozen=True)
class Pace:
    """What the user asked for. `speed` and `rate_per_s` exclude each other."""

    speed: float | None = None
    rate_per_s: float | None = None
    duration_s: float | None = None
    requests: int | None = None


@dataclass(frozen=True)
class Timing:
    requests: list[TraceRequest]  # with their times in the run
    sampled: bool  # else they are the trace's first
    speed: float
    duration_s: float


def time_requests(trace: Sequence[TraceRequest], pace: Pace, default_rate_per_s: float) -> Timing:
    if pace.speed:
        timed = _at_speed(trace[: pace.requests], pace.speed, pace.duration_s)
        ran_out = len(timed) == len(trace[: pace.requests])
        return Timing(timed, False, pace.speed, pace.duration_s if pace.duration_s and not ran_out else _end_s(timed))
    rate_per_s = pace.rate_per_s or default_rate_per_s
    default_duration_s = max(_DEFAULT_DURATION_S, _FEWEST_DEFAULT_REQUESTS / default_rate_per_s)
    duration_s = pace.duration_s or (None if pace.requests else default_duration_s)
    count = min(pace.requests or MAX_REQUESTS, max(1, round(rate_per_s * duration_s)) if duration_s else MAX_REQUESTS)
    sampled = not pace.requests and count < len(trace) and any(request.hash_ids for request in trace)
    chosen = sample_conversations(trace, count) if sampled else trace[:count]
    span_s = chosen[-1].at_s - chosen[0].at_s
    speed = span_s * rate_per_s / max(1, len(chosen) - 1) or 1.0  # no speed would part requests that came together
    timed = _at_speed(chosen, speed, None)
    return Timing(timed, sampled, speed, max(len(timed) / rate_per_s if span_s else 0.0, _end_s(timed)))


def sample_conversations(trace: Sequence[TraceRequest], count: int) -> list[TraceRequest]:
    """Whole ones, since a trace's first minute, or every hundredth request, shares next to nothing."""
    uses = Counter(hash_id for request in trace for hash_id in request.hash_ids)
    common = max(_COMMON_REQUESTS, _COMMON_SHARE * len(trace))
    conversations: defaultdict[str, list[int]] = defaultdict(list)
    for index, request in enumerate(trace):
        own = next((hash_id for hash_id in request.hash_ids if uses[hash_id] <= common), None)
        conversations[f"request {index}" if own is None else f"block {own}"].append(index)
    shuffled = sorted(conversations, key=lambda name: xxhash.xxh3_64_intdigest(name.encode()))
    indexes = [index for name in shuffled for index in conversations[name]]
    return [trace[index] for index in sorted(indexes[:count])]


def _at_speed(requests: Sequence[TraceRequest], speed: float, duration_s: float | None) -> list[TraceRequest]:
    timed = (request._replace(at_s=(request.at_s - requests[0].at_s) / speed) for request in requests)
    return list(takewhile(lambda request: duration_s is None or request.at_s < duration_s, timed))


def _end_s(timed: Sequence[TraceRequest]) -> float:
    return timed[-1].at_s + _AFTER_LAST_S
