"""Brings a request's cached prefix up to the device while the request waits, from the fastest place that has it."""

import asyncio
from collections.abc import Sequence

from stoker_core.cache_report import TierName
from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Peer
from stoker_core.scheduling.fetch import Restore
from stoker_core.scheduling.pace import ComputePace, SourcePace
from stoker_core.serving.executor import Executor
from stoker_core.serving.transfer import MAX_NAMES, KvSource
from stoker_core.tiers.sources import Peers, Source, TierSource, Yield
from stoker_core.tiers.tier import Tier


class Restorer:
    def __init__(
        self, tiers: Sequence[Tier], wire: KvSource, executor: Executor, kv_format: KvFormat, chunk_blocks: int
    ) -> None:
        self._executor = executor
        self._block_tokens = kv_format.block_size
        self._block_bytes = kv_format.block_bytes
        self._chunk_blocks = min(chunk_blocks, MAX_NAMES)
        self._now_s = asyncio.get_running_loop().time
        self.compute = ComputePace()
        self.peers = Peers(wire, self._block_tokens, self._block_bytes, self._new_pace)
        self.tiers = {tier.name: TierSource(tier, self._new_pace(), Yield()) for tier in tiers}

    def expected_blocks(self, names: Sequence[bytes], peer: Peer | None) -> int:
        return max((source.reach(names, 0) for source in self._sources(peer) if source.certain), default=0)

    def may_have(self, names: Sequence[bytes], index: int, peer: Peer | None) -> bool:
        return any(_has(source, names, index) for source in self._sources(peer))

    async def restore(self, restore: Restore) -> None:
        """After each gain it starts again from the fastest, whose own run may resume past the gap."""
        sources = self._sources(restore.peer)
        while restore.missing_blocks:
            source = next((each for each in sources if _has(each, restore.names, restore.next_block)), None)
            if source is None:
                return
            if await self._take(source, restore):
                sources = [each for each in sources if each is not source]

    async def restore_from_host(self, restore: Restore) -> None:
        if host := self.tiers.get(TierName.HOST):
            await self._take(host, restore)

    def _new_pace(self) -> SourcePace:
        return SourcePace(self.compute, self._chunk_blocks * self._block_tokens)

    def _sources(self, peer: Peer | None) -> list[Source]:
        own: list[Source] = [source for source in self.tiers.values() if source.certain]
        shared: list[Source] = [source for source in self.tiers.values() if not source.certain]
        return [*own, *([self.peers.source(peer)] if peer else []), *shared]

    async def _take(self, source: Source, restore: Restore) -> bool:
        """Whether it fell short of its reach, and so is not to be asked again."""
        end = source.reach(restore.names, restore.next_block)
        if end > restore.next_block and self._is_worth(source, restore, end):
            began_s = self._now_s()
            async with source.open() as read:
                while True:
                    first, most_blocks = restore.next_block, min(self._chunk_blocks, restore.run_blocks)
                    if not most_blocks:
                        break
                    async with read(restore.names[first : min(end, first + most_blocks)]) as pieces:
                        count = sum(map(len, pieces)) // self._block_bytes
                        if not count or not (pin := restore.pin_next(count)):
                            break
                        with pin as blocks:
                            await self._executor.write_blocks(blocks, pieces)
                    source.counts.hit_tokens += restore.credit(count)
                    source.counts.read_bytes += count * self._block_bytes
                    source.pace.add_read(count * self._block_tokens, self._now_s() - began_s, self._now_s())
                    began_s = self._now_s()
                    if restore.next_block == end or not self._is_worth(source, restore, end):
                        break
        return restore.next_block < end

    def _is_worth(self, source: Source, restore: Restore, end: int) -> bool:
        tokens = (end - restore.next_block) * self._block_tokens
        worth = source.pace.is_worth(tokens, self._now_s())
        if not worth and source.certain:
            source.counts.declined_tokens += tokens
        return worth


def _has(source: Source, names: Sequence[bytes], index: int) -> bool:
    return source.reach(names[: index + 1], index) > index
