"""What clients experienced, second by second, as the gateways measured it."""

from collections.abc import Sequence

from msgspec import Struct, field

from stoker_fleet.histogram import Histogram
from stoker_fleet.routes import Misses
from stoker_fleet.tracing import Phase

HISTORY_S = 300
MAX_SHAPES = 4096  # of each model, at each gateway


class RequestShape(Struct, array_like=True):
    """A request as the planner replays it. It may still be running, or have been turned away."""

    at: float  # Unix time of its arrival
    prompt_tokens: int
    max_tokens: int
    cached_tokens: int = 0
    output_tokens: int = 0
    finished: bool = False  # so `output_tokens` is its whole answer


class VersionTraffic(Struct):
    """One gateway's requests to one version, since the release with this serial was published."""

    model: str
    version: str
    serial: int
    completed: int = 0
    failed: int = 0
    cut_short: int = 0
    output_tokens: int = 0  # of completed requests
    ttft: Histogram = field(default_factory=Histogram)
    inter_token: Histogram = field(default_factory=Histogram)
    malformed_calls: int = 0  # completed answers with a tool call that did not parse


class TrafficSample(Struct, omit_defaults=True):
    """One gateway's traffic in one second. A second in which nothing happened has no sample."""

    second: int  # Unix time
    completed: int = 0
    rejected: int = 0  # for lack of capacity: 429 and 503
    failed: int = 0  # the fleet's fault, not the client's
    cancelled: int = 0
    prompt_tokens: int = 0  # counted at a request's first token, as are `cached_tokens`
    cached_tokens: int = 0
    output_tokens: int = 0
    ttft: Histogram = field(default_factory=Histogram)
    inter_token: Histogram = field(default_factory=Histogram)
    misses: Misses = field(default_factory=Misses)  # they add up to `prompt_tokens` less `cached_tokens`
    phases: dict[Phase, Histogram] = {}  # a request's time in each, counted when that phase ends

    @classmethod
    def merged(cls, samples: Sequence["TrafficSample"]) -> "TrafficSample":
        """The sum over any seconds and gateways."""
        misses = Misses()
        for sample in samples:
            misses.add(sample.misses)
        return cls(
            second=max((sample.second for sample in samples), default=0),
            completed=sum(sample.completed for sample in samples),
            rejected=sum(sample.rejected for sample in samples),
            failed=sum(sample.failed for sample in samples),
            cancelled=sum(sample.cancelled for sample in samples),
            prompt_tokens=sum(sample.prompt_tokens for sample in samples),
            cached_tokens=sum(sample.cached_tokens for sample in samples),
            output_tokens=sum(sample.output_tokens for sample in samples),
            ttft=Histogram.merged(sample.ttft for sample in samples),
            inter_token=Histogram.merged(sample.inter_token for sample in samples),
            misses=misses,
            phases={
                phase: Histogram.merged(parts)
                for phase in Phase
                if (parts := [sample.phases[phase] for sample in samples if phase in sample.phases])
            },
        )
