"""What clients experienced: totals over a window, and series for charts."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from stoker_core.external import Figure
from stoker_fleet import known
from stoker_fleet.histogram import Histogram
from stoker_fleet.routes import Misses
from stoker_fleet.state import SERVING_STATES, NodeStatus, State
from stoker_fleet.tracing import Phase
from stoker_fleet.traffic import HISTORY_S, TrafficSample
from stoker_fleet.view import FleetView

WINDOW_S = 60

_SHORTEST_CHART_S = 15
_WIDEST_BAR_COLUMNS = 4
_HEARD_STATES = (*SERVING_STATES, State.STALLED)
_READING_LAG_S = 2  # an adapter reads its server each second, and its agent reads it as often


class Period:
    """Traffic over `seconds` whole seconds in which a gateway was measuring. Only what is asked for is merged."""

    def __init__(self, seconds: int, samples: list[TrafficSample]) -> None:
        self.seconds, self.samples = seconds, samples
        self._phases: dict[Phase, Histogram] = {}

    @cached_property
    def total(self) -> TrafficSample:
        return TrafficSample.merged(self.samples)

    @cached_property
    def ttft(self) -> Histogram:
        return _merged([sample.ttft for sample in self.samples])

    @cached_property
    def inter_token(self) -> Histogram:
        return _merged([sample.inter_token for sample in self.samples])

    @cached_property
    def misses(self) -> Misses:
        total = Misses()
        for sample in self.samples:
            total.add(sample.misses)
        return total

    def phase(self, phase: Phase) -> Histogram:
        if phase not in self._phases:
            self._phases[phase] = _merged([sample.phases[phase] for sample in self.samples if phase in sample.phases])
        return self._phases[phase]

    @property
    def errors(self) -> int:
        return sum(sample.rejected + sample.failed for sample in self.samples)

    @property
    def ended(self) -> int:
        """Requests, other than those that their clients gave up."""
        return self.errors + sum(sample.completed for sample in self.samples)

    @property
    def error_share(self) -> float | None:
        return self.errors / ended if (ended := self.ended) else None

    @property
    def cache_hit_share(self) -> float | None:
        prompt_tokens = sum(sample.prompt_tokens for sample in self.samples)
        return sum(sample.cached_tokens for sample in self.samples) / prompt_tokens if prompt_tokens else None

    def per_s(self, amount: int) -> float | None:
        return amount / self.seconds if self.seconds else None


@dataclass(frozen=True)
class TimeScale:
    """How a chart's columns divide time."""

    bars: int
    bar_s: int
    bar_columns: int

    @property
    def span_s(self) -> int:
        return self.bars * self.bar_s


class Traffic:
    """The complete seconds of every gateway, or else of the watched servers, which are `start_s <= second < end_s`."""

    def __init__(self, view: FleetView) -> None:
        self.watched = view.watch_only
        sources = [(node, s) for node in view.nodes if (s := node.status) and (s.gateway or self.watched)]
        live = [status for node, status in sources if not node.stale]
        # Seconds that a node has not reported yet are unknown, not idle, so time ends where the reports do.
        if live:
            heard_until = min(map(_heard_until, live))
        else:
            heard_until = max((status.at for _, status in sources), default=view.at)
        self.end_s = math.floor(min(view.at, heard_until))

        self._samples: dict[int, list[TrafficSample]] = defaultdict(list)
        for sample in view.traffic:
            self._samples[sample.second].append(sample)
        # Samples outlive a gateway's restart, so they may be older than any start.
        starts = [math.floor(at) for _, status in sources if (at := _started_at(status)) is not None]
        self.start_s = max(min([self.end_s, *starts, *self._samples]), self.end_s - HISTORY_S)

        self.stale_for_s = None if live else min((node.age_s or 0.0 for node, _ in sources), default=None)
        self.partial = 0 < len(live) < len(sources)
        gateways = [status.gateway for status in live if status.gateway]
        reports = [gateway.report for gateway in gateways if gateway.report and gateway.state is not State.DOWN]
        self.active = sum(report.active for report in reports) if reports else None
        self.waiting = sum(report.waiting for report in reports) if reports else None
        self.window = self._period(self.end_s - WINDOW_S, self.end_s)
        self._servers = [worker.report for worker in view.workers if self.watched and worker.state in _HEARD_STATES]
        if self.watched and live:
            self.active = known.total(map(known.running, self._servers))

    def knows(self, figure: Figure) -> bool:
        """Gateways measure every figure. With none, it takes a server that reports it."""
        return not self.watched or any(known.knows(report, figure) for report in self._servers)

    def coverage(self, figure: Figure) -> str | None:
        """Words for a figure that some servers do not report."""
        reporting = sum(known.knows(report, figure) for report in self._servers)
        return f"{reporting} of {len(self._servers)} servers" if 0 < reporting < len(self._servers) else None

    @cached_property
    def earlier(self) -> Period:
        """All that is known from before the window."""
        return self._period(self.start_s, self.end_s - WINDOW_S)

    def time_scale(self, columns: int) -> TimeScale:
        """Zoomed in while the fleet is young, so that the first seconds already fill some of the chart."""
        columns = max(columns, 1)
        known_s = max(self.end_s - self.start_s, _SHORTEST_CHART_S)
        bar_columns = max(1, min(columns // known_s, _WIDEST_BAR_COLUMNS))
        bar_s = max(math.ceil(min(known_s, WINDOW_S) / columns), min(known_s // columns, 2))
        return TimeScale(columns // bar_columns, bar_s, bar_columns)

    def history(self, scale: TimeScale, at_least_s: int = 1) -> list[Period]:
        """A period per bar, oldest first, each reaching back `at_least_s` to smooth a rate.

        Bars end on multiples of `bar_s`, so a finished bar keeps its value as it moves left.
        """
        newest_end_s = math.ceil(self.end_s / scale.bar_s) * scale.bar_s
        periods = []
        for age in reversed(range(scale.bars)):
            end_s = newest_end_s - age * scale.bar_s
            periods.append(self._period(min(end_s - scale.bar_s, min(end_s, self.end_s) - at_least_s), end_s))
        return periods

    def _period(self, start_s: int, end_s: int) -> Period:
        seconds = range(max(start_s, self.start_s), min(end_s, self.end_s))
        samples = [sample for second in seconds for sample in self._samples.get(second, ())]
        return Period(len(seconds), samples)


def _heard_until(status: NodeStatus) -> float:
    return status.gateway.reported_at or status.at if status.gateway else status.at - _READING_LAG_S


def _started_at(status: NodeStatus) -> float | None:
    return status.gateway.started_at if status.gateway else status.watching_since


def _merged(histograms: list[Histogram]) -> Histogram:
    return histograms[0] if len(histograms) == 1 else Histogram.merged(histograms)
