"""The device's pool, described as the other tiers are."""

from collections import Counter
from collections.abc import Iterable

from stoker_core.cache_report import TierReport
from stoker_core.scheduling.cache import KvCache, Pin


def device_report(cache: KvCache, leases: Iterable[Pin], leaked_blocks: int, hit_tokens: int) -> TierReport:
    block_bytes, pool = cache.format.block_bytes, cache.pools[0]
    lent = Counter(block for lease in leases for block in lease.blocks[0])
    leased_blocks = leaked_blocks + sum(pool.references(block) == count for block, count in lent.items())
    return TierReport(
        used_bytes=(cache.held_blocks + cache.reusable_blocks) * block_bytes,
        capacity_bytes=cache.block_count * block_bytes,
        hit_tokens=hit_tokens,
        active_bytes=(cache.held_blocks - leased_blocks) * block_bytes,
        leased_bytes=leased_blocks * block_bytes,
        leaked_bytes=leaked_blocks * block_bytes,
        written_bytes=pool.published_blocks * block_bytes,
        read_bytes=hit_tokens // cache.format.block_size * block_bytes,
        evicted_blocks=pool.evicted_blocks,
        evicted_idle_s=pool.evicted_idle_s,
    )
