"""The KV cache of the fleet, or of one worker: now, over the last minute, and as series for charts."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import dropwhile
from operator import attrgetter
from typing import Literal

from stoker_console.ui.figures import cache_health
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.traffic import WINDOW_S
from stoker_console.ui.figures.warnings import FleetWarning, warnings_of
from stoker_console.ui.figures.workers import Worker
from stoker_core.cache_report import KvReport, TierName
from stoker_fleet.cache_history import SAMPLE_S, CacheSample, TierSample
from stoker_fleet.known import native
from stoker_fleet.routes import HotPrefix, Misses, RoutingReport
from stoker_fleet.state import ClusterProcess, State
from stoker_fleet.view import NodeView

PEERS: Literal["peers"] = "peers"
Source = TierName | Literal["peers"]
Slots = dict[int, CacheSample | None]  # by Unix time in `SAMPLE_S`

_SLOTS = 60
_UNSETTLED_SLOTS = 2  # the newest, which a report on its way may still change
_MOST_WORKERS_AT_ONCE = 32  # whose whole history is added up while a screen is drawn
_LISTED_LEASES = 6
_SHORTEST_CHART_SLOTS = 15
_SMOOTHING_SLOTS = 4
_WIDEST_BAR_COLUMNS = 4
_SECOND_OF = attrgetter("second")
_SIZE_FIELDS = TierSample._fields.index("hit_tokens_per_s")
_EVICTIONS_FIELD = TierSample._fields.index("evicted_blocks_per_s")


def hit_share(sample: CacheSample | None, source: Source | None = None) -> float | None:
    """Of prompt tokens; from every source, unless one is given."""
    if sample is None or not sample.prompt_tokens_per_s:
        return None
    hits: dict[Source, float] = {name: tier.hit_tokens_per_s for name, tier in sample.tiers.items()}
    hits[PEERS] = sample.peer_tokens_per_s
    return min(1.0, (hits.get(source, 0) if source else sum(hits.values())) / sample.prompt_tokens_per_s)


def fill_share(tier: TierSample) -> float:
    return tier.used_bytes / tier.capacity_bytes


def survival_s(tier: TierSample) -> float | None:
    """From a block's last use to its eviction, on average. The cluster's store does not say."""
    known = tier.evicted_blocks_per_s and tier.evicted_idle_s_per_s
    return tier.evicted_idle_s_per_s / tier.evicted_blocks_per_s if known else None


def tier_of(sample: CacheSample | None, name: TierName) -> TierSample | None:
    return sample.tiers.get(name) if sample else None


class CacheFigures:
    """Sums over the workers that are reporting; None when none is."""

    def __init__(self, fleet: FleetFigures, worker: Worker | None = None, settled: Slots | None = None) -> None:
        """`settled` keeps a large fleet's sums of past slots from one view to the next; `catch_up` fills it."""
        self.fleet, self.worker = fleet, worker
        self._settled = {} if settled is None else settled
        self.workers = [worker] if worker else fleet.workers
        self._rates = [rates for each in self.workers if (rates := each.native_rates) and rates.cache]
        self.reporting = len(self._rates)
        self.now = _over_workers([rates.cache for rates in self._rates if rates.cache])
        self.tiers = [name for name in TierName if tier_of(self.now, name)]
        self.sources: list[Source] = [*self.tiers, PEERS] if self.now else []
        self.is_large = self.reporting > _MOST_WORKERS_AT_ONCE
        self._series: dict[int, list[CacheSample | None]] = {}
        self._narrowed: dict[str, CacheFigures] = {}

    def narrowed_to(self, worker: Worker) -> "CacheFigures":
        if worker.status.id not in self._narrowed:
            self._narrowed[worker.status.id] = CacheFigures(self.fleet, worker)
        return self._narrowed[worker.status.id]

    def catch_up(self) -> bool:
        """Adds up the newest slot that a large fleet lacks, if any. One at a time, so that no key waits for long."""
        slots = range(self._heard_slot - _UNSETTLED_SLOTS - _SLOTS, self._heard_slot - _UNSETTLED_SLOTS)
        missing = next((slot for slot in reversed(slots) if slot not in self._settled), None)
        if missing is None or not self.is_large:
            return False
        self._settled[missing] = self._add_up(missing)
        for slot in [slot for slot in self._settled if slot not in slots]:
            del self._settled[slot]
        return True

    @property
    def all_external(self) -> bool:
        return self.worker.status.external if self.worker else self.fleet.all_external

    @cached_property
    def ownership(self) -> cache_health.Ownership | None:
        return cache_health.ownership(self.workers)

    @cached_property
    def leaking(self) -> list[Worker]:
        return list(filter(cache_health.leaked_blocks, self.workers))

    @cached_property
    def leases(self) -> list[cache_health.WorkerLease]:
        """The oldest few."""
        return cache_health.oldest_leases(self.workers, _LISTED_LEASES)

    @cached_property
    def disks(self) -> list[cache_health.NodeDisk]:
        return cache_health.node_disks(self.workers)

    @cached_property
    def reports(self) -> list[KvReport]:
        return [report.kv for each in self.workers if (report := native(each.report))]

    @cached_property
    def troubles(self) -> dict[TierName, tuple[int, int]]:
        """Each tier's failed reads and dropped blocks."""
        by_tier = {name: [getattr(report.tiers, name) for report in self.reports] for name in self.tiers}
        return {
            name: (sum(each.failed_reads for each in tiers), sum(each.dropped_blocks for each in tiers))
            for name, tiers in by_tier.items()
        }

    @property
    def warnings(self) -> list[FleetWarning]:
        return warnings_of(self.worker.status, self.worker.node) if self.worker else self.fleet.warnings

    @cached_property
    def wires(self) -> list[str]:
        return sorted({report.wire for each in self.workers if (report := each.report) and report.wire})

    @cached_property
    def recent(self) -> CacheSample | None:
        return _over_time(self._history[-WINDOW_S // SAMPLE_S :])

    @property
    def recent_s(self) -> int:
        return min(WINDOW_S, SAMPLE_S * len(self._history))

    @cached_property
    def misses(self) -> Misses | None:
        """The fleet's are those of the traffic window. A worker's run from the gateways' start."""
        if not self.routing:
            return None
        if self.worker is None:
            return self.fleet.traffic.window.misses
        total = Misses()
        for report in self.routing:
            total.add(report.misses.get(self.worker.status.id, Misses()))
        return total

    @cached_property
    def routing(self) -> list[RoutingReport]:
        gateways = [node.status.gateway for node in self.fleet.view.nodes if node.status and not node.stale]
        return [each.report.routing for each in gateways if each and each.report and each.state is not State.DOWN]

    @cached_property
    def hot_prefixes(self) -> list[HotPrefix]:
        """Hottest first, with every gateway's hits added up."""
        merged: dict[str, HotPrefix] = {}
        for new in (prefix for report in self.routing for prefix in report.hot_prefixes):
            if old := merged.get(new.id):
                last_hit_at, holders = max(old.last_hit_at, new.last_hit_at), old.holders | new.holders
                merged[new.id] = HotPrefix(new.id, new.model, new.tokens, old.hits + new.hits, last_hit_at, holders)
            else:
                merged[new.id] = new
        held = [each for each in merged.values() if not self.worker or self.worker.status.id in each.holders]
        return sorted(held, key=lambda prefix: -prefix.hits)

    @property
    def store_processes(self) -> list[tuple[NodeView, ClusterProcess]]:
        return [(node, each) for node in self.fleet.view.nodes if node.status for each in node.status.cluster_cache]

    def is_off(self, name: TierName) -> bool:
        """Rather than unknown: a store that cannot be reached reports no size either."""
        return name in self._off

    @cached_property
    def _off(self) -> set[TierName]:
        absent = set(TierName) - set(self.tiers) if self.now else set()
        expected = {name for name in absent if any(getattr(each.tiers, name).warning for each in self.reports)}
        return absent - expected - ({TierName.CLUSTER} if self.store_processes else set())

    def span_s(self, columns: int) -> int:
        bar_slots, bar_columns = self._scale(columns)
        return columns * bar_slots * SAMPLE_S // bar_columns

    def series(self, columns: int) -> list[CacheSample | None]:
        """One for each column, oldest first. Bars end on fixed times, so each keeps its value as it moves left."""
        if columns not in self._series:
            bar_slots, bar_columns = self._scale(columns)
            newest_end = len(self._history) + -self._end_slot % bar_slots
            series: list[CacheSample | None] = []
            for age in range(math.ceil(columns / bar_columns)):
                end = max(0, min(newest_end - age * bar_slots, len(self._history)))
                series += [
                    _over_time(self._history[max(0, end - max(bar_slots, _SMOOTHING_SLOTS)) : end])
                ] * bar_columns
            self._series[columns] = series[: max(columns, 0)][::-1]
        return self._series[columns]

    def _scale(self, columns: int) -> tuple[int, int]:
        """The slots and the columns of one bar."""
        slots = max(len(self._history), _SHORTEST_CHART_SLOTS)
        return max(1, round(slots / max(columns, 1))), max(1, min(math.ceil(columns / slots), _WIDEST_BAR_COLUMNS))

    @cached_property
    def _heard_slot(self) -> int:
        """Time ends where the reports do, by the nodes' clocks."""
        heard_at = [each.node.status.at for each in self.workers if each.rates and each.node.status]
        return int(min(heard_at, default=0)) // SAMPLE_S

    @cached_property
    def _end_slot(self) -> int:
        """A large fleet's history ends with what has been added up."""
        if not self.is_large:
            return self._heard_slot
        if not any(self._heard_slot - _UNSETTLED_SLOTS - back in self._settled for back in (1, 2, 3)):
            self.catch_up()  # the screen has just been opened, and would show nothing, or the distant past
        return min(self._heard_slot, max(self._settled) + 1)

    @cached_property
    def _history(self) -> list[CacheSample | None]:
        """One for each slot of `SAMPLE_S`, from the first that is known."""
        slots = range(self._end_slot - _SLOTS, self._end_slot)
        sums = map(self._settled.get if self.is_large else self._add_up, slots)
        return list(dropwhile(lambda sample: sample is None, sums))

    def _add_up(self, slot: int) -> CacheSample | None:
        samples, end_s = [], (slot + 1) * SAMPLE_S
        for rates in self._rates:
            history = rates.cache_history
            if (after := bisect_left(history, end_s, key=_SECOND_OF)) and history[after - 1].tiers:
                samples.append(history[after - 1])
        return _over_workers(samples)


def _over_workers(samples: Sequence[CacheSample]) -> CacheSample | None:
    if len(samples) < 2:
        return next(iter(samples), None)
    tiers = {}
    for name, members in _by_tier(samples).items():
        figures = [sum(column) for column in zip(*members, strict=True)]
        if name is TierName.CLUSTER:  # each worker reports the whole store's sizes and evictions
            figures[:_SIZE_FIELDS] = max(members)[:_SIZE_FIELDS]
            figures[_EVICTIONS_FIELD] = max(member.evicted_blocks_per_s for member in members)
        tiers[name] = TierSample._make(figures)
    return _with_flows(tiers, samples, 1)


def _over_time(slots: Sequence[CacheSample | None]) -> CacheSample | None:
    samples = [sample for sample in slots if sample]
    tiers = {
        name: TierSample._make(sum(column) / len(members) for column in zip(*members, strict=True))
        for name, members in _by_tier(samples).items()
    }
    return _with_flows(tiers, samples, len(samples)) if samples else None


def _by_tier(samples: Sequence[CacheSample]) -> dict[TierName, list[TierSample]]:
    members = {name: [each.tiers[name] for each in samples if name in each.tiers] for name in TierName}
    return {name: each for name, each in members.items() if each}


def _with_flows(tiers: dict[TierName, TierSample], samples: Sequence[CacheSample], divisor: int) -> CacheSample:
    return CacheSample(
        samples[-1].second,
        tiers,
        sum(sample.prompt_tokens_per_s for sample in samples) / divisor,
        sum(sample.peer_tokens_per_s for sample in samples) / divisor,
        sum(sample.peer_bytes_per_s for sample in samples) // divisor,
    )
