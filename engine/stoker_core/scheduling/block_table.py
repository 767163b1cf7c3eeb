"""One sequence's blocks."""

import sys
from collections.abc import Sequence

from stoker_core.images import Image
from stoker_core.scheduling.cache import Blocks, KvCache, Pin, cut
from stoker_core.scheduling.hashing import extend_chain, root_name


class BlockTable:
    """A chunked group has blocks only from the chunk that is being written to the end of the one being planned.

    lasting  |------------|------------|------------|-----|
    chunked                            |------------|
                                       `_window`
    """

    def __init__(self, cache: KvCache, tenant: str, images: Sequence[Image] = ()) -> None:
        self._cache = cache
        self._block_size = cache.format.block_size
        self.lookahead_tokens = cache.format.lookahead_tokens
        self._chunk_blocks = cache.format.chunk_tokens // self._block_size
        self._chunked = [bool(group.chunk_tokens) for group in cache.format.layout]
        self.blocks: Blocks = [[] for _ in cache.pools]
        self._root = root_name(cache.format, tenant)
        self._images = images
        self._chain: list[bytes] = []  # the name of each full block
        self._has_twins = False  # some of its blocks are nameless copies of another sequence's
        self._window = 0
        self._unsent = [0] * len(cache.pools)  # of each group's last blocks
        self._published = 0
        self._seen = 0

    def __len__(self) -> int:
        return len(self.blocks[0])

    @property
    def covered_blocks(self) -> int:
        """How far every group reaches."""
        return min(first + len(blocks) for first, blocks in zip(self._firsts(), self.blocks, strict=True))

    def chunk_end(self, position: int) -> int:
        """In tokens."""
        chunk_tokens = self._chunk_blocks * self._block_size
        return (position // chunk_tokens + 1) * chunk_tokens if chunk_tokens else sys.maxsize

    def first_block_of_chunk(self, position: int) -> int:
        return position // self._block_size // self._chunk_blocks * self._chunk_blocks if self._chunk_blocks else 0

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
            if not self._cache.may_serve(self._chain[self._seen]):
                break
            self._seen += 1
        return self._seen * self._block_size

    def claim(self, token_ids: Sequence[int], spare_blocks: int) -> int | None:
        """Take blocks for the tokens, and return how many leading tokens are already cached.

        Returns None, and takes nothing, if fewer than `spare_blocks` would be left.
        """
        pools = self._cache.pools
        window, found = self._find(self.reusable_names(token_ids))
        hits = len(found[0])
        fresh = [end - hits for end in self._ends(len(token_ids), hits * self._block_size)]
        for pool, blocks, count in zip(pools, found, fresh, strict=True):
            if pool.available - pool.count_available(blocks) < count + spare_blocks:
                return None
        for pool, blocks, count in zip(pools, found, fresh, strict=True):
            pool.retain(blocks)
            blocks.extend(pool.allocate(count))
        self.blocks, self._window, self._unsent = found, window, [len(blocks) for blocks in found]
        self._cache.holds[self] = None
        self._published = hits
        self._note_use()
        return hits * self._block_size

    def grow(self, token_count: int, position: int) -> bool:
        """Make room to compute from `position` towards `token_count`, or take nothing and return False."""
        pools = self._cache.pools
        if self._chunk_blocks:
            spans = zip(self._ends(token_count, position), self._firsts(), self.blocks, strict=True)
            missing = [max(0, end - first - len(blocks)) for end, first, blocks in spans]
        elif (count := -(-token_count // self._block_size) - len(self.blocks[0])) > 0:
            missing = [count] * len(pools)
        else:
            return True
        for group, count in enumerate(missing):
            if pools[group].available < count:
                return False
        for group, count in enumerate(missing):
            self.blocks[group] += pools[group].allocate(count)
            self._unsent[group] += count
        return True

    def take_unsent(self) -> Blocks | None:
        """The blocks that the runner has not been told of."""
        if not any(self._unsent):
            return None
        unsent = [
            cut(blocks, len(blocks) - count, count) for blocks, count in zip(self.blocks, self._unsent, strict=True)
        ]
        self._unsent = [0] * len(unsent)
        return unsent

    def publish(self, token_ids: Sequence[int], written_tokens: int) -> None:
        """Offer the blocks that are now full to other requests, and let go of finished chunks."""
        if self.lookahead_tokens:  # a block's name waits for the token after it
            written_tokens = min(written_tokens, len(token_ids) - self.lookahead_tokens)
        full = written_tokens // self._block_size
        if full <= self._published:
            return
        self._name_blocks(token_ids, full)
        self._publish_range(self._published, full)
        for listener in self._cache.listeners:
            listener.on_published(self._chain, self._published, full)
        self._published = full
        self.leave_chunks_before(written_tokens)

    def leave_chunks_before(self, position: int) -> None:
        window = self.first_block_of_chunk(position)
        if window > self._window:
            for pool, blocks, chunked in zip(self._cache.pools, self.blocks, self._chunked, strict=True):
                if chunked:
                    pool.release(blocks[: window - self._window])
                    del blocks[: window - self._window]
            self._window = window

    def pin(self, first: int, count: int, *, lasting_only: bool = False) -> Pin:
        groups = zip(self.blocks, self._firsts(), self._chunked, strict=True)
        return Pin(
            self._cache,
            [
                [] if chunked and lasting_only else cut(blocks, first - start, count)
                for blocks, start, chunked in groups
            ],
        )

    def release(self) -> None:
        if self._has_twins:  # the named copies may have been evicted since, or be about to, ahead of this tail
            self._publish_range(0, self._published)
        for pool, blocks, first in zip(self._cache.pools, self.blocks, self._firsts(), strict=True):
            pool.release(blocks)
            if self._has_twins:
                pool.refresh(self._chain[first : self._published])
        self._note_use()
        self.blocks, self._published, self._has_twins = [[] for _ in self.blocks], 0, False
        self._cache.holds.pop(self, None)

    def _firsts(self) -> list[int]:
        return [self._window if chunked else 0 for chunked in self._chunked]

    def _ends(self, token_count: int, position: int) -> list[int]:
        blocks_for, chunk_end = self._cache.format.blocks_for, self.chunk_end(position)
        return [blocks_for(min(token_count, chunk_end) if chunked else token_count) for chunked in self._chunked]

    def _publish_range(self, first: int, end: int) -> None:
        for pool, blocks, start in zip(self._cache.pools, self.blocks, self._firsts(), strict=True):
            for index in range(max(first, start), end):
                self._has_twins |= not pool.publish(blocks[index - start], self._chain[index])

    def _note_use(self) -> None:
        for listener in self._cache.listeners if self._published else ():
            listener.on_used(self._chain[: self._published])

    def _find(self, names: list[bytes]) -> tuple[int, Blocks]:
        """The longest run in the lasting groups whose last chunk is in the others too, and where that chunk begins."""
        groups = list(zip(self._cache.pools, self._chunked, strict=True))
        found = [[] if chunked else pool.find_prefix(names) for pool, chunked in groups]
        hits = min(len(blocks) for blocks, chunked in zip(found, self._chunked, strict=True) if not chunked)
        window = self.first_block_of_chunk(hits * self._block_size)
        for group, (pool, chunked) in enumerate(groups):
            if chunked:
                found[group] = pool.find_prefix(names[window:hits])
                hits = window + len(found[group])
        return window, [blocks[: hits - window * chunked] for blocks, chunked in zip(found, self._chunked, strict=True)]

    def _name_blocks(self, token_ids: Sequence[int], count: int) -> None:
        extend_chain(self._chain, self._root, token_ids, count, self._block_size, self._images, self.lookahead_tokens)
