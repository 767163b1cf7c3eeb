"""The places that a cached prefix can be restored from, behind one interface."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol

import xxhash

from stoker_core.protocol import Peer, Ticket
from stoker_core.scheduling.pace import RETRY_AFTER_S, SourcePace
from stoker_core.serving.transfer import ChunkRequest, KvSource, TransferError
from stoker_core.tiers.tier import Pieces, Tier

log = logging.getLogger(__name__)

MAX_PEERS = 1024
WARN_FOR_S = 60.0

Read = Callable[[Sequence[bytes]], AbstractAsyncContextManager[Pieces]]  # as `Tier.read`


@dataclass
class Yield:
    """What a source has been good for."""

    hit_tokens: int = 0
    read_bytes: int = 0
    declined_tokens: int = 0


class Source(Protocol):
    @property
    def pace(self) -> SourcePace: ...

    @property
    def counts(self) -> Yield: ...

    @property
    def certain(self) -> bool:
        """Whether `reach` is what it is known to hold, and not only what is worth asking for."""

    def reach(self, names: Sequence[bytes], first: int) -> int:
        """The end of the run of `names` that it can give from `first` on."""

    def open(self) -> AbstractAsyncContextManager[Read]:
        """A failure ends the context early, and raises nothing."""


@dataclass
class TierSource:
    tier: Tier
    pace: SourcePace
    counts: Yield

    @property
    def certain(self) -> bool:
        return not self.tier.shared

    def reach(self, names: Sequence[bytes], first: int) -> int:
        if not self.tier.usable:
            return first
        if self.tier.shared:
            return len(names)
        return first + len(list(takewhile(self.tier.__contains__, names[first:])))

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Read]:
        yield self.tier.read


@dataclass
class _Acquaintance:
    pace: SourcePace
    shunned_until_s: float = 0.0


class Peers:
    """Other workers' caches. One that fails is left alone for a while, so that it delays only the first to ask."""

    def __init__(self, wire: KvSource, block_tokens: int, block_bytes: int, new_pace: Callable[[], SourcePace]) -> None:
        self._wire = wire
        self._block_tokens = block_tokens
        self._block_bytes = block_bytes
        self._new_pace = new_pace
        self._known: dict[tuple[str, int], _Acquaintance] = {}
        self._now_s = asyncio.get_running_loop().time
        self._last_failure: tuple[float, str] | None = None
        self.counts = Yield()
        self.failed_reads = 0

    @property
    def warning(self) -> str | None:
        at_s, text = self._last_failure or (0.0, None)
        return text if self._now_s() < at_s + WARN_FOR_S else None

    def source(self, peer: Peer) -> Source:
        known = self._known.pop((peer.host, peer.port), None) or _Acquaintance(self._new_pace())
        self._known[peer.host, peer.port] = known
        if len(self._known) > MAX_PEERS:
            del self._known[next(iter(self._known))]
        blocks = 0 if self._now_s() < known.shunned_until_s else peer.token_count // self._block_tokens
        return _PeerSource(known.pace, self.counts, blocks, lambda: self._connect(peer, known))

    @asynccontextmanager
    async def _connect(self, peer: Peer, known: _Acquaintance) -> AsyncIterator[Read]:
        opened = False
        try:
            async with self._wire.open(Ticket(peer.host, peer.port, "", peer.token_count)) as reader:

                @asynccontextmanager
                async def read(names: Sequence[bytes]) -> AsyncIterator[Pieces]:
                    chunk = await reader.read(ChunkRequest("", b"", 0, len(names), tuple(names)))
                    blocks, rest = divmod(len(chunk.data), self._block_bytes)
                    if rest or blocks > len(names) or xxhash.xxh3_64_intdigest(chunk.data) != chunk.checksum:
                        raise TransferError("the checksum does not match")
                    yield [chunk.data] if blocks else []

                opened = True
                yield read
        except TransferError as error:
            self.failed_reads += 1
            known.shunned_until_s = self._now_s() + RETRY_AFTER_S
            self._last_failure = (self._now_s(), f"could not pull a cached prefix from {peer.worker_id}: {error}")
            log.warning("%s", self.warning)
            if not opened:
                yield _read_nothing


@dataclass
class _PeerSource:
    pace: SourcePace
    counts: Yield
    blocks: int
    connect: Callable[[], AbstractAsyncContextManager[Read]]
    certain: bool = True

    def reach(self, names: Sequence[bytes], first: int) -> int:
        return max(first, min(len(names), self.blocks))

    def open(self) -> AbstractAsyncContextManager[Read]:
        return self.connect()


@asynccontextmanager
async def _read_nothing(_: Sequence[bytes]) -> AsyncIterator[Pieces]:
    yield []
