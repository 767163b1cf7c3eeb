"""The device's pool, described as the other tiers are."""

from stoker_core.cache_report import TierReport
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.leases import Leases


def device_report(cache: KvCache, leases: Leases, hit_tokens: int) -> TierReport:
    block_bytes, pool = cache.format.block_bytes, cache.pools[0]
    leased_blocks = sum(pool.references(block) == count for block, count in leases.blocks().items())
    return TierReport(
        used_bytes=(cache.held_blocks + cache.reusable_blocks) * block_bytes,
        capacity_bytes=cache.block_count * block_bytes,
        hit_tokens=hit_tokens,
        active_bytes=(cache.held_blocks - leased_blocks) * block_bytes,
        leased_bytes=leased_blocks * block_bytes,
        written_bytes=pool.published_blocks * block_bytes,
        read_bytes=hit_tokens // cache.format.block_size * block_bytes,
        evicted_blocks=pool.evicted_blocks,
        evicted_idle_s=pool.evicted_idle_s,
    )
