"""The requests that a gateway remembers: all that are live, the last few, and the slowest."""

import heapq
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from msgspec.structs import replace

from stoker_fleet.tracing import (
    MAX_FOUND,
    SHORT_ID_CHARS,
    WINDOW_S,
    Outcome,
    Phase,
    RequestRecord,
    RequestsQuery,
    Selection,
    TraceReport,
    selected,
)
from stoker_gateway.backend import GenerationRequest
from stoker_gateway.tracing.paths import PathLog
from stoker_gateway.tracing.trace import Trace

MAX_RECENT = MAX_FOUND
SLOWEST_KEPT_S = 900
SLOWEST_REPORTED = 10
MAX_TENANTS = 8  # in a report
_SLICE_S = 5  # the windows move in these steps, and each step keeps its `SLOWEST_REPORTED`


@dataclass(eq=False, slots=True)
class LiveRequest:
    id: str
    key: str
    model: str
    tenant: str
    trace: Trace
    arrived_at: float
    waiting_since_s: float | None  # for its next token; None while the client has yet to take the last
    cancel: Callable[[], None] | None = None  # while it is live
    cancelled: bool = False  # by an operator
    cached_tokens: int = 0
    output_tokens: int = 0
    ttft_s: float | None = None
    longest_wait_s: float = 0.0

    def longest_wait_by(self, now_s: float) -> float:
        waiting_s = 0.0 if self.waiting_since_s is None else now_s - self.waiting_since_s
        return max(self.longest_wait_s, waiting_s)


@dataclass
class _Slice:
    number: int
    slowest: list[tuple[float, str, RequestRecord]] = field(default_factory=list)  # a heap
    computed: Counter[str] = field(default_factory=Counter)  # tokens, by tenant


class RequestBook:
    def __init__(self, node: str, now_s: Callable[[], float], on_phase: Callable[[str, Phase, float], None]) -> None:
        self._node = node
        self.now_s = now_s
        self._on_phase = on_phase
        self.paths = PathLog(now_s)
        self._live: dict[str, LiveRequest] = {}  # oldest first; admission bounds them
        self._recent: deque[RequestRecord] = deque(maxlen=MAX_RECENT)
        self._slices: deque[_Slice] = deque(maxlen=SLOWEST_KEPT_S // _SLICE_S)

    def open(self, request: GenerationRequest, model: str) -> LiveRequest:
        trace = Trace(self.now_s, partial(self._on_phase, model), self.paths.add)
        public_id = request.public_id or request.id
        live = LiveRequest(public_id, request.id, model, request.tenant, trace, time.time(), trace.began_s)
        self._live[live.key] = live
        return live

    def count_computed(self, tenant: str, tokens: int) -> None:
        if tokens:
            self._current_slice().computed[tenant] += tokens

    def close(self, live: LiveRequest, outcome: Outcome, error: str | None) -> None:
        if self._live.pop(live.key, None) is None:
            return
        live.cancel = None  # it refers to `live`, and the cycle would keep the request's task until a collection
        record = self._record(live, outcome, live.trace.end(counts=outcome is not Outcome.INVALID), error)
        self._recent.append(record)
        self.count_computed(live.tenant, live.output_tokens)
        if outcome is not Outcome.INVALID:
            heap = self._current_slice().slowest
            heapq.heappush(heap, (record.longest_wait_s, record.key, record))
            if len(heap) > SLOWEST_REPORTED:
                heapq.heappop(heap)

    def cancel(self, key: str) -> RequestRecord | None:
        """As it was, or None if it is not live."""
        if (live := self._live.get(key)) is None or live.cancel is None:
            return None
        record, live.cancelled = self._snapshot(live), True
        live.cancel()
        return record

    def find(self, query: RequestsQuery) -> list[RequestRecord]:
        if wanted := query.request_id:
            live = [self._snapshot(each) for each in self._live.values() if _is_called(each, wanted)]
            ended = {r.key: r for r in (*self._recent, *self._ended_slow(SLOWEST_KEPT_S)) if _is_called(r, wanted)}
            return selected([*live, *ended.values()], query)
        if query.which is Selection.LIVE:
            return [self._snapshot(live) for live in islice(self._live.values(), query.count)]
        if query.which is Selection.RECENT:
            return selected(islice(reversed(self._recent), query.count), query)
        return self._slowest(query.count, SLOWEST_KEPT_S)

    def report(self) -> TraceReport:
        computed = sum((each.computed for each in self._slices_of(WINDOW_S)), Counter[str]())
        slowest = self._slowest(SLOWEST_REPORTED, WINDOW_S)
        return replace(self.paths.report(), slowest=slowest, computed_by_tenant=dict(computed.most_common(MAX_TENANTS)))

    def _slowest(self, count: int, window_s: float) -> list[RequestRecord]:
        """A request that is stuck counts before it ends."""
        now_s = self.now_s()
        live = heapq.nlargest(count, self._live.values(), key=lambda each: each.longest_wait_by(now_s))
        records = [*map(self._snapshot, live), *self._ended_slow(window_s)]
        return selected(records, RequestsQuery(Selection.SLOWEST, count))

    def _ended_slow(self, window_s: float) -> Iterator[RequestRecord]:
        return (record for each in self._slices_of(window_s) for _, _, record in each.slowest)

    def _slices_of(self, window_s: float) -> Iterator[_Slice]:
        first = (self.now_s() - window_s) // _SLICE_S
        return (each for each in self._slices if each.number >= first)

    def _current_slice(self) -> _Slice:
        number = int(self.now_s() // _SLICE_S)
        if not self._slices or self._slices[-1].number < number:
            self._slices.append(_Slice(number))
        return self._slices[-1]

    def _snapshot(self, live: LiveRequest) -> RequestRecord:
        return self._record(live, Outcome.RUNNING, live.trace.elapsed_s, None)

    def _record(self, live: LiveRequest, outcome: Outcome, elapsed_s: float, error: str | None) -> RequestRecord:
        return RequestRecord(
            id=live.id,
            node=self._node,
            model=live.model,
            arrived_at=live.arrived_at,
            outcome=outcome,
            prompt_tokens=live.trace.prompt_tokens,
            cached_tokens=live.cached_tokens,
            output_tokens=live.output_tokens,
            ttft_s=None if live.ttft_s is None else round(live.ttft_s, 5),
            elapsed_s=round(elapsed_s, 5),
            spans=live.trace.spans,
            route=live.trace.route,
            error=error,
            key=live.key,
            tenant=live.tenant,
            longest_wait_s=round(live.longest_wait_by(live.trace.began_s + elapsed_s), 5),
        )


def _is_called(request: LiveRequest | RequestRecord, name: str) -> bool:
    return name in (request.id, request.key) or (len(name) >= SHORT_ID_CHARS and request.key.startswith(name))
