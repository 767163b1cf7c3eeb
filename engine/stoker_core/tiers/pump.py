"""Copies blocks down to one tier in the background, heads before tails."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from stoker_core.scheduling.cache import Guard
from stoker_core.tiers.holdings import Holdings
from stoker_core.tiers.tier import Link, Tier

MAX_BACKLOG_BLOCKS = 65_536
LAG_WINDOW_S = 60.0
_LAGGING_SHARE = 0.1
_LOOK_AGAIN_S = 0.1  # while blocks wait for a tier that is not usable


@dataclass
class _Window:
    began_s: float
    written_blocks: int = 0
    late_blocks: int = 0


class Pump:
    """The backlog holds only names. A block that has left the faster tiers by its turn is dropped, with its tail."""

    def __init__(self, tier: Tier, holdings: Holdings, batch_blocks: int, *, guards_backlog: bool) -> None:
        """`guards_backlog` keeps waiting blocks from eviction, and so is only for a tier as quick as memory."""
        self._tier = tier
        self._holdings = holdings
        self._batch_blocks = batch_blocks
        self._guards_backlog = guards_backlog
        self._backlog: OrderedDict[bytes, bytes | None] = OrderedDict()  # each one's parent
        self._guards: dict[bytes, Guard] = {}
        self._offered = asyncio.Event()
        self._now_s = asyncio.get_running_loop().time
        self._window = _Window(self._now_s())
        self.dropped_blocks = 0

    @property
    def lagging(self) -> bool:
        """Lately, a notable share of blocks has left memory before the tier could take it."""
        window = self._recent()
        return window.late_blocks > _LAGGING_SHARE * (window.late_blocks + window.written_blocks)

    def offer(self, chain: Sequence[bytes], first: int, end: int) -> None:
        if not self._tier.enabled:
            return
        if self._tier.bypassed:
            self.dropped_blocks += sum(not self._has(name) for name in chain[first:end])
            return
        for index in range(first, end):
            name = chain[index]
            if self._has(name):
                continue
            if not self._holdings.has(name):  # of a finished chunk, so only part of it is here
                return
            if len(self._backlog) >= MAX_BACKLOG_BLOCKS:
                self.dropped_blocks += end - index
                self._recent().late_blocks += end - index
                return
            self._backlog[name] = chain[index - 1] if index else None
            if self._guards_backlog:
                self._guards[name] = self._holdings.cache.guard([name])
            self._offered.set()

    def offer_again(self, chain: Sequence[bytes]) -> None:
        """A prefix can stay hot on the device for so long that this tier evicts it, and its tails would be orphans."""
        first = len(chain) if self._tier.enabled and not self._tier.bypassed else 0
        while first and not self._has(chain[first - 1]):
            first -= 1
        self.offer(chain, first, len(chain))

    def forget(self) -> None:
        self._finish(list(self._backlog))

    async def run(self) -> None:
        while await self._offered.wait():
            if not self._tier.enabled:
                self.forget()
            if not self._backlog:
                self._offered.clear()
            elif self._tier.usable:
                await self._write_some(min(await self._tier.room(), self._batch_blocks))
                await asyncio.sleep(0)
            else:
                await asyncio.sleep(_LOOK_AGAIN_S)

    def _recent(self) -> _Window:
        if self._now_s() > self._window.began_s + LAG_WINDOW_S:
            self._window = _Window(self._now_s())
        return self._window

    def _has(self, name: bytes) -> bool:
        return name in self._backlog or name in self._tier

    async def _write_some(self, count: int) -> None:
        tier, names = self._tier, list(islice(self._backlog, max(1, count)))
        links: dict[bytes, Link] = {}
        for name in names:
            parent = self._backlog[name]
            if name not in tier and (parent is None or parent in links or parent in tier):
                links[name] = Link(name, parent)
        if not tier.usable:
            return
        if links:
            async with self._holdings.hold(list(links)) as run:
                if run.blocks:
                    await tier.write(list(links.values())[: run.blocks], run.copy_to)
            last_tried = list(links)[max(1, run.blocks) - 1]
            names = names[: names.index(last_tried) + 1]
        dropped = [name for name in names if name not in tier]
        self.dropped_blocks += len(dropped)
        window = self._recent()
        window.written_blocks += len(names) - len(dropped)
        window.late_blocks += sum(not self._holdings.has(name) for name in dropped)
        self._finish(names)

    def _finish(self, names: Sequence[bytes]) -> None:
        for name in names:
            self._backlog.pop(name, None)
            if guard := self._guards.pop(name, None):
                guard.release()
        if self._guards_backlog:
            self._holdings.on_unguard()
