"""Which workers take a request. It evens out the tokens in flight, and knows when there is no room."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stoker_core.protocol import Availability, Offer, Role

PREFILL_BACKLOG_STEPS = 16
_SHORT_PROMPT_STEPS = 2  # workers let these pass long prompts, so a backlog is no reason to hold them
RAMP_S = 10.0
_FIRST_RAMP_SHARE = 0.1
# Most answers end far short of `max_tokens`, so only this much is set aside. Preemption covers the rest.
RESERVED_OUTPUT_TOKENS = 256


@dataclass(eq=False)
class WorkerLoad:
    """What this gateway has in flight on one worker, for as long as one connection to it lasts."""

    offer: Offer
    prefill_tokens: int = 0  # prompts that have not given their first token
    backlog_tokens: int = 0  # the long ones among them
    decode_tokens: int = 0  # the context of each stream, growing with it
    kv_tokens: int = 0  # set aside for both, and for leases
    requests: int = 0
    returned_s: float | None = None  # when it came back from a restart, a stall or a cordon

    @property
    def id(self) -> str:
        return self.offer.worker_id

    @property
    def open(self) -> bool:
        return self.offer.availability is Availability.OPEN and not self.offer.stalled

    def share(self, now_s: float) -> float:
        """Of a full load. An empty worker would otherwise draw every request, each with a cold cache."""
        if self.returned_s is None:
            return 1.0
        return min(1.0, max(_FIRST_RAMP_SHARE, (now_s - self.returned_s) / RAMP_S))


@dataclass(frozen=True)
class Demand:
    model: str
    version: str
    known_tokens: int
    output_tokens: int  # at most
    affinity: bytes  # among equals, requests that share this go to the same worker
    sticky: bool = False  # the client asked for that, so it also outweighs a small difference in load
    avoid: frozenset[WorkerLoad] = field(default_factory=frozenset)
    resumed: bool = False  # it has begun, so neither load nor a cordon may turn it away
    one_worker: bool = False
    answering: bool = False  # the client has tokens, so the request must stay on its version

    @property
    def reserved_tokens(self) -> int:
        return self.known_tokens + min(self.output_tokens, RESERVED_OUTPUT_TOKENS)


class _Share:
    """One request's part of one worker's load."""

    def __init__(self, worker: WorkerLoad) -> None:
        self._worker = worker
        self._held = (0, 0, 0, 0)

    def hold(self, prefill_tokens: int, decode_tokens: int, kv_tokens: int) -> None:
        worker, (old_prefill, old_backlog, old_decode, old_kv) = self._worker, self._held
        backlog_tokens = 0 if _is_short(worker, prefill_tokens) else prefill_tokens
        worker.backlog_tokens += backlog_tokens - old_backlog
        worker.prefill_tokens += prefill_tokens - old_prefill
        worker.decode_tokens += decode_tokens - old_decode
        worker.kv_tokens += kv_tokens - old_kv
        worker.requests += bool(kv_tokens) - bool(old_kv)
        self._held = (prefill_tokens, backlog_tokens, decode_tokens, kv_tokens)


class Route:
    """A request's workers, and its load on them as it advances."""

    def __init__(self, demand: Demand, prefill: WorkerLoad, decode: WorkerLoad) -> None:
        self.prefill = prefill
        self.decode = decode
        self._demand = demand
        self._generated = 0
        self._on_prefill, self._on_decode = _Share(prefill), _Share(decode)
        known = demand.known_tokens
        if self.split:
            self._on_prefill.hold(known, 0, known)
        self._on_decode.hold(0 if self.split else known, known, demand.reserved_tokens)

    @property
    def split(self) -> bool:
        return self.prefill is not self.decode

    def advance(self, token_count: int) -> None:
        if self.split and not self._generated:
            self._on_prefill.hold(0, 0, self._demand.known_tokens)  # only the lease is left
        self._generated += token_count
        context = self._demand.known_tokens + self._generated
        self._on_decode.hold(0, context, max(context, self._demand.reserved_tokens))

    def move_to(self, worker: WorkerLoad) -> None:
        """The decode worker hands the stream on, as a prefill worker would. Any earlier hand-off has ended."""
        self.prefill, self._on_prefill = self.decode, self._on_decode
        self.decode, self._on_decode = worker, _Share(worker)
        self.advance(0)

    def redirect(self, worker: WorkerLoad) -> None:
        """Hand off to another worker than the one that was chosen."""
        self._on_decode.hold(0, 0, 0)
        self.decode, self._on_decode = worker, _Share(worker)
        self.advance(0)

    def handed_off(self) -> None:
        self._on_prefill.hold(0, 0, 0)

    def release(self) -> None:
        self._on_prefill.hold(0, 0, 0)
        self._on_decode.hold(0, 0, 0)


class Router:
    def __init__(self, now_s: Callable[[], float]) -> None:
        self._now_s = now_s
        self.workers: list[WorkerLoad] = []

    def refused_pairs(self) -> list[str]:
        """One line for each worker that cannot exchange KV with the first of its version, naming the field."""
        first: dict[tuple[str, str], Offer] = {}
        lines = []
        for offer in (worker.offer for worker in self.workers):
            other = first.setdefault((offer.model, offer.version), offer)
            if mismatch := other.kv_format.mismatch(offer.kv_format):
                lines.append(f"no KV moves between {other.worker_id} and {offer.worker_id}: {mismatch}")
        return lines

    def can_serve(self, demand: Demand) -> bool:
        """Whether some worker could take the request, were it idle."""
        return bool(self._decoders(demand))

    def has_memory_for(self, demand: Demand) -> bool:
        decoders = (worker for worker in self._decoders(demand) if _has_room(worker, demand.reserved_tokens))
        return any(_has_room(w, demand.known_tokens) for decode in decoders for w in self._prefillers(demand, decode))

    def route(self, demand: Demand) -> Route | None:
        """None when there is no room."""
        decoders = [w for w in self._decoders(demand) if demand.resumed or _has_room(w, demand.reserved_tokens)]
        for decode in self._by_cost(decoders, demand, _whole_load):
            prefillers = [w for w in self._prefillers(demand, decode) if demand.resumed or _can_prefill(w, demand)]
            if prefillers:
                return Route(demand, self._by_cost(prefillers, demand, lambda w: w.prefill_tokens)[0], decode)
        return None

    def refuge(self, demand: Demand, current: WorkerLoad) -> WorkerLoad | None:
        """Where a stream that `wants_to_leave` its worker can go on at once. With no such place, it stays."""
        workers = [w for w in self._decoders(demand) if w.open and w is not current]
        if not current.offer.availability.sheds_streams:  # only worth it for a better place, with its KV
            same_kv = [w for w in workers if w.offer.kv_format == current.offer.kv_format]
            workers = [w for w in same_kv if w.offer.role is not Role.PREFILL]
        with_room = [worker for worker in workers if _has_room(worker, demand.reserved_tokens)]
        return next(iter(self._by_cost(with_room, demand, _whole_load)), None)

    def _by_cost(
        self, workers: Iterable[WorkerLoad], demand: Demand, load: Callable[[WorkerLoad], int]
    ) -> list[WorkerLoad]:
        """Cheapest first. Rendezvous hashing orders equals, so every gateway prefers the same worker."""
        ranked = sorted(workers, key=lambda worker: hashlib.blake2b(demand.affinity + worker.id.encode()).digest())
        credit, now_s = demand.known_tokens // 2 if demand.sticky else 0, self._now_s()

        def cost(worker: WorkerLoad) -> tuple[float, bool]:
            tokens = load(worker) + demand.known_tokens - (credit if worker is ranked[0] else 0)
            return tokens / worker.share(now_s), worker.offer.role is Role.MIXED

        return sorted(ranked, key=cost)

    def _eligible(self, demand: Demand, kv_tokens: int) -> list[WorkerLoad]:
        return [
            worker
            for worker in self.workers
            if worker.offer.model == demand.model
            and worker.offer.version == demand.version
            and worker.offer.kv_tokens >= kv_tokens
            and not worker.offer.stalled
            and worker not in demand.avoid
        ]

    def _decoders(self, demand: Demand) -> list[WorkerLoad]:
        """With nobody in the decode pool who can take it, the prefill pool does both jobs."""
        eligible = self._eligible(demand, demand.known_tokens + demand.output_tokens)
        workers = [worker for worker in eligible if worker.open] or (eligible if demand.resumed else [])
        return [worker for worker in workers if worker.offer.role is not Role.PREFILL] or workers

    def _prefillers(self, demand: Demand, decode: WorkerLoad) -> list[WorkerLoad]:
        """Who may compute the prompt for `decode`. KV moves only where that spares a stream the interruption."""
        if decode.offer.role is Role.PREFILL or demand.one_worker:
            return [decode]
        is_mixed = decode.offer.role is Role.MIXED
        sources = (Role.PREFILL,) if is_mixed else (Role.PREFILL, Role.MIXED)
        others = [
            worker
            for worker in self._eligible(demand, demand.known_tokens)
            if worker.open and worker.offer.role in sources and worker.offer.kv_format == decode.offer.kv_format
        ]
        return [*others, decode] if is_mixed or not others else others


def _has_room(worker: WorkerLoad, kv_tokens: int) -> bool:
    return worker.requests < worker.offer.max_running and worker.kv_tokens + kv_tokens <= worker.offer.kv_tokens


def _is_short(worker: WorkerLoad, prompt_tokens: int) -> bool:
    return prompt_tokens <= _SHORT_PROMPT_STEPS * worker.offer.step_tokens


def _can_prefill(worker: WorkerLoad, demand: Demand) -> bool:
    has_time = worker.backlog_tokens < PREFILL_BACKLOG_STEPS * worker.offer.step_tokens
    return (has_time or _is_short(worker, demand.known_tokens)) and _has_room(worker, demand.known_tokens)


def _whole_load(worker: WorkerLoad) -> int:
    return worker.decode_tokens + worker.prefill_tokens


def wants_to_leave(worker: WorkerLoad) -> bool:
    """Of a stream: its worker is being drained, or now takes the large steps of the prefill pool."""
    return worker.offer.availability.sheds_streams or worker.offer.role is Role.PREFILL
