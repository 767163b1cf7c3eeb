"""What one worker believes the store holds, and the order in which it keeps that alive."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

MAX_KNOWN_BLOCKS = 2**17
BELIEVED_FOR_S = 300.0
MAX_WAITING_CHAINS = 256
MAX_REFRESH_BLOCKS = 4096  # in one round


class KnownBlocks:
    """The store tells nobody of an eviction, so a belief expires unless something confirms it."""

    def __init__(self, max_blocks: int = MAX_KNOWN_BLOCKS) -> None:
        self._max_blocks = max_blocks
        self._blocks: OrderedDict[bytes, tuple[bytes | None, float]] = OrderedDict()  # parent; when last confirmed

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, name: bytes) -> bool:
        return name in self._blocks

    def confirm(self, name: bytes, parent: bytes | None, now_s: float) -> None:
        """A `parent` of None leaves one that is already known."""
        known_parent, _ = self._blocks.pop(name, (None, 0.0))
        self._blocks[name] = (parent or known_parent, now_s)
        if len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)

    def confirm_run(self, names: Sequence[bytes], now_s: float) -> None:
        for parent, name in zip((None, *names), names, strict=False):
            self.confirm(name, parent, now_s)

    def forget(self, names: Iterable[bytes]) -> None:
        for name in names:
            self._blocks.pop(name, None)

    def clear(self) -> None:
        self._blocks.clear()

    def expire(self, now_s: float) -> None:
        while self._blocks and now_s - next(iter(self._blocks.values()))[1] > BELIEVED_FOR_S:
            self._blocks.popitem(last=False)

    def chain_to(self, tip: bytes) -> list[bytes]:
        """From the earliest ancestor that it knows."""
        chain: list[bytes] = []
        name: bytes | None = tip
        while name is not None and name in self._blocks and len(chain) < len(self._blocks):
            chain.append(name)
            name = self._blocks[name][0]
        return chain[::-1]


class RefreshQueue:
    """Chains that were just used or extended. Mooncake evicts what it was asked about longest ago, and a head is
    written before its tail. So each of these is asked about again, from its tail to its head."""

    def __init__(self, known: KnownBlocks) -> None:
        self._known = known
        self._waiting: dict[bytes, Sequence[bytes] | None] = {}  # by last block; None if `known` has the chain

    def note_used(self, chain: Sequence[bytes]) -> None:
        if chain:
            self._add(chain[-1], chain[:MAX_REFRESH_BLOCKS])

    def note_written(self, name: bytes, parent: bytes | None) -> None:
        if parent is not None and self._waiting.get(parent) is None:
            self._waiting.pop(parent, None)
        self._add(name, self._waiting.get(name))

    def clear(self) -> None:
        self._waiting.clear()

    def take(self) -> list[Sequence[bytes]]:
        """Those that have waited longest. It stops at the chain that brings it to `MAX_REFRESH_BLOCKS`."""
        chains, blocks = [], 0
        while self._waiting and blocks < MAX_REFRESH_BLOCKS:
            tip = next(iter(self._waiting))
            chains.append(self._waiting.pop(tip) or self._known.chain_to(tip)[:MAX_REFRESH_BLOCKS])
            blocks += len(chains[-1])
        return chains

    def _add(self, tip: bytes, chain: Sequence[bytes] | None) -> None:
        self._waiting[tip] = chain
        if len(self._waiting) > MAX_WAITING_CHAINS:
            del self._waiting[next(iter(self._waiting))]


def tails_first(chains: Iterable[Sequence[bytes]]) -> list[bytes]:
    """Each block once, and after all of its descendants."""
    return list(dict.fromkeys(name for chain in chains for name in chain))[::-1]
