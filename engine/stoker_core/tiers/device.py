"""The device's pool, described as the other tiers are."""

from collections import Counter
from collections.abc import Sequence

from stoker_core.cache_report import TierReport
from stoker_core.scheduling.cache import KvCache, Pin


def device_report(cache: KvCache, leases: Sequence[Pin], leaked_blocks: int, hit_tokens: int) -> TierReport:
    block_bytes, pool = cache.format.block_bytes, cache.pools[0]
    used_bytes = held_bytes = lent_bytes = 0
    for group, (each, size_bytes) in enumerate(zip(cache.pools, cache.format.group_bytes, strict=True)):
        lent = Counter(block for lease in leases for block in lease.blocks[group])
        used_bytes += (each.held + each.reusable) * size_bytes
        held_bytes += each.held * size_bytes
        lent_bytes += sum(each.references(block) == count for block, count in lent.items()) * size_bytes
    leaked_bytes = min(leaked_blocks * block_bytes, held_bytes - lent_bytes)
    return TierReport(
        used_bytes=used_bytes,
        capacity_bytes=cache.size_bytes,
        hit_tokens=hit_tokens,
        active_bytes=held_bytes - lent_bytes - leaked_bytes,
        leased_bytes=lent_bytes + leaked_bytes,
        leaked_bytes=leaked_bytes,
        written_bytes=pool.published_blocks * block_bytes,
        read_bytes=hit_tokens // cache.format.block_size * block_bytes,
        evicted_blocks=pool.evicted_blocks,
        evicted_idle_s=pool.evicted_idle_s,
    )
