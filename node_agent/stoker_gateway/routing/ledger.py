"""The record of where requests went and why, and of what they missed."""

from collections import Counter, defaultdict, deque
from collections.abc import Set
from itertools import islice

from stoker_core.cache_report import TierName
from stoker_fleet.routes import (
    MAX_HOT_PREFIXES,
    MAX_ROUTE_RECORDS,
    HotPrefix,
    Misses,
    Reason,
    RouteRecord,
    RoutesQuery,
    RoutingReport,
)
from stoker_gateway.routing.load import Demand
from stoker_gateway.routing.popularity import Prefix
from stoker_gateway.routing.route import Route
from stoker_gateway.routing.router import Router

_MAX_HOLDERS = 8


class RouteLedger:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._records: deque[RouteRecord] = deque(maxlen=MAX_ROUTE_RECORDS)
        self._reasons: Counter[Reason] = Counter()
        self._misses: dict[str, Misses] = defaultdict(Misses)

    def record(self, request_id: str, demand: Demand, route: Route, cached_tokens: int, at: float) -> RouteRecord:
        """At the first token."""
        quote = route.choice.quote
        kv_format, prompt = quote.worker.offer.kv_format, demand.prompt
        keys, size = prompt.under(kv_format), kv_format.block_size
        own = max(cached_tokens, quote.reach.disk)
        held = max(own, quote.held_tokens)
        seen = self._router.ghosts.end_of_run(keys, held // size) * size
        misses = Misses(len(prompt.token_ids) - seen, seen - held, held - own, own - cached_tokens)
        if cached_tokens:
            reused = keys[: cached_tokens // size]
            self._router.popularity.note_hit(demand.model, reused, cached_tokens, prompt.token_ids, at)
        return self._enter(request_id, route, len(prompt.token_ids), cached_tokens, misses, at)

    def record_estimate(
        self, request_id: str, route: Route, prompt_tokens: int, cached_tokens: int, at: float
    ) -> RouteRecord:
        """Of a prompt that was routed by an estimate of its tokens, once its server has counted them."""
        quote, demand = route.choice.quote, route.demand
        scale = prompt_tokens / demand.known_tokens
        size = quote.worker.offer.kv_format.block_size
        if blocks := min(cached_tokens * demand.known_tokens // max(1, prompt_tokens), demand.known_tokens - 1) // size:
            keys = demand.prompt.under(quote.worker.offer.kv_format)[:blocks]
            self._router.popularity.note_hit(demand.model, keys, blocks * size, demand.prompt.token_ids, at)
        own = min(prompt_tokens, max(cached_tokens, int(quote.reach.disk * scale)))
        held = min(prompt_tokens, max(own, int(quote.held_tokens * scale)))
        misses = Misses(new=prompt_tokens - held, evicted=own - cached_tokens, routed_away=held - own)
        return self._enter(request_id, route, prompt_tokens, cached_tokens, misses, at)

    def _enter(
        self, request_id: str, route: Route, prompt_tokens: int, cached_tokens: int, misses: Misses, at: float
    ) -> RouteRecord:
        quote, runner_up, reason = route.choice
        self._reasons[reason] += 1
        self._misses[quote.worker.id].add(misses)
        record = RouteRecord(
            request_id=request_id,
            at=at,
            model=route.demand.model,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            misses=misses,
            reason=reason,
            chosen=quote.as_bid(),
            runner_up=runner_up.as_bid() if runner_up else None,
            decode=route.decode.id,
        )
        self._records.append(record)
        return record

    def keep_only(self, worker_ids: Set[str]) -> None:
        for worker_id in self._misses.keys() - worker_ids:
            del self._misses[worker_id]

    def find(self, query: RoutesQuery) -> list[RouteRecord]:
        newest = (record for record in reversed(self._records) if query.request_id in ("", record.request_id))
        return list(islice(newest, query.count))[::-1]

    def report(self, at: float) -> RoutingReport:
        router = self._router
        return RoutingReport(
            policy=router.policy.name,
            indexed_blocks=sum(len(worker.index) for worker in router.workers),
            resyncs=sum(worker.index.gaps for worker in router.workers),
            reasons=dict(self._reasons),
            misses=dict(self._misses),
            hot_prefixes=[self._describe(prefix) for prefix in router.popularity.hottest(MAX_HOT_PREFIXES, at)],
        )

    def _describe(self, prefix: Prefix) -> HotPrefix:
        tiers = {w.id: tier for w in self._router.workers if (tier := w.index.fastest_tier(prefix.key))}
        holders = sorted(tiers.items(), key=lambda holder: list(TierName).index(holder[1]))[:_MAX_HOLDERS]
        short_id = f"{prefix.key % 2**32:08x}"
        return HotPrefix(short_id, prefix.model, prefix.tokens, prefix.hits, prefix.last_hit_at, dict(holders))
