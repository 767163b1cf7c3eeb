"""How large a worker's KV pool and host tier are, given the room that `parallel.footprint` finds."""

from stoker_core.errors import StokerError
from stoker_core.kv_format import KvFormat

GPU_USABLE_SHARE = 0.92  # for estimates that are made without a model's config, and for simulated workers
HOST_KV_SHARE = 0.25  # of available RAM, for all of a host's workers: it has other things to run
POOL_FAILURE = "a KV pool of"  # begins each error about a size that was asked for; the agent looks for it
HOST_TIER_POOLS = 4  # the host tier is at most so many times the device pool, unless its size is given


def kv_blocks(kv_format: KvFormat, room_bytes: int, requested_bytes: int | None, wanted_tokens: int) -> int:
    """The pool's size: what was requested, else all the room, up to what `wanted_tokens` need."""
    block_bytes = kv_format.block_bytes
    if requested_bytes is not None and requested_bytes > room_bytes:
        raise StokerError(f"{POOL_FAILURE} {_mib(requested_bytes)} does not fit: {_mib(room_bytes)} is left for it")
    if requested_bytes is not None and requested_bytes < block_bytes:
        raise StokerError(f"{POOL_FAILURE} {requested_bytes:,} bytes is too small: one block takes {block_bytes:,}")
    if requested_bytes is not None:
        return kv_format.blocks_within(requested_bytes)
    if room_bytes < block_bytes:
        raise StokerError(f"the model does not fit: this worker's share of memory is {_mib(-room_bytes)} short")
    return min(kv_format.blocks_within(room_bytes), kv_format.blocks_for(wanted_tokens))


def default_host_tier_bytes(pool_bytes: int, available_bytes: int, host_workers: int) -> int:
    """0 unless it would be well over the pool's size, since it holds a copy of all that the pool does."""
    size_bytes = min(HOST_TIER_POOLS * pool_bytes, int(available_bytes * HOST_KV_SHARE) // host_workers)
    return size_bytes if size_bytes >= 1.5 * pool_bytes else 0


def _mib(size_bytes: int) -> str:
    return f"{max(size_bytes, 0) / 2**20:,.0f} MiB"
