"""Which workers can take a request, and whether there is room."""

from collections.abc import Callable, Sequence
from itertools import count

from stoker_core.protocol import Offer, Role
from stoker_gateway.routing.index import Ghosts
from stoker_gateway.routing.load import Demand, WorkerLoad, is_short
from stoker_gateway.routing.policies import Cheapest, Policy, choose
from stoker_gateway.routing.popularity import Popularity
from stoker_gateway.routing.quotes import Quote, Survey
from stoker_gateway.routing.route import Route

PREFILL_BACKLOG_STEPS = 16
_BACKGROUND_KV_SHARE = 0.5  # more would evict the prefixes of other requests


class Router:
    def __init__(self, now_s: Callable[[], float], policy: Policy | None = None) -> None:
        self._now_s = now_s
        self._turns = count(1)
        self.policy = policy or Cheapest()
        self.popularity = Popularity()
        self.ghosts = Ghosts()
        self.workers: list[WorkerLoad] = []
        self.inter_token_target_s: Callable[[], float | None] = lambda: None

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

    def has_own(self, demand: Demand) -> bool:
        """Whether a worker that is reserved for its tenant could take the request, were it idle."""
        if not demand.tenant or not any(worker.reserved_for for worker in self.workers):
            return False
        fitting = self._eligible(demand, demand.known_tokens + demand.output_tokens)
        return any(worker.reserved_for and worker.open for worker in fitting)

    def has_memory_for(self, demand: Demand) -> bool:
        decoders = (worker for worker in self._decoders(demand) if _has_room(worker, demand))
        prefillers = (worker for decode in decoders for worker in self._prefillers(demand, decode))
        return any(_has_room(worker, demand, demand.known_tokens) for worker in prefillers)

    def background_room(self, model: str) -> int:
        """How many queued items its workers could hold now, those that they have included."""
        return sum(worker.background_slots for worker in self.workers if worker.offer.model == model)

    def route(self, demand: Demand) -> Route | None:
        """None when there is no room."""
        decoders = [w for w in self._decoders(demand) if demand.resumed or _has_room(w, demand)]
        if demand.in_flood and (target_s := self.inter_token_target_s()):
            decoders = [w for w in decoders if w.pace.has_room(self._now_s(), target_s, w.offer.max_running)]
        if not decoders:
            return None
        survey = self._survey(demand)
        one_pool = demand.one_worker or len({w.offer.role for w in self._eligible(demand, 0) if w.open}) <= 1
        ranked = self._rank(survey.to_do_both(decoders) if one_pool else survey.to_take_over(decoders))
        # KV crosses zones only where the request would otherwise wait.
        for one_zone in (True, False) if survey.zoned and not one_pool else (False,):
            for place, decode in enumerate(quote.worker for quote in ranked):
                if one_pool:
                    able = self._able(ranked[place : place + 2], demand)
                else:
                    prefillers = [w for w in self._prefillers(demand, decode) if not one_zone or w.zone == decode.zone]
                    able = self._able(survey.to_prefill(prefillers), demand)
                    # Its tenant does not wait for the shared prefill pool.
                    if not able and decode.reserved_for and not decode.offer.needs_partner:
                        able = self._able(survey.to_prefill([decode]), demand)
                if able and (able[0].worker is decode or not one_pool):
                    if not demand.background:
                        decode.last_turn = able[0].worker.last_turn = next(self._turns)
                    return Route(demand, choose(self.policy, able), decode)
        return None

    def refuge(self, demand: Demand, current: WorkerLoad) -> WorkerLoad | None:
        """Where a stream that `wants_to_leave` its worker can go on at once. With no such place, it stays."""
        workers = [w for w in self._decoders(demand) if w.open and w is not current]
        if not current.offer.availability.sheds_streams:  # only worth it for a better place, with its KV
            same_kv = [w for w in workers if w.offer.kv_format == current.offer.kv_format]
            workers = [w for w in same_kv if w.offer.role is not Role.PREFILL]
        # Queued work can wait on any worker, and must not hold up a drain.
        with_room = [worker for worker in workers if demand.background or _has_room(worker, demand)]
        if not with_room:
            return None
        near = [worker for worker in with_room if worker.zone == current.zone]
        return self._rank(self._survey(demand).to_take_over(near or with_room))[0].worker

    def _rank(self, quotes: Sequence[Quote]) -> list[Quote]:
        """A tenant's own workers come first. Nobody else's are ever quoted."""
        return sorted(self.policy.rank(quotes), key=lambda quote: not quote.worker.reserved_for)

    def _able(self, quotes: Sequence[Quote], demand: Demand) -> list[Quote]:
        able = [quote for quote in quotes if demand.resumed or _can_prefill(quote, demand)]
        return self.policy.rank([quote for quote in able if quote.worker.reserved_for] or able)

    def _survey(self, demand: Demand) -> Survey:
        return Survey(demand, self._eligible(demand, 0), self.popularity, self._now_s())

    def _eligible(self, demand: Demand, kv_tokens: int) -> list[WorkerLoad]:
        tenant, shares = demand.tenant, not demand.own_only
        return [
            worker
            for worker in self.workers
            if worker.offer.model == demand.model
            and worker.offer.version == demand.version
            and worker.offer.kv_tokens >= kv_tokens
            and not worker.offer.stalled
            and worker not in demand.avoid
            and (worker.reserved_for == tenant if worker.reserved_for else shares)
        ]

    def _decoders(self, demand: Demand) -> list[WorkerLoad]:
        """With nobody in the decode pool who can take it, the prefill pool does both jobs."""
        eligible = self._eligible(demand, demand.known_tokens + demand.output_tokens)
        workers = [worker for worker in eligible if worker.open] or (eligible if demand.resumed else [])
        if workers and workers[0].offer.needs_partner:
            has_partner = any(worker.offer.role is Role.PREFILL for worker in workers)
            return [worker for worker in workers if has_partner and worker.offer.role is Role.DECODE]
        if demand.background:  # it fills whichever pool is idle
            return workers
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


def _has_room(worker: WorkerLoad, demand: Demand, kv_tokens: int | None = None) -> bool:
    kv_tokens, pool_tokens = kv_tokens or demand.reserved_tokens, worker.offer.kv_tokens
    if not demand.background:
        # Where its price is known, a wait in the server's own queue may be cheaper than a miss elsewhere.
        queues = worker.turnover.is_known and not demand.in_flood
        return worker.requests < worker.offer.max_running * (1 + queues) and worker.kv_tokens + kv_tokens <= pool_tokens
    held_tokens = worker.background.kv_tokens
    most_tokens = min(pool_tokens - worker.kv_tokens, pool_tokens * (_BACKGROUND_KV_SHARE if held_tokens else 1))
    return worker.background.requests < worker.background_slots and held_tokens + kv_tokens <= most_tokens


def _can_prefill(quote: Quote, demand: Demand) -> bool:
    worker = quote.worker
    if demand.in_flood and worker.prefill_tokens >= worker.offer.step_tokens:
        return False
    has_time = worker.backlog_tokens < PREFILL_BACKLOG_STEPS * worker.offer.step_tokens
    return (has_time or is_short(worker, round(quote.work))) and _has_room(worker, demand, demand.known_tokens)
