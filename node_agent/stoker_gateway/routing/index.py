"""Which blocks each worker holds, as its events say."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from stoker_core.cache_report import TierName
from stoker_core.images import Image
from stoker_core.kv_format import KvFormat
from stoker_core.protocol import KEY_BYTES, PLACES, CacheChanges
from stoker_core.scheduling.hashing import extend_chain, root_name

MAX_BLOCKS_PER_WORKER = 4_000_000
MAX_GHOSTS = 1_000_000
# Servers keep more than their pool, in RAM or by sharing. A stale guess costs less than a forgotten prefix.
_ASSUMED_POOLS = 4
_IN_MEMORY = PLACES[TierName.DEVICE] | PLACES[TierName.HOST]
_WIDENING = (PLACES[TierName.DEVICE], _IN_MEMORY, _IN_MEMORY | PLACES[TierName.DISK])

Keys = Sequence[int]  # of a prompt's blocks, in order


class PromptKeys:
    """Hashed once for each KV format that is asked about."""

    def __init__(self, token_ids: list[int] | None = None, tenant: str = "", images: tuple[Image, ...] = ()) -> None:
        self.token_ids = token_ids or []
        self.tenant = tenant
        self.images = images
        self._keys: dict[KvFormat, Keys] = {}

    def under(self, kv_format: KvFormat) -> Keys:
        if (keys := self._keys.get(kv_format)) is None:
            chain: list[bytes] = []
            size, root = kv_format.block_size, root_name(kv_format, self.tenant)
            count = (len(self.token_ids) - 1) // size
            extend_chain(chain, root, self.token_ids, count, size, self.images, kv_format.lookahead_tokens)
            keys = self._keys[kv_format] = _as_keys(b"".join([name[:KEY_BYTES] for name in chain])).tolist()
        return keys


class Reach(NamedTuple):
    """How many of a prompt's leading tokens one worker has in each tier or a faster one."""

    device: int = 0
    host: int = 0
    disk: int = 0


class Ghosts:
    """Blocks that some worker has given up. It tells a miss that more room would have saved from a new prompt."""

    def __init__(self) -> None:
        self._recent: set[int] = set()
        self._earlier: set[int] = set()

    def add(self, keys: Iterable[int]) -> None:
        self._recent.update(islice(keys, MAX_GHOSTS // 2))
        if len(self._recent) >= MAX_GHOSTS // 2:
            self._earlier, self._recent = self._recent, set()

    def end_of_run(self, keys: Keys, first: int) -> int:
        gone = (i for i in range(first, len(keys)) if keys[i] not in self._recent and keys[i] not in self._earlier)
        return next(gone, len(keys))


class WorkerIndex:
    def __init__(self, ghosts: Ghosts | None = None) -> None:
        self._ghosts = ghosts or Ghosts()
        self._places: dict[int, int] = {}
        self._next_serial = 0
        self.gaps = 0

    def __len__(self) -> int:
        return len(self._places)

    @property
    def full(self) -> bool:
        return len(self._places) >= MAX_BLOCKS_PER_WORKER

    def apply(self, changes: CacheChanges) -> bool:
        """False after a gap, when the worker must be asked to start again. What is known serves until it does."""
        if changes.serial == 0:
            self.clear()
        in_step, self._next_serial = changes.serial in (0, self._next_serial), changes.serial + 1
        self.gaps += not in_step
        known, full, gone = self._places, self.full, []
        for key, places in zip(_as_keys(changes.keys), changes.places, strict=True):
            if not places:
                known.pop(key, None)
                gone.append(key)
            elif not full or key in known:
                known[key] = places
        self._ghosts.add(gone)
        return in_step

    def assume(self, keys: Keys, pool_blocks: int) -> None:
        """For a worker that tells nothing: it has what it was last sent, and forgets tails before heads."""
        known = self._places
        for key in reversed(keys):
            known.pop(key, None)
            known[key] = PLACES[TierName.DEVICE]
        most_blocks = min(_ASSUMED_POOLS * pool_blocks, MAX_BLOCKS_PER_WORKER - 1)
        if len(known) > most_blocks:  # an eighth at once, since a dict is slow to find its first key after deletions
            self._ghosts.add(gone := list(islice(known, len(known) - most_blocks * 7 // 8)))
            for key in gone:
                del known[key]

    def clear(self) -> None:
        self._ghosts.add(reversed(self._places))
        self._places = {}

    def reach(self, keys: Keys, block_size: int) -> Reach:
        """By bisection, since no tier evicts a head before its tail."""
        places, blocks, ends = self._places.get, 0, []
        for tiers in _WIDENING:
            if blocks < len(keys) and places(keys[blocks], 0) & tiers:
                blocks = bisect_left(keys, True, blocks + 1, key=lambda key: not places(key, 0) & tiers)
            ends.append(blocks * block_size)
        return Reach(*ends)

    def fastest_tier(self, key: int) -> TierName | None:
        return next((tier for tier, bit in PLACES.items() if self._places.get(key, 0) & bit), None)


def common_blocks(keys: Keys, other: Keys) -> int:
    return bisect_left(range(min(len(keys), len(other))), True, key=lambda index: keys[index] != other[index])


def _as_keys(packed: bytes) -> "array[int]":
    return array("q", packed)
