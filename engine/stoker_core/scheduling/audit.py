"""Finds the blocks that are held although nothing will ever give them back. Any at all is a bug."""

from collections import Counter
from collections.abc import Collection
from itertools import chain

from stoker_core.scheduling.cache import Hold, KvCache


def count_leaked(cache: KvCache, rightful: Collection[Hold]) -> int:
    """Blocks that none of `rightful` holds. While the books balance, it looks at no single block."""
    leaked = 0
    for group, pool in enumerate(cache.pools):
        if pool.total_references != sum(len(hold.blocks[group]) for hold in rightful):
            leaked = max(leaked, pool.held - len(set(chain.from_iterable(hold.blocks[group] for hold in rightful))))
    return leaked


def take_back(cache: KvCache, rightful: Collection[Hold]) -> None:
    """End every other hold. Each is left with no blocks, so whoever still has one can neither reach nor free any."""
    kept = set(rightful)
    for hold in [hold for hold in cache.holds if hold not in kept]:
        hold.release()
    for group, pool in enumerate(cache.pools):
        due = Counter(chain.from_iterable(hold.blocks[group] for hold in rightful))
        pool.release([block for block in range(pool.size) for _ in range(pool.references(block) - due[block])])


def count_held_only_by(cache: KvCache, holds: Collection[Hold]) -> int:
    """Of the first pool."""
    references = Counter(chain.from_iterable(hold.blocks[0] for hold in holds))
    return sum(cache.pools[0].references(block) == count for block, count in references.items())
