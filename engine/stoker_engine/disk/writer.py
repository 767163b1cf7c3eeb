"""Appends blocks to segments, and makes room for them. The keeper calls it, one call at a time."""

import errno
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

from stoker_core.tiers.tier import Link, each_block
from stoker_engine.disk import files
from stoker_engine.disk.folder import NodeFullError
from stoker_engine.disk.format import segment_bytes
from stoker_engine.disk.index import BlockIndex, in_turns
from stoker_engine.disk.limits import Limits
from stoker_engine.disk.reader import Reader
from stoker_engine.disk.volume import Segment, Volume, VolumeError, no_space

_SQUEEZED_SEGMENTS = 4  # of room: for the buffer's blocks, the open segment and the next, so that none evicts


class Writer:
    def __init__(
        self,
        volumes: Sequence[Volume],
        index: BlockIndex,
        reader: Reader,
        block_bytes: int,
        limits: Limits,
        on_carry: Callable[[int], None],
        on_loss: Callable[[Segment], None],
    ) -> None:
        self._volumes = volumes
        self._index = index
        self._reader = reader
        self._block_bytes = block_bytes
        self._limits = limits
        self._on_carry = on_carry
        self._on_loss = on_loss
        self._head: Segment | None = None  # the one being written

    def set_limits(self, limits: Limits) -> None:
        if (limits.slots, limits.share_bytes) != (self._limits.slots, self._limits.share_bytes):
            self.seal()
        self._limits = limits

    def seal(self, volume: Volume | None = None) -> None:
        """Write no more to the open segment; if a volume is given, only if it is there."""
        head = self._head
        if head and volume in (None, head.volume):
            head.size_bytes = segment_bytes(head.slots, self._block_bytes)
            self._head = None

    async def flush(self) -> None:
        """Write a batch from the buffer. If no volume can take it, the buffer is given up."""
        while self._index.buffered and any(volume.writable for volume in self._volumes):
            with suppress(VolumeError):
                if not (head := self._open_head()):
                    await self._advance()
                    continue
                names = list(islice(self._index.buffered, self._batch_blocks(head)))
                await self._append(head, names, [self._index.buffered[name] for name in names])
                return
        for name in reversed(list(self._index.buffered)):
            self._index.remove(name)

    async def fit(self, volume: Volume) -> None:
        """Delete a volume's empty segments, and shrink it to what the share and the cap allow."""
        await self._delete_empty(volume)
        await volume.claim(self._limits, new_segments=1)
        if volume.free_bytes < 0:
            self.seal(volume)
            while volume.free_bytes < 0 and await self._free_segment([volume]):
                if volume.segments == {self._head}:
                    self.seal()
            await volume.claim(self._limits, new_segments=1)

    async def make_way(self, volume: Volume) -> None:
        """On a full volume nothing can be carried forward, so the emptiest segments' blocks wait in the buffer."""
        self.seal(volume)
        wanted_slots = sum(segment.slots for segment in volume.segments) - self._limits.slots
        await self._delete_empty(volume)
        while volume.segments and sum(segment.slots for segment in volume.segments) > wanted_slots:
            victim = min(volume.segments, key=lambda segment: segment.live)
            await self._lift(victim)
            await self._delete(victim)

    async def squeeze(self, volume: Volume) -> None:
        """Compact, and go on with fuller segments for as long as the volume lacks room."""
        for segment in sorted(self._sealed([volume]), key=lambda segment: segment.live - segment.slots):
            await volume.measure(self._limits)
            is_tight = not volume.has_room(self._limits, _SQUEEZED_SEGMENTS)
            is_worth = segment.sparse or (is_tight and segment.live < segment.slots)
            if is_worth and not segment.foreign and await self._carry(segment):
                await self._delete(segment)

    async def compact(self, volume: Volume) -> None:
        """Give back the room of segments that are at most half live, and evict nothing."""
        if self._head and self._head.sparse:
            self.seal(volume)
        for segment in sorted(self._sealed([volume]), key=lambda segment: segment.live):
            if segment.sparse and not segment.foreign and await self._carry(segment):
                await self._delete(segment)

    def _open_head(self) -> Segment | None:
        if self._head and (self._head.slots == self._limits.slots or not self._head.volume.writable):
            self.seal()
        return self._head

    def _batch_blocks(self, head: Segment) -> int:
        return min(self._limits.batch_blocks, self._limits.slots - head.slots)

    async def _advance(self) -> None:
        """Open a segment. Then free room for the next, while this one can take the blocks that must be kept."""
        needed_bytes = self._limits.segment_bytes
        volumes = [volume for volume in self._volumes if volume.writable]
        for volume in volumes:
            await volume.claim(self._limits, new_segments=2)
        while not (roomy := [volume for volume in volumes if volume.free_bytes >= needed_bytes]):
            # Evicting is of no use where even an empty folder would have no room.
            volumes = [v for v in volumes if v.free_bytes + sum(s.size_bytes for s in v.segments) >= needed_bytes]
            if not await self._free_segment(volumes):
                for volume in self._volumes:
                    if volume.writable:
                        volume.pause(NodeFullError() if volume.has_room(self._limits) else no_space())
                return
            if self._open_head():
                return
        await self._create(min(roomy, key=lambda volume: volume.used_bytes))
        while self._limits.slots > 1 and all(volume.free_bytes < needed_bytes for volume in volumes):
            if not await self._free_segment(volumes):
                return

    async def _create(self, volume: Volume) -> Segment:
        segment = Segment(volume, max(time.time_ns(), self._index.last_serial + 1), self._limits.segment_bytes)
        self._index.attach(segment)  # first, so that what a failure leaves behind is counted, and deleted later
        await volume.call(partial(files.create, volume.folder.path, segment.serial, self._block_bytes))
        self._head = segment
        return segment

    async def _append(self, head: Segment, names: Sequence[bytes], blocks: Sequence[memoryview]) -> None:
        links = [Link(name, self._index.lru.parent_of(name)) for name in names]
        volume, first_slot = head.volume, head.slots
        self._head = None  # after a failure it keeps its full size, since part of the write may land
        entries = await volume.call(partial(_append_unless_gone, head, links, blocks))
        if entries is None:
            await in_turns(self._index.forgetting(head))
            self._on_loss(head)
            return
        self._head = head
        volume.note_sound()
        head.entries += entries
        for slot, name in enumerate(names, first_slot):
            if name in self._index.lru:
                self._index.move(name, head, slot)

    def _sealed(self, volumes: Sequence[Volume]) -> list[Segment]:
        return [segment for volume in volumes for segment in volume.segments if segment is not self._head]

    async def _free_segment(self, volumes: Sequence[Volume]) -> bool:
        """Delete one segment of these volumes, at the least loss. False if they have none."""
        sealed = self._sealed(volumes)
        if not sealed:
            return False
        # Of those with no live blocks the newest goes first: in other weights' segments, it has the tails.
        victim = min(sealed, key=lambda it: (it.live / (it.slots or 1), it.foreign, -it.serial))
        if victim.live:
            victim = (await in_turns(self._evicting_until_sparse(victim, set(sealed))))[-1]
        if not await self._carry(victim):
            victim = (await in_turns(self._evicting_until_one_is_empty(set(sealed))))[-1]
        await self._delete(victim)
        return True

    def _evicting_until_sparse(self, victim: Segment, candidates: set[Segment]) -> Iterator[Segment | None]:
        while not victim.sparse:
            if (segment := self._index.evict()) and segment.sparse and segment in candidates:
                victim = segment
            yield None
        # Blocks that would be the next to go are not worth carrying.
        while victim.live and self._index.evict() is victim:
            yield None
        yield victim

    def _evicting_until_one_is_empty(self, candidates: set[Segment]) -> Iterator[Segment | None]:
        """Whichever is first: to empty a chosen one, which may hold the hottest block, could take them all."""
        victim = min(candidates, key=lambda segment: segment.live)
        while victim.live:
            if (segment := self._index.evict()) and not segment.live and segment in candidates:
                victim = segment
            yield None
        yield victim

    async def _carry(self, segment: Segment) -> bool:
        """Copy its live blocks forward. They are read from the old place until they are whole in the new one."""
        names = await self._index.names_in(segment)
        while names and segment.live:
            head = self._open_head() or await self._create_within_claim()
            if head is None:
                return False
            count = self._batch_blocks(head)
            batch, names = names[:count], names[count:]
            memory, missed = await self._reader.fetch(batch)
            kept = [name for name in batch if (place := self._index.place_of(name)) and place[0] is segment]
            if missed.intersection(kept):
                segment.volume.pause(OSError(errno.EIO, "its blocks cannot be read"))
                raise VolumeError
            blocks = dict(zip(batch, each_block([memory], self._block_bytes), strict=True))
            if kept:
                self._on_carry(len(kept))
                await self._append(head, kept, [blocks[name] for name in kept])
        return not segment.live

    async def _lift(self, segment: Segment) -> None:
        names = await self._index.names_in(segment)
        for start in range(0, len(names), self._limits.batch_blocks):
            batch = names[start : start + self._limits.batch_blocks]
            memory, missed = await self._reader.fetch(batch)
            for name, block in zip(batch, each_block([memory], self._block_bytes), strict=True):
                if name not in missed and name in self._index.lru:
                    self._index.buffer_again(name, block)
        await in_turns(self._index.forgetting(segment))

    async def _create_within_claim(self) -> Segment | None:
        for volume in self._volumes:
            if volume.writable and volume.used_bytes + self._limits.segment_bytes <= volume.grant.claimed_bytes:
                return await self._create(volume)
        return None

    async def _delete_empty(self, volume: Volume) -> None:
        for segment in self._sealed([volume]):
            if not segment.live and not segment.foreign:
                await self._delete(segment)

    async def _delete(self, segment: Segment) -> None:
        await segment.volume.call(partial(files.delete, segment.volume.folder.path, segment.serial))
        self._index.detach(segment)


def _append_unless_gone(head: Segment, links: Sequence[Link], blocks: Sequence[memoryview]) -> bytes | None:
    try:
        return files.append(head.volume.folder.path, head.serial, head.slots, links, blocks)
    except FileNotFoundError:
        return None
