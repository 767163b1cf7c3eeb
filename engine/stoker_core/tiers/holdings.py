"""Copies named blocks out of whichever of a worker's own tiers has them."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from stoker_core.scheduling.cache import KvCache
from stoker_core.serving.executor import Executor
from stoker_core.tiers.host import HostMemory
from stoker_core.tiers.tier import Fill, Pieces, Tier, each_block


class Run(NamedTuple):
    """The first few of the blocks that were asked for, all in one tier."""

    blocks: int
    copy_to: Fill  # with space for all of them, or for the first few


@dataclass(frozen=True)
class Holdings:
    cache: KvCache
    executor: Executor
    memory: HostMemory
    tiers: Sequence[Tier]
    on_unguard: Callable[[], None]  # a request may be waiting for those blocks

    def has(self, name: bytes) -> bool:
        return name in self.cache or any(name in tier for tier in self.tiers)

    @asynccontextmanager
    async def hold(self, names: Sequence[bytes]) -> AsyncIterator[Run]:
        block_bytes = self.cache.format.block_bytes
        if names[0] in self.cache:
            guard = self.cache.guard(names)

            async def from_device(into: Pieces) -> None:
                count = sum(map(len, into)) // block_bytes
                await self.executor.read_blocks([blocks[:count] for blocks in guard.blocks], into)

            try:
                yield Run(len(guard.blocks[0]), from_device)
            finally:
                guard.release()
                self.on_unguard()
        elif tier := next((tier for tier in self.tiers if tier.usable and names[0] in tier), None):
            async with tier.read(names) as pieces:
                sources = each_block(pieces, block_bytes)

                async def from_tier(into: Pieces) -> None:
                    targets = each_block(into, block_bytes)
                    await self.memory.copy(targets, sources[: len(targets)])

                yield Run(len(sources), from_tier)
        else:
            yield Run(0, _from_nowhere)

    async def gather(self, names: Sequence[bytes], into: memoryview) -> memoryview:
        """As many as it has in a row, and `into` has space for."""
        block_bytes, done = self.cache.format.block_bytes, 0
        names = names[: len(into) // block_bytes]
        while done < len(names):
            async with self.hold(names[done:]) as run:
                if not run.blocks:
                    break
                await run.copy_to([into[done * block_bytes : (done + run.blocks) * block_bytes]])
                done += run.blocks
        return into[: done * block_bytes]


async def _from_nowhere(_: Pieces) -> None:
    raise AssertionError("an empty run is not copied")
