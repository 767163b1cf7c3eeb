"""Which workers take a request. It evens out the tokens in flight, and knows when there is no room."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from stoker_core.protocol import Offer, Role

PREFILL_BACKLOG_STEPS = 16
# Most answers end far short of `max_tokens`, so only this much is set aside. Preemption covers the rest.
RESERVED_OUTPUT_TOKENS = 256


@dataclass(eq=False)
class WorkerLoad:
    """What this gateway has in flight on one worker, for as long as one connection to it lasts."""

    offer: Offer
    prefill_tokens: int = 0  # prompts that have not given their first token
    decode_tokens: int = 0  # the context of each stream, growing with it
    kv_tokens: int = 0  # set aside for both, and for leases
    requests: int = 0

    @property
    def id(self) -> str:
        return self.offer.worker_id


@dataclass(frozen=True)
class Demand:
    model: str
    weights: str  # a request stays on one version
    known_tokens: int
    output_tokens: int  # at most
    affinity: bytes  # among equals, requests that share this go to the same worker
    sticky: bool = False  # the client asked for that, so it also outweighs a small difference in load
    avoid: frozenset[WorkerLoad] = field(default_factory=frozenset)

    @property
    def reserved_tokens(self) -> int:
        return self.known_tokens + min(self.output_tokens, RESERVED_OUTPUT_TOKENS)


class _Share:
    """One request's part of one worker's load."""

    def __init__(self, worker: WorkerLoad) -> None:
        self._worker = worker
        self._held = (0, 0, 0)

    def hold(self, prefill_tokens: int, decode_tokens: int, kv_tokens: int) -> None:
        worker, (old_prefill, old_decode, old_kv) = self._worker, self._held
        worker.prefill_tokens += prefill_tokens - old_prefill
        worker.decode_tokens += decode_tokens - old_decode
        worker.kv_tokens += kv_tokens - old_kv
        worker.requests += bool(kv_tokens) - bool(old_kv)
        self._held = (prefill_tokens, decode_tokens, kv_tokens)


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

    def handed_off(self) -> None:
        self._on_prefill.hold(0, 0, 0)

    def release(self) -> None:
        self._on_prefill.hold(0, 0, 0)
        self._on_decode.hold(0, 0, 0)


class Router:
    def __init__(self) -> None:
        self.workers: list[WorkerLoad] = []

    def conflict(self, offer: Offer) -> str | None:
        """Why a worker may not join at all. One name must not answer from two sets of weights."""
        for other in self.workers:
            mine, theirs = offer.kv_format.weights, other.offer.kv_format.weights
            if other.offer.model == offer.model and mine != theirs:
                return f"weights differs from {other.id}'s ({mine} and {theirs})"
        return None

    def refused_pairs(self) -> list[str]:
        """One line for each worker that cannot exchange KV with the first of its model, naming the field."""
        first: dict[str, Offer] = {}
        lines = []
        for offer in (worker.offer for worker in self.workers):
            other = first.setdefault(offer.model, offer)
            if mismatch := other.kv_format.mismatch(offer.kv_format):
                lines.append(f"no KV moves between {other.worker_id} and {offer.worker_id}: {mismatch}")
        return lines

    def can_serve(self, demand: Demand) -> bool:
        """Whether some worker could take the request, were it idle."""
        return bool(self._decoders(demand))

    def route(self, demand: Demand, *, overfill: bool = False) -> Route | None:
        """None when there is no room. With `overfill`, for a request that has already begun, load is no obstacle."""
        decoders = [w for w in self._decoders(demand) if overfill or _has_room(w, demand.reserved_tokens)]
        for decode in _by_cost(decoders, demand, lambda w: w.decode_tokens + w.prefill_tokens):
            prefillers = [w for w in self._prefillers(demand, decode) if overfill or _can_prefill(w, demand)]
            if prefillers:
                return Route(demand, _by_cost(prefillers, demand, lambda w: w.prefill_tokens)[0], decode)
        return None

    def _eligible(self, demand: Demand, kv_tokens: int) -> list[WorkerLoad]:
        return [
            worker
            for worker in self.workers
            if worker.offer.model == demand.model
            and worker.offer.kv_format.weights == demand.weights
            and worker.offer.kv_tokens >= kv_tokens
            and worker not in demand.avoid
        ]

    def _decoders(self, demand: Demand) -> list[WorkerLoad]:
        """With nobody in the decode pool who can take it, the prefill pool does both jobs."""
        eligible = self._eligible(demand, demand.known_tokens + demand.output_tokens)
        return [worker for worker in eligible if worker.offer.role is not Role.PREFILL] or eligible

    def _prefillers(self, demand: Demand, decode: WorkerLoad) -> list[WorkerLoad]:
        """Who may compute the prompt for `decode`. KV moves only where that spares a stream the interruption."""
        if decode.offer.role is Role.PREFILL:
            return [decode]
        is_mixed = decode.offer.role is Role.MIXED
        sources = (Role.PREFILL,) if is_mixed else (Role.PREFILL, Role.MIXED)
        others = [
            worker
            for worker in self._eligible(demand, demand.known_tokens)
            if worker.offer.role in sources and worker.offer.kv_format == decode.offer.kv_format
        ]
        return [*others, decode] if is_mixed or not others else others


def _has_room(worker: WorkerLoad, kv_tokens: int) -> bool:
    return worker.requests < worker.offer.max_running and worker.kv_tokens + kv_tokens <= worker.offer.kv_tokens


def _can_prefill(worker: WorkerLoad, demand: Demand) -> bool:
    backlog_tokens = PREFILL_BACKLOG_STEPS * worker.offer.step_tokens
    return worker.prefill_tokens < backlog_tokens and _has_room(worker, demand.known_tokens)


def _by_cost(workers: Iterable[WorkerLoad], demand: Demand, load: Callable[[WorkerLoad], int]) -> list[WorkerLoad]:
    """Cheapest first. Rendezvous hashing orders equals, so every gateway prefers the same worker."""
    ranked = sorted(workers, key=lambda worker: hashlib.blake2b(demand.affinity + worker.id.encode()).digest())
    credit = demand.known_tokens // 2 if demand.sticky else 0
    return sorted(ranked, key=lambda w: (load(w) - (credit if w is ranked[0] else 0), w.offer.role is Role.MIXED))
