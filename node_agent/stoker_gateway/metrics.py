"""Measures requests as clients see them, for Prometheus and for the console."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from functools import partial

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from stoker_fleet.histogram import Histogram as Latencies
from stoker_fleet.histogram import gaps_s
from stoker_fleet.routes import Misses
from stoker_fleet.tracing import Phase
from stoker_fleet.traffic import HISTORY_S, TrafficSample
from stoker_gateway.backend import Backend, Delta, GenerationRequest
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.prompt_count import PromptCount
from stoker_gateway.tracing.backend import outcome_of

log = logging.getLogger(__name__)

_LATENCY_BUCKETS_S = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.35, 0.5, 1, 2, 3.5, 5, 10, 20, 60)
_OUTCOMES = ("completed", "cancelled", "rejected", "failed", "invalid")


class TrafficLog:
    def __init__(self) -> None:
        self._samples: deque[TrafficSample] = deque(maxlen=HISTORY_S)

    def now(self) -> TrafficSample:
        second = int(time.time())
        if not self._samples or self._samples[-1].second < second:
            self._samples.append(TrafficSample(second))
        return self._samples[-1]

    def since(self, second: int) -> list[TrafficSample]:
        return [sample for sample in self._samples if sample.second >= second]


class PhaseMeter:
    def __init__(self, models: Iterable[str], traffic: TrafficLog, registry: CollectorRegistry) -> None:
        self._traffic = traffic
        description, buckets = "A request's time in each phase", (0.001, *_LATENCY_BUCKETS_S, 180, 600)
        seconds = Histogram("stoker_phase_seconds", description, ("model", "phase"), registry=registry, buckets=buckets)
        self._series = {(model, phase): seconds.labels(model, phase.value) for model in models for phase in Phase}

    def count(self, model: str, phase: Phase, seconds: float) -> None:
        self._traffic.now().phases.setdefault(phase, Latencies()).add(seconds)
        if series := self._series.get((model, phase)):
            series.observe(seconds)


class MeasuredBackend:
    def __init__(self, inner: Backend, traffic: TrafficLog, registry: CollectorRegistry) -> None:
        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"stoker_{name}", description, ("model", *labels), registry=registry)

        def histogram(name: str, description: str) -> Histogram:
            return Histogram(f"stoker_{name}", description, ("model",), registry=registry, buckets=_LATENCY_BUCKETS_S)

        self._inner = inner
        self.traffic = traffic
        self._requests = counter("requests", "Requests that have ended", "outcome")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of requests that gave a first token")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens found in any tier or on a peer")
        self._missed_tokens = counter("missed_tokens", "Prompt tokens that were computed", "cause")
        self._output_tokens = counter("output_tokens", "Tokens generated")
        self._ttft = histogram("time_to_first_token_seconds", "From a request's arrival to its first token")
        self._inter_token = histogram("inter_token_latency_seconds", "Between a request's tokens")
        for model in inner.models():  # so that every series exists from the start
            for outcome in _OUTCOMES:
                self._requests.labels(model, outcome)
            for cause in Misses.__struct_fields__:
                self._missed_tokens.labels(model, cause)
            for metric in (
                self._prompt_tokens,
                self._cached_tokens,
                self._output_tokens,
                self._ttft,
                self._inter_token,
            ):
                metric.labels(model)

    def models(self) -> list[str]:
        return self._inner.models()

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        model = request.model if request.model in self.models() else ""  # clients must not mint label values
        output_tokens, inter_token = self._output_tokens.labels(model), self._inter_token.labels(model)
        outcome, counted, last_s = "cancelled", 0, time.monotonic()
        started, prompt = False, PromptCount(partial(self._count_prompt, model))
        try:
            async with aclosing(self._inner.generate(request)) as deltas:
                async for delta in deltas:
                    sample, now_s = self.traffic.now(), time.monotonic()
                    new_tokens = delta.usage.completion_tokens - counted
                    if not started:
                        sample.ttft.add(now_s - last_s)
                        self._ttft.labels(model).observe(now_s - last_s)
                        started, last_s = True, now_s
                    elif new_tokens:
                        for gap_s in gaps_s(now_s - last_s, new_tokens):
                            sample.inter_token.add(gap_s)
                            inter_token.observe(gap_s)
                        last_s = now_s
                    prompt.note(delta)
                    sample.output_tokens += new_tokens
                    output_tokens.inc(new_tokens)
                    counted += new_tokens
                    if delta.finish_reason:
                        outcome = "completed"
                    yield delta
        except Exception as error:
            outcome = outcome_of(error, started=started).value
            if outcome == "failed":
                log.warning("%s failed after %d tokens: %s", request.id, counted, error)
            raise
        finally:
            prompt.settle()
            self._count_ending(model, outcome)

    def _count_prompt(self, model: str, delta: Delta) -> None:
        sample, usage = self.traffic.now(), delta.usage
        sample.prompt_tokens += usage.prompt_tokens
        sample.cached_tokens += usage.cached_tokens
        self._prompt_tokens.labels(model).inc(usage.prompt_tokens)
        self._cached_tokens.labels(model).inc(usage.cached_tokens)
        if record := delta.placement.record:
            sample.misses.add(record.misses)
            for cause, tokens in msgspec.structs.asdict(record.misses).items():
                self._missed_tokens.labels(model, cause).inc(tokens)

    def _count_ending(self, model: str, outcome: str) -> None:
        self._requests.labels(model, outcome).inc()
        if outcome != "invalid":
            sample = self.traffic.now()
            setattr(sample, outcome, getattr(sample, outcome) + 1)


class LoadCollector(Collector):
    """The router's own counts, read at each scrape."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[GaugeMetricFamily]:
        dispatcher = self._dispatcher
        yield GaugeMetricFamily("stoker_requests_active", "Requests that have a worker", dispatcher.active)
        yield GaugeMetricFamily("stoker_requests_waiting", "Requests waiting for room", dispatcher.admission.waiting)
        labels = ("model", "worker", "role", "phase")
        in_flight = GaugeMetricFamily("stoker_tokens_in_flight", "This gateway's load on each worker", labels=labels)
        tokens: dict[tuple[str, ...], int] = defaultdict(int)  # a worker has two processes during a reload
        for worker in dispatcher.router.workers:
            identity = (worker.offer.model, worker.id, worker.offer.role.value)
            tokens[*identity, "prefill"] += worker.prefill_tokens
            tokens[*identity, "decode"] += worker.decode_tokens
        for series, count in tokens.items():
            in_flight.add_metric(series, count)
        yield in_flight
