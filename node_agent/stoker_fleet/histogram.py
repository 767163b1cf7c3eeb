"""Latency histograms that merge exactly, so that percentiles are never averaged."""

import math
from collections.abc import Iterable

from msgspec import Struct

_SMALLEST_S = 1e-4
_GROWTH = 2 ** (1 / 8)  # a percentile is within 4.5% of the true value
_MOST_GAPS = 1024  # another engine's count may leap by any amount


class Histogram(Struct, array_like=True):
    counts: dict[int, int] = {}  # bucket i holds (_SMALLEST_S * _GROWTH ** (i - 1), _SMALLEST_S * _GROWTH ** i]

    def add(self, seconds: float, count: int = 1) -> None:
        bucket = math.ceil(math.log(max(seconds, _SMALLEST_S) / _SMALLEST_S, _GROWTH))
        self.counts[bucket] = self.counts.get(bucket, 0) + count

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def percentile_s(self, percent: float) -> float | None:
        """None when nothing was recorded."""
        remaining = math.ceil(self.total * percent / 100)
        for bucket in sorted(self.counts):
            remaining -= self.counts[bucket]
            if remaining <= 0:
                return _SMALLEST_S * math.pow(_GROWTH, bucket - 0.5)
        return None

    def share_above(self, seconds: float) -> float | None:
        """Of what was recorded. A bucket counts by its middle, as for a percentile."""
        edge = math.log(max(seconds, _SMALLEST_S) / _SMALLEST_S, _GROWTH) + 0.5
        total = self.total
        return sum(count for bucket, count in self.counts.items() if bucket > edge) / total if total else None

    @classmethod
    def merged(cls, histograms: Iterable["Histogram"]) -> "Histogram":
        counts: dict[int, int] = {}
        for histogram in histograms:
            for bucket, count in histogram.counts.items():
                counts[bucket] = counts.get(bucket, 0) + count
        return cls(counts)


def gaps_s(wait_s: float, tokens: int) -> list[float]:
    """Tokens that arrive together share the wait for them."""
    return [wait_s] if tokens <= 1 else [wait_s / tokens] * min(tokens, _MOST_GAPS)
