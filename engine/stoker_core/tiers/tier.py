"""What a tier below the device does. Blocks go by name, and hold all cache groups as `Executor` lays them out."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

from stoker_core.cache_report import TierBudget, TierName, TierReport

Pieces = Sequence[memoryview]  # consecutive blocks; each piece is a whole number of them
Fill = Callable[[Pieces], Awaitable[None]]


class Link(NamedTuple):
    """A block in its chain."""

    name: bytes
    parent: bytes | None  # None for a prompt's first block


def each_block(pieces: Pieces, block_bytes: int) -> list[memoryview]:
    return [piece[start : start + block_bytes] for piece in pieces for start in range(0, len(piece), block_bytes)]


class Tier(Protocol):
    """Called on the event loop, which it never blocks. Its own failures are misses and warnings, never exceptions."""

    @property
    def name(self) -> TierName: ...

    @property
    def shared(self) -> bool:
        """Other workers write to it too, so it may hold more than `in` knows of, and is worth asking."""

    @property
    def enabled(self) -> bool:
        """False while it is off. While it is on but not usable, blocks wait for it."""

    @property
    def opening(self) -> bool:
        """Its first try to become usable is under way."""

    @property
    def usable(self) -> bool:
        """False while it is off, or cannot be reached. It is then neither read nor written."""

    @property
    def bypassed(self) -> bool:
        """It has no room. It is still read, but no block waits for it."""

    def __contains__(self, name: bytes) -> bool:
        """From the moment `write` returns, if it took the block."""

    def names(self) -> list[bytes]:
        """All that it holds. A shared tier lists none."""

    def touch(self, chain: Sequence[bytes]) -> None:
        """A request has just used these blocks, which run from a prompt's first. The tier may lack any of them."""

    async def room(self) -> int:
        """Wait until `write` can take blocks at once, and say how many. It is here that a slow tier holds back."""

    async def write(self, links: Sequence[Link], fill: Fill) -> None:
        """Take blocks, parents before children, with one call at a time.

        The blocks are held where they are until this returns, so it waits for nothing slower than memory. It calls
        `fill` at most once, with space for all of them or for the first few.
        """

    def read(self, names: Sequence[bytes]) -> AbstractAsyncContextManager[Pieces]:
        """The first few blocks, checked, and valid inside the context: at least one if it can give the first.

        It has a deadline, may be cancelled, and may be called several times at once.
        """

    def set_budget(self, budget: TierBudget) -> None:
        """It shrinks to fit in the background."""

    def set_retiring(self, retiring: bool) -> None:
        """A process that is on its way out gives up whatever its successor needs."""

    async def trim(self, keep_bytes: int) -> None:
        """Drop the coldest blocks until at most this much is left. With 0, none comes back after a restart."""

    def report(self) -> TierReport:
        """`hit_tokens`, `dropped_blocks` and `declined_tokens` are filled in by the caller."""

    async def run(self, on_change: Callable[[bytes], None]) -> None:
        """Its background work, until cancelled. It tells `on_change` of each name that comes or goes, unless shared."""
