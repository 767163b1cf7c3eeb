"""Which blocks hold which tokens, across all of a model's cache groups."""

from collections.abc import Sequence
from itertools import islice

from stoker_core.kv_format import KvFormat
from stoker_core.scheduling.block_pool import BlockPool
from stoker_core.scheduling.hashing import chain_name, root_name

Blocks = list[list[int]]  # for each cache group, block ids in token order


class KvCache:
    def __init__(self, kv_format: KvFormat, block_count: int) -> None:
        self.format = kv_format
        self.block_count = block_count
        self.pools = [BlockPool(block_count) for _ in kv_format.layout]

    @property
    def capacity_tokens(self) -> int:
        return self.block_count * self.format.block_size

    @property
    def held_blocks(self) -> int:
        return max(pool.held for pool in self.pools)

    @property
    def reusable_blocks(self) -> int:
        return min(pool.reusable for pool in self.pools)


class Pin:
    """Keeps blocks from being reused, whatever becomes of the request they came from."""

    def __init__(self, cache: KvCache, blocks: Blocks) -> None:
        self._cache = cache
        self.blocks = blocks
        for pool, group_blocks in zip(cache.pools, blocks, strict=True):
            pool.retain(group_blocks)

    def part(self, first: int, count: int) -> "Pin":
        return Pin(self._cache, [group_blocks[first : first + count] for group_blocks in self.blocks])

    def release(self) -> None:
        for pool, group_blocks in zip(self._cache.pools, self.blocks, strict=True):
            pool.release(group_blocks)
        self.blocks = [[] for _ in self.blocks]

    def __enter__(self) -> Blocks:
        return self.blocks

    def __exit__(self, *_: object) -> None:
        self.release()


class BlockTable:
    """One sequence's blocks."""

    def __init__(self, cache: KvCache, tenant: str) -> None:
        self._cache = cache
        self._block_size = cache.format.block_size
        self.blocks: Blocks = [[] for _ in cache.pools]
        # For each group: the root, then the name of each full block.
        self._chains = [[root_name(cache.format, group.name, tenant)] for group in cache.format.layout]
        self._published = 0
        self._seen = 0

    def __len__(self) -> int:
        return len(self.blocks[0])

    def likely_cached_tokens(self, token_ids: Sequence[int]) -> int:
        """An estimate that is cheap to ask for at every step: it looks only past what it has already seen."""
        pool, chain = self._cache.pools[0], self._chains[0]
        while self._seen < (len(token_ids) - 1) // self._block_size:
            self._name_blocks(token_ids, self._seen + 1)
            if not pool.find_prefix([chain[self._seen + 1]]):
                break
            self._seen += 1
        return self._seen * self._block_size

    def claim(self, token_ids: Sequence[int], spare_blocks: int) -> int | None:
        """Take blocks for all the tokens, and return how many leading tokens are already cached.

        The last token never counts as cached, because its logits are needed. Returns None, and takes nothing, if
        fewer than `spare_blocks` would be left.
        """
        pools = self._cache.pools
        found = self._find(token_ids)
        hits = len(found[0])
        fresh = self._cache.format.blocks_for(len(token_ids)) - hits
        for pool, blocks in zip(pools, found, strict=True):
            if pool.available - pool.count_unheld(blocks) < fresh + spare_blocks:
                return None
        for pool, blocks in zip(pools, found, strict=True):
            pool.retain(blocks)
            blocks += pool.allocate(fresh)
        self.blocks = found
        self._published = hits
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
        for pool, blocks, chain in zip(self._cache.pools, self.blocks, self._chains, strict=True):
            for index in range(self._published, full):
                pool.publish(blocks[index], chain[index + 1])
        self._published = full

    def pin(self, first: int, count: int) -> Pin:
        return Pin(self._cache, [blocks[first : first + count] for blocks in self.blocks])

    def release(self) -> None:
        for pool, blocks in zip(self._cache.pools, self.blocks, strict=True):
            pool.release(blocks)
        self.blocks = [[] for _ in self.blocks]

    def _find(self, token_ids: Sequence[int]) -> Blocks:
        reusable = (len(token_ids) - 1) // self._block_size
        self._name_blocks(token_ids, reusable)
        groups = zip(self._cache.pools, self._chains, strict=True)
        found = [pool.find_prefix(islice(chain, 1, reusable + 1)) for pool, chain in groups]
        hits = min(map(len, found))
        return [blocks[:hits] for blocks in found]

    def _name_blocks(self, token_ids: Sequence[int], count: int) -> None:
        size = self._block_size
        for chain in self._chains:
            for index in range(len(chain) - 1, count):
                chain.append(chain_name(chain[-1], token_ids[index * size : (index + 1) * size]))
