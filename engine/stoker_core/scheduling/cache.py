"""Which blocks hold which tokens, across all of a model's cache groups."""

from collections.abc import Sequence
from typing import Protocol

from stoker_core.kv_format import KvFormat
from stoker_core.scheduling.block_pool import BlockPool

Blocks = list[list[int]]  # for each cache group, block ids in token order


class CacheListener(Protocol):
    """A chain is the names of a sequence's blocks, from its first. It may grow after the call."""

    def on_published(self, chain: Sequence[bytes], first: int, end: int) -> None: ...

    def on_used(self, chain: Sequence[bytes]) -> None:
        """When a sequence starts on these blocks, and when it leaves them."""

    def on_change(self, name: bytes) -> None:
        """The block has come to the device, or gone from it."""


class Hold(Protocol):
    """One reference to each of its blocks."""

    blocks: Blocks

    def release(self) -> None:
        """Safe to repeat."""


class KvCache:
    """A block has the same name in every group's pool, and is `in` the cache only while all of them have it."""

    def __init__(self, kv_format: KvFormat, block_count: int) -> None:
        self.format = kv_format
        self.block_count = block_count
        self.size_bytes = kv_format.pool_bytes(block_count)
        self.pools = [BlockPool(size) for size in kv_format.pool_blocks(block_count)]
        self._lasting = [
            pool for pool, group in zip(self.pools, kv_format.layout, strict=True) if not group.chunk_tokens
        ]
        self.listeners: list[CacheListener] = []
        self.now_s = 0.0
        self.holds: dict[Hold, None] = {}  # all that have blocks, oldest first
        self.copying: set[Hold] = set()  # of those, the pins under which a copy is running

    def __contains__(self, name: bytes) -> bool:
        return all(name in pool for pool in self.pools)

    def may_serve(self, name: bytes) -> bool:
        """A prompt that runs on past the block's chunk needs nothing of it from the chunked groups."""
        return all(name in pool for pool in self._lasting)

    def names(self) -> list[bytes]:
        return self.pools[0].names()

    def listen(self, listener: CacheListener) -> None:
        """For one listener only."""
        self.listeners = [listener]
        for pool in self.pools:
            pool.on_change = listener.on_change

    def set_time(self, now_s: float) -> None:
        self.now_s = now_s
        for pool in self.pools:
            pool.now_s = now_s

    def find(self, names: Sequence[bytes]) -> Blocks:
        """The blocks of the longest run of leading names."""
        found = [pool.find_prefix(names) for pool in self.pools]
        hits = min(map(len, found))
        return [blocks[:hits] for blocks in found]

    def guard(self, names: Sequence[bytes]) -> "Guard":
        return Guard(self, self.find(names))

    def trim(self, keep_blocks: int) -> None:
        for pool in self.pools:
            pool.evict(pool.held + pool.reusable - keep_blocks * pool.size // self.block_count)

    @property
    def frees_blocks_soon(self) -> bool:
        """Some are kept only until they have been copied."""
        return any(pool.guarded_reusable for pool in self.pools)

    @property
    def capacity_tokens(self) -> int:
        return self.block_count * self.format.block_size

    @property
    def held_blocks(self) -> int:
        """Of the fullest pool, as if it had `block_count`."""
        return max(-(-pool.held * self.block_count // pool.size) for pool in self.pools)

    @property
    def reusable_blocks(self) -> int:
        return min(self.block_count - self.held_blocks, *(pool.reusable for pool in self._lasting))


class Guard:
    """Keeps cached blocks from eviction while they are copied out. Unlike a pin, it leaves their turn as it was."""

    def __init__(self, cache: KvCache, blocks: Blocks) -> None:
        self._cache = cache
        self.blocks = blocks
        for pool, group_blocks in zip(cache.pools, blocks, strict=True):
            pool.guard(group_blocks)

    def release(self) -> None:
        for pool, group_blocks in zip(self._cache.pools, self.blocks, strict=True):
            pool.unguard(group_blocks)


class Pin:
    """Keeps blocks from being reused, whatever becomes of the request they came from. A copy runs inside its `with`.

    A chunked group may have fewer blocks than the first. They then belong to the last of the first's.
    """

    def __init__(self, cache: KvCache, blocks: Blocks) -> None:
        self._cache = cache
        self.blocks = blocks
        for pool, group_blocks in zip(cache.pools, blocks, strict=True):
            pool.retain(group_blocks)
        cache.holds[self] = None

    def part(self, first: int, count: int) -> "Pin":
        total = len(self.blocks[0])
        return Pin(self._cache, [cut(blocks, first - total + len(blocks), count) for blocks in self.blocks])

    def release(self) -> None:
        for pool, group_blocks in zip(self._cache.pools, self.blocks, strict=True):
            pool.release(group_blocks)
        self.blocks = [[] for _ in self.blocks]
        self._cache.holds.pop(self, None)

    def __enter__(self) -> Blocks:
        self._cache.copying.add(self)
        return self.blocks

    def __exit__(self, *_: object) -> None:
        self._cache.copying.discard(self)
        self.release()


def cut(blocks: list[int], first: int, count: int) -> list[int]:
    """`first` may lie before the start."""
    return blocks[max(0, first) : max(0, first + count)]
