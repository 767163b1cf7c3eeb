"""Blocks on disk, as a `Tier`."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import takewhile

from stoker_core.cache_report import TierBudget, TierName, TierReport
from stoker_core.tiers.tier import Fill, Link, Pieces, each_block
from stoker_engine.disk.files import aligned_memory
from stoker_engine.disk.format import NAME_BYTES
from stoker_engine.disk.index import BlockIndex
from stoker_engine.disk.keeper import Keeper
from stoker_engine.disk.limits import (
    MAX_BATCH_BLOCKS,
    MIB,
    REJOIN_S,
    Limits,
    WriteRate,
    least_bytes,
    rejoin_bytes_per_s,
)
from stoker_engine.disk.volume import READ_DEADLINE_S, Volume

READS_AT_ONCE = 8
MAX_READ_BYTES = 16 * MIB
WARN_FOR_S = 60.0

_log = logging.getLogger(__name__)


class DiskTier:
    name = TierName.DISK
    shared = False

    def __init__(
        self,
        dirs: Sequence[str],
        worker_id: str,
        block_bytes: int,
        budget: TierBudget,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._block_bytes = block_bytes
        self._budget = budget
        self._clock = clock
        self._volumes = [Volume(directory, worker_id, self._rejoin) for directory in dict.fromkeys(dirs)]
        self._limits = Limits.of(budget, len(self._volumes), block_bytes)
        self._rate = WriteRate(budget.disk_write_bytes_per_s, block_bytes, clock())
        self._index = BlockIndex(clock)
        self._keeper = Keeper(self._volumes, self._index, block_bytes, self._limits, self._note_failure, self._spend)
        self._read_turns = asyncio.Semaphore(READS_AT_ONCE)
        self._read_blocks = min(max(MAX_READ_BYTES // block_bytes, 1), MAX_BATCH_BLOCKS)
        self._rejoined_s: float | None = None
        self._active_bytes = 0
        self._written_bytes = 0
        self._read_bytes = 0
        self._failed_reads = 0
        self._failure: tuple[str, float] | None = None  # the last one, and until when it is shown

    @property
    def enabled(self) -> bool:
        return self._limits.slots > 0 and not self._keeper.retiring

    @property
    def opening(self) -> bool:
        return self.enabled and not self._keeper.has_checked

    @property
    def usable(self) -> bool:
        return self.enabled and any(volume.loaded and not volume.reads.hung for volume in self._volumes)

    @property
    def bypassed(self) -> bool:
        return self.enabled and all(volume.full and volume.paused for volume in self._volumes)

    def __contains__(self, name: bytes) -> bool:
        return name in self._index.lru

    def names(self) -> list[bytes]:
        return list(self._index.lru)

    def touch(self, chain: Sequence[bytes]) -> None:
        self._index.lru.touch(chain, self._clock())

    async def room(self) -> int:
        while not (blocks := min(self._buffer_room(), self._paced_blocks())):
            self._keeper.progress.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._rate.wait_s(self._clock()) if self._buffer_room() else None):
                    await self._keeper.progress.wait()
        return blocks

    async def write(self, links: Sequence[Link], fill: Fill) -> None:
        links = links[: self._buffer_room()]
        if not links:
            return
        assert all(len(link.name) == NAME_BYTES for link in links), "the format has room for no other"
        memory = aligned_memory(len(links) * self._block_bytes)
        await fill([memory])
        if not self._buffer_room():
            return
        for link, block in zip(links, each_block([memory], self._block_bytes), strict=True):
            if self._index.can_take(link):
                self._index.add(link, block)
                self._written_bytes += self._block_bytes
                self._spend(1)
        self._keeper.note_buffered()

    @asynccontextmanager
    async def read(self, names: Sequence[bytes]) -> AsyncIterator[Pieces]:
        try:
            async with asyncio.timeout(READ_DEADLINE_S):
                await self._read_turns.acquire()
        except TimeoutError:
            self._note_failure(1, f"a read of the disk tier waited {READ_DEADLINE_S:g} s for its turn")
        else:
            try:
                async with self._reading(list(takewhile(self.__contains__, names[: self._read_blocks]))) as data:
                    yield [data] if data else []
                return
            finally:
                self._read_turns.release()
        yield []

    def set_budget(self, budget: TierBudget) -> None:
        if budget != self._budget:
            self._budget = budget
            self._limits = Limits.of(budget, len(self._volumes), self._block_bytes)
            self._rate.change(budget.disk_write_bytes_per_s, self._clock())
            self._keeper.set_limits(self._limits)

    def set_retiring(self, retiring: bool) -> None:
        self._keeper.set_retiring(retiring)

    async def trim(self, keep_bytes: int) -> None:
        await self._keeper.trim(keep_bytes // self._block_bytes)

    def report(self) -> TierReport:
        lru, volumes = self._index.lru, self._volumes if self.enabled else []
        full = any(volume.full for volume in volumes)
        return TierReport(
            used_bytes=len(lru) * self._block_bytes,
            capacity_bytes=min(self._budget.disk_bytes, self._budget.node_disk_bytes) if self._limits.slots else 0,
            active_bytes=min(self._active_bytes, len(lru) * self._block_bytes),
            written_bytes=self._written_bytes,
            read_bytes=self._read_bytes,
            evicted_blocks=lru.evicted_blocks,
            evicted_idle_s=lru.evicted_idle_s,
            failed_reads=self._failed_reads,
            warning="; ".join(self._warnings()) or None,
            full=full,
            rejoining=bool(volumes) and not full and self._rejoining_s() is not None,
            volume_free_bytes=min((v.disk_free_bytes for v in volumes if v.disk_free_bytes is not None), default=None),
            write_errors=sum(volume.write_errors for volume in self._volumes),
            checksum_failures=sum(volume.checksum_failures for volume in self._volumes),
        )

    async def run(self, on_change: Callable[[bytes], None]) -> None:
        self._index.on_change = on_change
        await self._keeper.run()

    @asynccontextmanager
    async def _reading(self, names: list[bytes]) -> AsyncIterator[memoryview]:
        self.touch(names)
        self._active_bytes += len(names) * self._block_bytes
        try:
            failed_reads = self._failed_reads
            memory, missed = await self._keeper.reader.fetch(names)
            if names and names[0] in missed and names[0] in self and failed_reads == self._failed_reads:
                memory, missed = await self._keeper.reader.fetch(names)  # it was carried forward meanwhile
            whole = next((number for number, name in enumerate(names) if name in missed), len(names))
            self._read_bytes += whole * self._block_bytes
            yield memory[: whole * self._block_bytes]
        finally:
            self._active_bytes -= len(names) * self._block_bytes

    def _buffer_room(self) -> int:
        writable = self.enabled and any(volume.writable for volume in self._volumes)
        return max(self._limits.buffer_blocks - len(self._index.buffered), 0) if writable else 0

    def _rejoin(self) -> None:
        self._rejoined_s = self._clock()

    def _rejoining_s(self) -> float | None:
        since_s = REJOIN_S if self._rejoined_s is None else self._clock() - self._rejoined_s
        return since_s if since_s < REJOIN_S else None

    def _paced_blocks(self) -> int:
        bytes_per_s = self._budget.disk_write_bytes_per_s
        if (since_s := self._rejoining_s()) is not None:
            ramp_bytes_per_s = rejoin_bytes_per_s(self._budget.disk_bytes, self._block_bytes, since_s)
            bytes_per_s = min(bytes_per_s or ramp_bytes_per_s, ramp_bytes_per_s)
        self._rate.change(bytes_per_s, self._clock())
        return self._rate.blocks(self._clock())

    def _spend(self, blocks: int) -> None:
        self._rate.spend(blocks, self._clock())

    def _note_failure(self, failed_reads: int, warning: str) -> None:
        if warning != self._recent_failure():
            _log.warning("%s", warning)
        self._failed_reads += failed_reads
        self._failure = (warning, self._clock() + WARN_FOR_S)

    def _recent_failure(self) -> str | None:
        return self._failure[0] if self._failure and self._clock() < self._failure[1] else None

    def _warnings(self) -> list[str]:
        if not self._budget.disk_bytes:
            return []
        if not self._volumes:
            return ["the disk tier has a size but no directory"]
        if not self._limits.slots:
            needed_bytes = least_bytes(self._block_bytes) * len(self._volumes)
            return [f"the disk tier is off: its share of the node's cap is under the {needed_bytes:,} bytes it needs"]
        warnings = [self._recent_failure(), *(volume.warning for volume in self._volumes)]
        return [warning for warning in dict.fromkeys(warnings) if warning]
