"""Reads blocks on several threads at once, checks them, and drops those that are damaged."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stoker_engine.disk import files
from stoker_engine.disk.format import Entry, blocks_name, decode_entry
from stoker_engine.disk.index import BlockIndex
from stoker_engine.disk.limits import MIB
from stoker_engine.disk.volume import Segment, Volume

JOB_BYTES = 2 * MIB  # so that one thread checks its blocks while the others wait for the disk


class Fetched(NamedTuple):
    memory: memoryview  # a place for each block that was asked for
    missed: set[bytes]


class _Span(NamedTuple):
    segment: Segment
    first_slot: int
    position: int  # among the blocks asked for
    entries: list[Entry]


class Reader:
    def __init__(
        self,
        index: BlockIndex,
        block_bytes: int,
        on_failure: Callable[[int, str], None],
        on_damage: Callable[[Segment], None],
    ) -> None:
        self._index = index
        self._block_bytes = block_bytes
        self._on_failure = on_failure
        self._on_damage = on_damage
        self._job_blocks = -(-JOB_BYTES // block_bytes)

    async def fetch(self, names: Sequence[bytes]) -> Fetched:
        fetched = Fetched(files.aligned_memory(len(names) * self._block_bytes), set())
        spans: list[_Span] = []
        for position, name in enumerate(names):
            if place := self._index.place_of(name):
                self._extend(spans, *place, position)
            elif name in self._index.buffered:
                self._slice(fetched, position, 1)[:] = self._index.buffered[name]
            else:
                fetched.missed.add(name)
        await asyncio.gather(*(self._read(volume, job, fetched) for volume, job in self._jobs(spans)))
        return fetched

    def _extend(self, spans: list[_Span], segment: Segment, slot: int, position: int) -> None:
        entry = decode_entry(segment.entries, slot)
        assert entry is not None, "it was checked when it was loaded"
        if spans and (count := len(spans[-1].entries)) < self._job_blocks:
            last = spans[-1]
            if (last.segment, last.first_slot + count, last.position + count) == (segment, slot, position):
                last.entries.append(entry)
                return
        spans.append(_Span(segment, slot, position, [entry]))

    def _jobs(self, spans: list[_Span]) -> list[tuple[Volume, list[_Span]]]:
        jobs: list[tuple[Volume, list[_Span]]] = []
        blocks = 0
        for span in spans:
            if not jobs or jobs[-1][0] is not span.segment.volume or blocks >= self._job_blocks:
                jobs.append((span.segment.volume, []))
                blocks = 0
            jobs[-1][1].append(span)
            blocks += len(span.entries)
        return jobs

    async def _read(self, volume: Volume, spans: list[_Span], fetched: Fetched) -> None:
        runs = [
            files.Run(
                volume.folder.path / blocks_name(span.segment.serial),
                span.first_slot,
                span.entries,
                self._slice(fetched, span.position, len(span.entries)),
            )
            for span in spans
        ]
        try:
            damaged = await volume.reads.run(partial(files.read, runs, self._block_bytes))
        except OSError as error:
            fetched.missed.update(entry.name for span in spans for entry in span.entries)
            self._on_failure(1, f"cannot read from {volume.directory}: {error.strerror or error}")
            return
        fetched.missed.update(damaged)
        for span in spans if damaged else ():
            self._drop(span, damaged)

    def _drop(self, span: _Span, damaged: set[bytes]) -> None:
        """A block that was moved or evicted while it was read is only missed: its file was deleted on purpose."""
        names = [
            entry.name
            for slot, entry in enumerate(span.entries, span.first_slot)
            if entry.name in damaged and self._index.place_of(entry.name) == (span.segment, slot)
        ]
        for name in set(names):
            self._index.remove(name)
        if names:
            span.segment.volume.checksum_failures += len(names)
            self._on_failure(len(names), damage_warning(span.segment.volume))
            self._on_damage(span.segment)

    def _slice(self, fetched: Fetched, position: int, blocks: int) -> memoryview:
        return fetched.memory[position * self._block_bytes : (position + blocks) * self._block_bytes]


def damage_warning(volume: Volume) -> str:
    return f"blocks in {volume.directory} were damaged or gone"
