"""Blocks in host RAM."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import islice, takewhile
from typing import Protocol

from stoker_core.cache_report import TierBudget, TierName, TierReport
from stoker_core.scheduling.prefix_lru import PrefixLru
from stoker_core.tiers.tier import Fill, Link, Pieces, each_block

_SLAB_BYTES = 32 * 2**20
_MAX_SLAB_BLOCKS = 1024
_EVICTIONS_AT_ONCE = 1024  # between turns of the event loop
_READER_WAIT_S = 0.01


class HostMemory(Protocol):
    async def allocate(self, size_bytes: int) -> memoryview:
        """Freed with its last view. Raises `MemoryError`."""

    async def copy(self, targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
        """Pair by pair. Like `Executor`'s copies, it returns only once it has stopped touching memory."""


class HostTier:
    """Memory is taken a slab at a time as the tier fills, and given back when its budget shrinks."""

    shared = False
    opening = False
    bypassed = False

    def __init__(
        self, memory: HostMemory, block_bytes: int, default_bytes: int, name: TierName = TierName.HOST
    ) -> None:
        self.name = name
        self._memory = memory
        self._block_bytes = block_bytes
        self._default_bytes = default_bytes
        self._capacity = 0  # in blocks
        self._slab_blocks = max(1, min(_MAX_SLAB_BLOCKS, _SLAB_BYTES // block_bytes))
        self._slabs: list[memoryview] = []
        self._slots_made = 0
        self._free: list[int] = []
        self._slot_of: dict[bytes, int] = {}
        self._order = PrefixLru()
        self._busy: Counter[bytes] = Counter()
        self._changing = asyncio.Lock()
        self._shrunk = asyncio.Event()
        self._now_s = asyncio.get_running_loop().time
        self._on_change: Callable[[bytes], None] = lambda _: None
        self._written_blocks = self._read_blocks = 0
        self._warning: str | None = None

    @property
    def usable(self) -> bool:
        return self._capacity > 0

    @property
    def enabled(self) -> bool:
        return self.usable

    def __contains__(self, name: bytes) -> bool:
        return name in self._slot_of

    def names(self) -> list[bytes]:
        return list(self._slot_of)

    def touch(self, chain: Sequence[bytes]) -> None:
        self._order.touch(chain, self._now_s())

    async def room(self) -> int:
        if not self._free and self._slots_made < self._capacity:
            async with self._changing:
                await self._grow()
        return len(self._free) or self._slab_blocks

    async def write(self, links: Sequence[Link], fill: Fill) -> None:
        async with self._changing:
            with self._using([name for link in links for name in link if name]):
                slots = sorted(islice(iter(self._take_slot, None), len(links)))
                if not slots:
                    return
                await fill(self._pieces(slots))
                for (name, parent), slot in zip(links, slots, strict=False):
                    self._order.add(name, parent, self._now_s())
                    self._slot_of[name] = slot
                    self._on_change(name)
                self._written_blocks += len(slots)

    @asynccontextmanager
    async def read(self, names: Sequence[bytes]) -> AsyncIterator[Pieces]:
        names = list(takewhile(self._slot_of.__contains__, names))
        with self._using(names):
            self._read_blocks += len(names)
            yield self._pieces([self._slot_of[name] for name in names])

    def set_budget(self, budget: TierBudget) -> None:
        self._resize(self._default_bytes if budget.host_bytes is None else budget.host_bytes)

    def set_retiring(self, retiring: bool) -> None:
        """Its memory is its own."""

    async def trim(self, keep_bytes: int) -> None:
        keep_blocks = keep_bytes // self._block_bytes
        excess = len(self._slot_of) - keep_blocks
        for _ in range(0, excess, _EVICTIONS_AT_ONCE):
            async with self._changing:
                count = max(0, min(_EVICTIONS_AT_ONCE, len(self._slot_of) - keep_blocks))
                self._free += islice(iter(self._evict, None), count)
            await asyncio.sleep(0)

    def report(self) -> TierReport:
        return TierReport(
            used_bytes=len(self._slot_of) * self._block_bytes,
            capacity_bytes=self._capacity * self._block_bytes,
            active_bytes=sum(name in self._slot_of for name in self._busy) * self._block_bytes,
            written_bytes=self._written_blocks * self._block_bytes,
            read_bytes=self._read_blocks * self._block_bytes,
            evicted_blocks=self._order.evicted_blocks,
            evicted_idle_s=self._order.evicted_idle_s,
            warning=self._warning,
        )

    async def run(self, on_change: Callable[[bytes], None]) -> None:
        self._on_change = on_change
        while await self._shrunk.wait():
            self._shrunk.clear()
            while self._slots_made > self._capacity:
                await self.trim(self._capacity * self._block_bytes)
                async with self._changing:
                    moved = await self._compact()
                await asyncio.sleep(0 if moved else _READER_WAIT_S)

    def _resize(self, size_bytes: int) -> None:
        self._capacity = size_bytes // self._block_bytes
        too_small = size_bytes and not self._capacity
        self._warning = f"the {self.name} tier is off: it is smaller than one block" if too_small else None
        self._shrunk.set()

    async def _grow(self) -> None:
        if self._slots_made == len(self._slabs) * self._slab_blocks:
            try:
                self._slabs.append(await self._memory.allocate(self._slab_blocks * self._block_bytes))
            except MemoryError as error:
                self._capacity = min(self._capacity, self._slots_made)
                cause = str(error) or "out of memory"
                self._warning = f"the {self.name} tier stays smaller than its budget: {cause}"
                return
        made = max(self._slots_made, min(self._capacity, len(self._slabs) * self._slab_blocks))
        self._free += reversed(range(self._slots_made, made))
        self._slots_made = made

    def _take_slot(self) -> int | None:
        if self._slots_made > self._capacity:  # it is shrinking
            return None
        return self._free.pop() if self._free else self._evict()

    def _evict(self) -> int | None:
        name = self._order.evict(self._now_s(), self._busy)
        if name is None:
            return None
        slot = self._slot_of.pop(name)
        self._on_change(name)
        return slot

    async def _compact(self) -> bool:
        """Move some blocks out of the slots past the capacity, and free those once they are empty."""
        capacity = self._capacity
        if capacity >= self._slots_made:
            return True
        outside = list(islice((name for name, slot in self._slot_of.items() if slot >= capacity), _EVICTIONS_AT_ONCE))
        if not outside:
            self._free = [slot for slot in self._free if slot < capacity]
            self._slots_made = capacity
            del self._slabs[-(-capacity // self._slab_blocks) :]
            return True
        moves = dict(zip(outside, (slot for slot in self._free if slot < capacity), strict=False))
        sources = [self._slot_of[name] for name in moves]
        await self._memory.copy(*(each_block(self._pieces(s), self._block_bytes) for s in (moves.values(), sources)))
        moves = {name: slot for name, slot in moves.items() if name not in self._busy}
        taken = set(moves.values())
        self._free = [slot for slot in self._free if slot not in taken] + [self._slot_of[name] for name in moves]
        self._slot_of |= moves
        return bool(moves)

    @contextmanager
    def _using(self, names: Sequence[bytes]) -> Iterator[None]:
        self._busy.update(names)
        try:
            yield
        finally:
            self._busy -= Counter(names)

    def _pieces(self, slots: Iterable[int]) -> list[memoryview]:
        """Neighbouring slots of one slab make one piece."""
        runs: list[list[int]] = []
        for slot in slots:
            if runs and runs[-1][1] == slot and slot % self._slab_blocks:
                runs[-1][1] += 1
            else:
                runs.append([slot, slot + 1])
        pieces = []
        for first, end in runs:
            slab, index = divmod(first, self._slab_blocks)
            pieces.append(self._slabs[slab][index * self._block_bytes : (index + end - first) * self._block_bytes])
        return pieces
