"""What clients experienced over a stretch of time."""

from collections.abc import Iterable
from dataclasses import dataclass

from stoker_fleet.histogram import Histogram
from stoker_fleet.traffic import TrafficSample
from stoker_fleet.view import Targets


@dataclass(frozen=True)
class Impact:
    requests: int | None  # that ended
    completed: int | None
    failed: int | None
    rejected: int | None
    cancelled: int | None
    slow_first_tokens: int | None  # over the target; None if the fleet has none
    ttft_p90_s: float | None
    inter_token_p90_s: float | None


def impact_of(samples: Iterable[TrafficSample], targets: Targets, watch_only: bool = False) -> Impact:
    """A watched server may not count something at all, so there a count of nothing is unknown."""
    samples = list(samples)
    ttft, inter_token = Histogram.merged(s.ttft for s in samples), Histogram.merged(s.inter_token for s in samples)
    counts = [sum(getattr(s, name) for s in samples) for name in ("completed", "failed", "rejected", "cancelled")]
    slow = round(ttft.total * (ttft.share_above(targets.ttft_ms / 1000) or 0)) if targets.ttft_ms else None
    ended, completed, failed, rejected, cancelled = (n if n or not watch_only else None for n in (sum(counts), *counts))
    slow = None if watch_only and not ttft.total else slow
    return Impact(
        ended, completed, failed, rejected, cancelled, slow, ttft.percentile_s(90), inter_token.percentile_s(90)
    )
