"""A server's counts since its adapter started, and its traffic second by second."""

import math
from collections import deque

from stoker_agent.external.engines.base import Growth, Levels
from stoker_core.external import Figure
from stoker_core.speculation.settings import AUTO, SpeculationReport
from stoker_fleet.histogram import Histogram
from stoker_fleet.traffic import HISTORY_S, TrafficSample

_MOST_POINTS = 16  # over which one of the server's buckets is spread
_LONGEST_S = 1e6
_GOLDEN = (math.sqrt(5) - 1) / 2


class Ledger:
    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0
        self._drafts = self._drafted_tokens = self._accepted_tokens = 0
        self._early_hits = 0
        self._pages = 0
        self._samples: deque[TrafficSample] = deque(maxlen=HISTORY_S)

    def enter(self, growth: Growth, levels: Levels, second: int) -> None:
        prompt_tokens = round(growth.prompt_tokens or 0)
        # An older vLLM counts a hit when it schedules a prompt, and the prompt only at its first token.
        hits = self._early_hits + round(growth.cached_tokens or 0)
        cached_tokens = min(hits, prompt_tokens)
        self._early_hits = hits - cached_tokens if levels.running or levels.queued else 0
        self._pages += 1
        offset = self._pages * _GOLDEN % 1
        sample = TrafficSample(
            second,
            completed=round(growth.completed or 0),
            rejected=round(growth.rejected or 0),
            failed=round(growth.failed or 0),
            cancelled=round(growth.cancelled or 0),
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            output_tokens=round(growth.generated_tokens or 0),
            ttft=spread(growth.ttft or {}, offset),
            inter_token=spread(growth.inter_token or {}, offset),
        )
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.generated_tokens += sample.output_tokens
        self.preemptions += round(growth.preemptions or 0)
        self._drafts += round(growth.drafts or 0)
        self._drafted_tokens += round(growth.drafted_tokens or 0)
        self._accepted_tokens += round(growth.accepted_tokens or 0)
        if sample != TrafficSample(second):
            if self._samples and self._samples[-1].second >= second:
                sample = TrafficSample.merged([self._samples.pop(), sample])
            self._samples.append(sample)

    def traffic_since(self, second: int) -> list[TrafficSample]:
        return [sample for sample in self._samples if sample.second >= second]

    def speculation(self, levels: Levels) -> SpeculationReport | None:
        per_step = 1 + self._accepted_tokens / self._drafts if self._drafts else levels.tokens_per_step
        if per_step is None:
            return None
        counts = (self._drafted_tokens, self._accepted_tokens, self._drafts)
        return SpeculationReport("the server's", AUTO, *counts, tokens_per_step=per_step)


def known_figures(levels: Levels, growth: Growth) -> frozenset[Figure]:
    values = {
        Figure.RUNNING: levels.running,
        Figure.QUEUED: levels.queued,
        Figure.KV_USE: levels.kv_share,
        Figure.HOST_TIER: levels.host_bytes,
        Figure.PROMPT_TOKENS: growth.prompt_tokens,
        Figure.CACHED_TOKENS: growth.cached_tokens,
        Figure.GENERATED_TOKENS: growth.generated_tokens,
        Figure.PREEMPTIONS: growth.preemptions,
        Figure.SPECULATION: levels.tokens_per_step or growth.drafts,
        Figure.TTFT: growth.ttft,
        Figure.INTER_TOKEN: growth.inter_token,
        Figure.ENDINGS: growth.completed,
    }
    return frozenset(figure for figure, value in values.items() if value is not None)


def spread(buckets: dict[float, float], offset: float) -> Histogram:
    """Each cumulative bucket, evenly over its range, as Prometheus reads it. The endless one stays at its lower end.

    With an `offset` that roams over 0 to 1, seconds that each hold one request still fill the range between them.
    """
    histogram, low_s, below = Histogram(), 0.0, 0
    for bound_s, cumulative in sorted(buckets.items()):
        high_s = low_s if math.isinf(bound_s) else min(bound_s, _LONGEST_S)
        count = max(0, round(cumulative) - below)
        points = min(count, _MOST_POINTS)
        for point in range(points):
            share = count * (point + 1) // points - count * point // points
            histogram.add(low_s + (high_s - low_s) * (point + offset) / points, share)
        low_s, below = high_s, below + count
    return histogram
