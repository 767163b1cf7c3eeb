"""Reference counts and content names for one cache group's blocks."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """Each block is held, reusable (named, and evicted oldest first) or empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        self._empty = list(reversed(range(size)))  # a stack, so that a light load touches little memory
        self._reusable: OrderedDict[int, None] = OrderedDict()
        self._name_of: dict[int, bytes] = {}
        self._block_of: dict[bytes, int] = {}

    @property
    def reusable(self) -> int:
        return len(self._reusable)

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._reusable)

    @property
    def held(self) -> int:
        return self.size - self.available

    def find_prefix(self, names: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of leading names. They may be evicted until retained."""
        blocks = []
        for name in names:
            block = self._block_of.get(name)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def count_unheld(self, blocks: Sequence[int]) -> int:
        return sum(block in self._reusable for block in blocks)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available, "the caller checks for room first"
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def retain(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if self._references[block] == 0:
                del self._reusable[block]
            self._references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix's tail is useless without its head, so it must be evicted sooner.
        for block in reversed(blocks):
            assert self._references[block] > 0, f"block {block} was released twice"
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            if block in self._name_of:
                self._reusable[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, name: bytes) -> None:
        """Make a full, held block findable. A second copy of the same content stays nameless."""
        if name not in self._block_of:
            self._block_of[name] = block
            self._name_of[block] = name

    def _evict(self) -> int:
        block, _ = self._reusable.popitem(last=False)
        del self._block_of[self._name_of.pop(block)]
        return block
