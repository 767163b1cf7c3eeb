"""Which blocks hold which tokens, across all of a model's cache groups."""

from collections.abc import Sequence
from typing import Protocol

from stoker_core.kv_format import KvFormat
from stoker_core.scheduling.block_pool import BlockPool
from stoker_core.scheduling.hashing import extend_chain, root_name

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
    """A block has the same name in every group's pool, and is cached only while all of them have it."""

    def __init__(self, kv_format: KvFormat, block_count: int) -> None:
        self.format = kv_format
        self.block_count = block_count
        self.pools = [BlockPool(block_count) for _ in kv_format.layout]
        self.listeners: list[CacheListener] = []
        self.now_s = 0.0
        self.holds: dict[Hold, None] = {}  # all that have blocks, oldest first
        self.copying: set[Hold] = set()  # of those, the pins under which a copy is running

    def __contains__(self, name: bytes) -> bool:
        return all(name in pool for pool in self.pools)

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
            pool.evict(pool.held + pool.reusable - keep_blocks)

    @property
    def frees_blocks_soon(self) -> bool:
        """Some are kept only until they have been copied."""
        return any(pool.guarded_reusable for pool in self.pools)

    @property
    def capacity_tokens(self) -> int:
        return self.block_count * self.format.block_size

    @property
    def held_blocks(self) -> int:
        return max(pool.held for pool in self.pools)

    @property
    def reusable_blocks(self) -> int:
        return min(pool.reusable for pool in self.pools)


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
    """Keeps blocks from being reused, whatever becomes of the request they came from. A copy runs inside its `with`."""

    def __init__(self, cache: KvCache, blocks: Blocks) -> None:
        self._cache = cache
        self.blocks = blocks
        for pool, group_blocks in zip(cache.pools, blocks, strict=True):
            pool.retain(group_blocks)
        cache.holds[self] = None

    def part(self, first: int, count: int) -> "Pin":
        return Pin(self._cache, [group_blocks[first : first + count] for group_blocks in self.blocks])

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


class BlockTable:
    """One sequence's blocks."""

    def __init__(self, cache: KvCache, tenant: str) -> None:
        self._cache = cache
        self._block_size = cache.format.block_size
        self.blocks: Blocks = [[] for _ in cache.pools]
        self._root = root_name(cache.format, tenant)
        self._chain: list[bytes] = []  # the name of each full block
        self._has_twins = False  # some of its blocks are nameless copies of another sequence's
        self._published = 0
        self._seen = 0

    def __len__(self) -> int:
        return len(self.blocks[0])

    def reusable_names(self, token_ids: Sequence[int]) -> list[bytes]:
        """The last token is never taken from a cache, because its logits are needed."""
        count = (len(token_ids) - 1) // self._block_size
        self._name_blocks(token_ids, count)
        return self._chain[:count]

    def name_at(self, token_count: int) -> bytes | None:
        """Of the block after so many tokens, if it has one yet."""
        index = token_count // self._block_size
        return self._chain[index] if index < len(self._chain) else None

    def likely_cached_tokens(self, token_ids: Sequence[int]) -> int:
        """An estimate that is cheap to ask for at every step: it looks only past what it has already seen."""
        while self._seen < (len(token_ids) - 1) // self._block_size:
            self._name_blocks(token_ids, self._seen + 1)
            if self._chain[self._seen] not in self._cache:
                break
            self._seen += 1
        return self._seen * self._block_size

    def claim(self, token_ids: Sequence[int], spare_blocks: int) -> int | None:
        """Take blocks for all the tokens, and return how many leading tokens are already cached.

        Returns None, and takes nothing, if fewer than `spare_blocks` would be left.
        """
        pools = self._cache.pools
        found = self._find(token_ids)
        hits = len(found[0])
        fresh = self._cache.format.blocks_for(len(token_ids)) - hits
        for pool, blocks in zip(pools, found, strict=True):
            if pool.available - pool.count_available(blocks) < fresh + spare_blocks:
                return None
        for pool, blocks in zip(pools, found, strict=True):
            pool.retain(blocks)
            blocks += pool.allocate(fresh)
        self.blocks = found
        self._cache.holds[self] = None
        self._published = hits
        self._note_use()
        return hits * self._block_size

    def grow(self, token_count: int) -> bool:
        """Make room for `token_count` tokens in all, or take nothing and return False."""
        missing = self._cache.format.blocks_for(token_count) - len(self)
        if missing <= 0:
            return True
        if any(pool.available < missing for pool in self._cache.pools):
            return False
        for pool, blocks in zip(self._cache.pools, self.blocks, strict=True):
            blocks += pool.allocate(missing)
        return True

    def publish(self, token_ids: Sequence[int], written_tokens: int) -> None:
        """Offer the blocks that are now full to other requests."""
        full = written_tokens // self._block_size
        if full <= self._published:
            return
        self._name_blocks(token_ids, full)
        self._publish_range(self._published, full)
        for listener in self._cache.listeners:
            listener.on_published(self._chain, self._published, full)
        self._published = full

    def pin(self, first: int, count: int) -> Pin:
        return Pin(self._cache, [blocks[first : first + count] for blocks in self.blocks])

    def release(self) -> None:
        if self._has_twins:  # the named copies may have been evicted since, or be about to, ahead of this tail
            self._publish_range(0, self._published)
        for pool, blocks in zip(self._cache.pools, self.blocks, strict=True):
            pool.release(blocks)
            if self._has_twins:
                pool.refresh(self._chain[: self._published])
        self._note_use()
        self.blocks, self._published, self._has_twins = [[] for _ in self.blocks], 0, False
        self._cache.holds.pop(self, None)

    def _publish_range(self, first: int, end: int) -> None:
        for pool, blocks in zip(self._cache.pools, self.blocks, strict=True):
            for index in range(first, end):
                self._has_twins |= not pool.publish(blocks[index], self._chain[index])

    def _note_use(self) -> None:
        for listener in self._cache.listeners if self._published else ():
            listener.on_used(self._chain[: self._published])

    def _find(self, token_ids: Sequence[int]) -> Blocks:
        return self._cache.find(self.reusable_names(token_ids))

    def _name_blocks(self, token_ids: Sequence[int], count: int) -> None:
        extend_chain(self._chain, self._root, token_ids, count, self._block_size)
