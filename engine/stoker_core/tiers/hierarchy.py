"""A worker's whole cache: the device's pool, the tiers under it, and what keeps them and the gateways in step."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import xxhash

from stoker_core.cache_report import PeerReport, TierBudget, TierName, TierReport, Trim
from stoker_core.protocol import PLACES
from stoker_core.scheduling.cache import KvCache
from stoker_core.serving.executor import Executor
from stoker_core.serving.transfer import Chunk, KvSource
from stoker_core.tiers.feed import Feed
from stoker_core.tiers.holdings import Holdings
from stoker_core.tiers.host import HostMemory
from stoker_core.tiers.pump import Pump
from stoker_core.tiers.restorer import Restorer
from stoker_core.tiers.tier import Tier

OPENING_S = 10.0
SHARED_OPENING_S = 3.0
_OPENING_POLL_S = 0.005


class LoopMemory:
    """A `HostMemory` that copies on the event loop, for blocks so small that this costs nothing."""

    async def allocate(self, size_bytes: int) -> memoryview:
        return memoryview(bytearray(size_bytes))

    async def copy(self, targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target[:] = source


@dataclass(frozen=True)
class LowerTiers:
    tiers: Sequence[Tier] = ()  # fastest first
    memory: HostMemory = LoopMemory()  # noqa: RUF009 (it has no state)


class Hierarchy:
    """It is the device cache's `CacheListener`."""

    def __init__(
        self,
        cache: KvCache,
        lower: LowerTiers,
        executor: Executor,
        wire: KvSource,
        chunk_blocks: int,
        on_unguard: Callable[[], None],
    ) -> None:
        self._cache = cache
        self._tiers = lower.tiers
        self._own = [tier for tier in lower.tiers if not tier.shared]
        self._holdings = Holdings(cache, executor, lower.memory, self._own, on_unguard)
        in_memory = Holdings(
            cache, executor, lower.memory, [t for t in self._own if t.name is TierName.HOST], on_unguard
        )
        self._pumps = {
            tier.name: Pump(tier, in_memory, chunk_blocks, guards_backlog=tier.name is TierName.HOST)
            for tier in lower.tiers
        }
        self.restorer = Restorer(lower.tiers, wire, executor, cache.format, chunk_blocks)
        self.feed = Feed(self._all_names, self._places)
        self.budget = TierBudget()
        self.sent_bytes = 0
        cache.listen(self)

    def on_published(self, chain: Sequence[bytes], first: int, end: int) -> None:
        for pump in self._pumps.values():
            pump.offer(chain, first, end)

    def on_used(self, chain: Sequence[bytes]) -> None:
        for tier in self._tiers:
            if tier.usable:
                tier.touch(chain)
            self._pumps[tier.name].offer_again(chain)

    def on_change(self, name: bytes) -> None:
        self.feed.note(name)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.feed.run())
            for tier in self._tiers:
                tasks.create_task(tier.run(self.feed.note))
                tasks.create_task(self._pumps[tier.name].run())

    async def wait_until_open(self) -> None:
        """So that the first requests find a restarted worker warm. It needs `run`, and gives up at a deadline."""
        for tier in self._tiers:
            with suppress(TimeoutError):
                async with asyncio.timeout(SHARED_OPENING_S if tier.shared else OPENING_S):
                    while tier.opening:
                        await asyncio.sleep(_OPENING_POLL_S)

    def set_retiring(self, retiring: bool) -> None:
        for tier in self._tiers:
            tier.set_retiring(retiring)

    async def stage(self, names: Sequence[bytes], staging: memoryview) -> Chunk:
        """Copy cached blocks out for a peer to read."""
        data = await self._holdings.gather(names, staging)
        self.sent_bytes += len(data)
        return Chunk(data, xxhash.xxh3_64_intdigest(data))

    def set_budget(self, budget: TierBudget) -> None:
        self.budget = budget
        for tier in self._tiers:
            tier.set_budget(budget)

    async def trim(self, trim: Trim) -> None:
        for name, pump in self._pumps.items():
            if trim.keep_bytes.get(name) == 0:
                pump.forget()
        if (keep_bytes := trim.keep_bytes.get(TierName.DEVICE)) is not None:
            self._cache.trim(keep_bytes * self._cache.block_count // self._cache.size_bytes)
        await asyncio.gather(*(t.trim(trim.keep_bytes[t.name]) for t in self._tiers if t.name in trim.keep_bytes))

    def tier_reports(self, *, takes_prompts: bool) -> dict[TierName, TierReport]:
        reports = {tier.name: tier.report() for tier in self._tiers}
        for tier in self._tiers:
            name, report = tier.name, reports[tier.name]
            counts = self.restorer.tiers[name].counts
            report.hit_tokens, report.declined_tokens = counts.hit_tokens, counts.declined_tokens
            report.dropped_blocks += self._pumps[name].dropped_blocks
            report.warning = report.warning or self._concern(tier, report, takes_prompts=takes_prompts)
        return reports

    def _concern(self, tier: Tier, report: TierReport, *, takes_prompts: bool) -> str | None:
        name = tier.name
        if tier.opening:
            return f"the {name} tier is still opening, and gives no hits until it has"
        if report.rejoining:
            return None  # it lags on purpose
        if self._pumps[name].lagging:
            remedy = ": check the disk, and kv_disk_write_per_s" if name is TierName.DISK else ""
            return f"blocks leave memory before the {name} tier can take them{remedy}"
        if name is TierName.HOST:
            is_small = 0 < report.capacity_bytes <= self._cache.size_bytes
            return "the host tier adds no hits: it must be larger than the device tier" if is_small else None
        if takes_prompts and not report.read_bytes and 0 < report.capacity_bytes <= report.written_bytes:
            return f"the {name} tier has been written full and never read: prompts do not repeat before it evicts them"
        return None

    def peer_report(self) -> PeerReport:
        peers = self.restorer.peers
        counts = peers.counts
        return PeerReport(counts.hit_tokens, counts.read_bytes, peers.failed_reads, counts.declined_tokens)

    def _all_names(self) -> list[bytes]:
        """A block that is in several tiers comes several times, which does no harm."""
        return [*self._cache.names(), *(name for tier in self._own for name in tier.names())]

    def _places(self, name: bytes) -> int:
        places = PLACES[TierName.DEVICE] if self._cache.may_serve(name) else 0
        for tier in self._own:
            if name in tier:
                places |= PLACES[tier.name]
        return places
