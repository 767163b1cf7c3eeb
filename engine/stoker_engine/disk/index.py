"""Which blocks the tier holds, where each one is, and the order in which they go."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from stoker_core.scheduling.prefix_lru import PrefixLru
from stoker_core.tiers.tier import Link
from stoker_engine.disk.files import MAX_SLOTS
from stoker_engine.disk.format import Entry, decode_entry
from stoker_engine.disk.volume import Segment

STEPS_PER_TURN = 500  # of the event loop: a few milliseconds

Step = TypeVar("Step")


async def in_turns(steps: Iterator[Step | None]) -> list[Step]:
    """Run a long loop without holding up the event loop. Returns what it yielded, except None."""
    results: list[Step] = []
    while turn := list(islice(steps, STEPS_PER_TURN)):
        results += (step for step in turn if step is not None)
        await asyncio.sleep(0)
    return results


class BlockIndex:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.lru = PrefixLru()
        self.buffered: dict[bytes, memoryview] = {}  # not yet on disk, oldest first
        self.on_change: Callable[[bytes], None] = lambda name: None
        self._clock = clock
        self._segments: dict[int, Segment] = {}  # by number
        self._last_number = 0
        self._places: dict[bytes, int] = {}  # segment number and slot in one integer, which is no work to collect
        self.last_serial = 0

    def attach(self, segment: Segment) -> None:
        self._last_number += 1
        segment.number = self._last_number
        self._segments[segment.number] = segment
        segment.volume.segments.add(segment)
        self.last_serial = max(self.last_serial, segment.serial)

    def detach(self, segment: Segment) -> None:
        assert not segment.live, "the index points into it"
        del self._segments[segment.number]
        segment.volume.segments.remove(segment)

    def after(self, segment: Segment) -> Segment | None:
        later = (other for other in self._segments.values() if other.serial > segment.serial)
        return min(later, key=lambda other: other.serial, default=None)

    def place_of(self, name: bytes) -> tuple[Segment, int] | None:
        if name not in self._places:
            return None
        number, slot = divmod(self._places[name], MAX_SLOTS)
        return self._segments[number], slot

    def live_entry(self, segment: Segment, slot: int) -> Entry | None:
        entry = decode_entry(segment.entries, slot)
        return entry if entry and self._places.get(entry.name) == segment.number * MAX_SLOTS + slot else None

    async def names_in(self, segment: Segment) -> list[bytes]:
        found = (self.live_entry(segment, slot) for slot in range(segment.slots if segment.live else 0))
        return await in_turns(entry.name if entry else None for entry in found)

    def can_take(self, link: Link) -> bool:
        """A block without its parent could never be a hit, and would push out the heads that can."""
        return link.name not in self.lru and (link.parent is None or link.parent in self.lru)

    def add(self, link: Link, block: memoryview) -> None:
        self.lru.add(link.name, link.parent, self._clock())
        self.buffered[link.name] = block
        self.on_change(link.name)

    def move(self, name: bytes, segment: Segment, slot: int) -> None:
        self._unplace(name)
        self._places[name] = segment.number * MAX_SLOTS + slot
        segment.live += 1

    def buffer_again(self, name: bytes, block: memoryview) -> None:
        self._unplace(name)
        self.buffered[name] = block

    def remove(self, name: bytes) -> None:
        self.lru.remove(name)
        self._unplace(name)
        self.on_change(name)

    def evict(self) -> Segment | None:
        """Drop the coldest block. Returns the segment that held it, if it was on disk."""
        name = self.lru.evict(self._clock())
        assert name is not None, "chains have no cycles, so some block has no children"
        segment = self._unplace(name)
        self.on_change(name)
        return segment

    def evicting_to(self, blocks: int) -> Iterator[None]:
        while len(self.lru) > blocks:
            self.evict()
            yield None

    def forgetting(self, segment: Segment) -> Iterator[None]:
        for slot in range(segment.slots):
            if entry := self.live_entry(segment, slot):
                self.remove(entry.name)
            yield None

    def loading(self, segments: Iterable[Segment]) -> Iterator[Segment | None]:
        """Take in stored blocks, the first written as the coldest. Yields a segment for each damaged entry."""
        loaded: list[bytes] = []
        ahead: list[bytes] = []  # the parents of blocks that came before them
        now_s = self._clock()
        for segment in sorted(segments, key=lambda segment: segment.serial):
            for slot in range(segment.slots):
                if entry := decode_entry(segment.entries, slot):
                    name, parent, _ = entry
                    self.move(name, segment, slot)  # of two copies, the later one
                    if name in self.lru:
                        self.lru.touch([name], now_s)
                    else:
                        if parent is not None and parent not in self.lru:
                            ahead.append(parent)
                        self.lru.add(name, parent, now_s)
                        loaded.append(name)
                        self.on_change(name)
                yield None if entry else segment
        yield from self._dropping_orphans(loaded, ahead)

    def _dropping_orphans(self, loaded: list[bytes], ahead: list[bytes]) -> Iterator[None]:
        """Eviction writes nothing, so a tail may still be stored when its head's segment is gone.

        One pass drops all that follow a missing parent. Another is needed only if it dropped a parent in `ahead`.
        """
        while len(present := [parent for parent in ahead if parent in self.lru]) < len(ahead):
            ahead = present
            for name in loaded:
                if name in self.lru and (parent := self.lru.parent_of(name)) and parent not in self.lru:
                    self.remove(name)
                yield None

    def _unplace(self, name: bytes) -> Segment | None:
        self.buffered.pop(name, None)
        if name not in self._places:
            return None
        segment = self._segments[self._places.pop(name) // MAX_SLOTS]
        segment.live -= 1
        return segment
