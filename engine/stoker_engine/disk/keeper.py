"""The tier's one background task. Only it changes what is on disk, so none of its steps race."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from stoker_engine.disk import files
from stoker_engine.disk.folder import Grant, listing_of
from stoker_engine.disk.index import BlockIndex, in_turns
from stoker_engine.disk.limits import Limits
from stoker_engine.disk.reader import Reader, damage_warning
from stoker_engine.disk.volume import Segment, Volume, VolumeError
from stoker_engine.disk.writer import Writer

FLUSH_AFTER_S = 0.2
STOP_WAIT_S = 2.0
TRIM_WAIT_S = 10.0
LOAD_SEGMENTS = 32  # in one call


class Keeper:
    def __init__(
        self,
        volumes: Sequence[Volume],
        index: BlockIndex,
        block_bytes: int,
        limits: Limits,
        on_failure: Callable[[int, str], None],
        on_carry: Callable[[int], None],
    ) -> None:
        self.reader = Reader(index, block_bytes, on_failure, self._suspect)
        self.progress = asyncio.Event()  # set after each step; its waiter clears it
        self._volumes = volumes
        self._index = index
        self._block_bytes = block_bytes
        self._limits = limits
        self._on_failure = on_failure
        self._writer = Writer(volumes, index, self.reader, block_bytes, limits, on_carry, self._note_loss)
        self._wake = asyncio.Event()
        self._flush_at_s: float | None = None
        self._suspects: set[Segment] = set()
        self._trim: tuple[int, asyncio.Event] | None = None  # the blocks to keep, and whether that is done
        self._stopping = False
        self.retiring = False
        self.has_checked = False

    def set_retiring(self, retiring: bool) -> None:
        if retiring != self.retiring:
            self.retiring = retiring
            self.set_limits(self._limits)

    def set_limits(self, limits: Limits) -> None:
        self._limits = limits
        for volume in self._volumes:
            volume.check_at_s = 0.0
        self._wake.set()

    def note_buffered(self) -> None:
        if self._flush_at_s is None:
            self._flush_at_s = asyncio.get_running_loop().time() + FLUSH_AFTER_S
        self._wake.set()

    async def trim(self, keep_blocks: int) -> None:
        """If the disk is slow it returns early, and the work goes on."""
        asked_blocks, done = self._trim or (keep_blocks, asyncio.Event())
        self._trim = (min(keep_blocks, asked_blocks), done)
        self._wake.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), TRIM_WAIT_S)

    async def run(self) -> None:
        work = asyncio.create_task(self._work())
        try:
            await asyncio.shield(work)
        finally:
            self._stopping = True
            self._wake.set()
            try:
                await asyncio.wait([work], timeout=STOP_WAIT_S)  # for it to write what is buffered
            finally:
                work.cancel()
                closing = [volume.close() for volume in self._volumes]
            if closing:
                await asyncio.wait(closing, timeout=STOP_WAIT_S)

    async def _work(self) -> None:
        while not self._stopping or self._index.buffered:
            self._wake.clear()
            await self._step()
            self.progress.set()
            if not (self._stopping or self._suspects or self._flush_is_due()):
                times_s = [self._flush_at_s, *(volume.check_at_s for volume in self._volumes)]
                times_s += [volume.measure_at_s for volume in self._volumes if self._limits.slots]
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(min((at_s for at_s in times_s if at_s is not None), default=None)):
                        await self._wake.wait()

    async def _step(self) -> None:
        limits, now_s = self._limits, asyncio.get_running_loop().time()
        trim, self._trim = self._trim, None
        self._writer.set_limits(limits)
        due = [volume for volume in self._volumes if volume.check_at_s is not None and volume.check_at_s <= now_s]
        for volume in due:
            volume.check_at_s = None
        if self.retiring:
            await self._hand_over()
        elif not limits.slots:
            await in_turns(self._index.evicting_to(0))
            await asyncio.gather(*(self._leave(volume, limits) for volume in due))
        elif due:
            await self._check(due, limits)
        self.has_checked = True
        if trim:
            keep_blocks, done = trim
            await self._trim_to(keep_blocks, limits)
            done.set()
        if self._flush_is_due():
            await self._writer.flush()
        if not self._index.buffered:
            self._flush_at_s = None
        if self._suspects:
            await self._scrub(min(self._suspects, key=lambda segment: segment.serial), limits)
        for volume in self._volumes if limits.slots else ():
            if volume.measure_at_s <= now_s:
                await volume.measure(limits)

    def _flush_is_due(self) -> bool:
        waiting = len(self._index.buffered)
        is_late = self._stopping or asyncio.get_running_loop().time() >= (self._flush_at_s or 0.0)
        return waiting >= self._limits.batch_blocks or (waiting > 0 and is_late)

    async def _check(self, volumes: Sequence[Volume], limits: Limits) -> None:
        """Open those that are closed, and fit all to the limits. They load together, since a chain may span them."""
        found = await asyncio.gather(*(self._open(volume, limits) for volume in volumes))
        opened = {volume: segments for volume, segments in zip(volumes, found, strict=True) if segments is not None}
        loading = self._index.loading(segment for segments in opened.values() for segment in segments)
        for segment in set(await in_turns(loading)):
            self._note_damage(segment.volume)
        for volume in opened:
            if not volume.loaded:
                volume.problem = None
            volume.loaded = True
            await volume.resume(limits)
            with suppress(VolumeError):
                await self._writer.fit(volume)

    async def _open(self, volume: Volume, limits: Limits) -> list[Segment] | None:
        """The segments that are new to the index. None if the volume cannot be used."""
        folder = volume.folder
        try:
            if volume.loaded and not await volume.call(folder.is_held):
                volume.loaded = False
                self._on_failure(0, f"the cache's folder in {volume.directory} has vanished")
                await self._forget(volume)
            if not volume.loaded:
                await volume.repeat(partial(folder.open, limits.cap_bytes))
            await self._wipe_if_asked(volume)
            return [] if volume.loaded else await self._load(volume)
        except VolumeError:
            return None

    async def _load(self, volume: Volume) -> list[Segment]:
        path = volume.folder.path
        serials, volume.newer_bytes = await volume.call(partial(listing_of, path))
        found: list[files.Stored] = []
        for start in range(0, len(serials), LOAD_SEGMENTS):
            found += await volume.call(partial(files.load, path, serials[start : start + LOAD_SEGMENTS]))
        segments = []
        for stored in found:
            if stored.damaged:
                self._note_damage(volume)
            segment = Segment(volume, stored.serial, stored.size_bytes)
            if stored.block_bytes == self._block_bytes:
                segment.entries += stored.entries
            else:
                segment.foreign = bool(stored.entries)
            self._index.attach(segment)
            segments.append(segment)
        return segments

    async def _forget(self, volume: Volume) -> None:
        self._writer.seal(volume)
        for segment in list(volume.segments):
            if segment.live:
                await in_turns(self._index.forgetting(segment))
            self._index.detach(segment)
            self._suspects.discard(segment)

    async def _leave(self, volume: Volume, limits: Limits) -> None:
        volume.loaded, volume.newer_bytes, volume.grant = False, 0, Grant(0, 0)
        await self._forget(volume)
        with suppress(VolumeError):
            await volume.repeat(partial(volume.folder.leave, limits.cap_bytes))
            volume.problem, volume.must_wipe, volume.full = None, False, False

    async def _hand_over(self) -> None:
        """Leave the folders, whole, to the process that replaces this one."""
        while self._index.buffered:
            await self._writer.flush()
        for volume in self._volumes:
            volume.loaded = False
            with suppress(VolumeError):
                await volume.call(volume.folder.close)
                volume.problem = None
        for volume in self._volumes:
            await self._forget(volume)

    async def _trim_to(self, keep_blocks: int, limits: Limits) -> None:
        await in_turns(self._index.evicting_to(keep_blocks))
        for volume in self._volumes:
            volume.must_wipe |= not keep_blocks
            if volume.loaded:
                with suppress(VolumeError):
                    await self._wipe_if_asked(volume)
                    await (self._relieve(volume, limits) if volume.full else self._writer.compact(volume))
                    await self._writer.fit(volume)

    async def _relieve(self, volume: Volume, limits: Limits) -> None:
        await self._writer.make_way(volume)
        volume.yields = volume.expects_room = True
        await volume.claim(limits, new_segments=2)
        volume.paused = False  # for the blocks that are carried forward
        await self._writer.squeeze(volume)
        await volume.resume(limits)

    async def _wipe_if_asked(self, volume: Volume) -> None:
        if volume.must_wipe:
            await self._forget(volume)
            await volume.repeat(volume.folder.wipe)
            volume.must_wipe = False

    def _note_damage(self, volume: Volume) -> None:
        volume.checksum_failures += 1
        self._on_failure(1, damage_warning(volume))

    def _note_loss(self, segment: Segment) -> None:
        self._note_damage(segment.volume)
        self._suspects.update(sorted(segment.volume.segments, key=lambda each: each.serial)[:1])
        self._suspect(segment)

    def _suspect(self, segment: Segment) -> None:
        """Damage is seldom alone, and found one read at a time it would spoil as many requests."""
        self._suspects |= {segment, self._index.after(segment) or segment}
        segment.volume.check_at_s = 0.0
        self._wake.set()

    async def _scrub(self, segment: Segment, limits: Limits) -> None:
        self._writer.seal(segment.volume)  # what is written again goes to a sound file
        names = await self._index.names_in(segment)
        for start in range(0, len(names), limits.batch_blocks):
            await self.reader.fetch(names[start : start + limits.batch_blocks])
        self._suspects.discard(segment)
