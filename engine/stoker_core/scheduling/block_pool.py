"""Reference counts and content names for one cache group's blocks."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse, islice


class BlockPool:
    """Each block is held, reusable (named, and evicted oldest first) or empty.

    A named block can also be guarded, which keeps it from eviction without counting as a use.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        self._empty = list(reversed(range(size)))  # a stack, so that a light load touches little memory
        self._reusable: OrderedDict[int, float] = OrderedDict()  # since when
        self._name_of: dict[int, bytes] = {}
        self._block_of: dict[bytes, int] = {}
        self._guards: Counter[int] = Counter()
        self.guarded_reusable = 0
        self.total_references = 0
        self.now_s = 0.0
        self.on_change: Callable[[bytes], None] = lambda _: None
        self.published_blocks = self.evicted_blocks = 0
        self.evicted_idle_s = 0.0

    def __contains__(self, name: bytes) -> bool:
        return name in self._block_of

    def names(self) -> list[bytes]:
        return list(self._block_of)

    def references(self, block: int) -> int:
        return self._references[block]

    @property
    def reusable(self) -> int:
        return len(self._reusable)

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._reusable) - self.guarded_reusable

    @property
    def held(self) -> int:
        return self.size - len(self._empty) - len(self._reusable)

    def find_prefix(self, names: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of leading names. They may be evicted until retained."""
        blocks = []
        for name in names:
            block = self._block_of.get(name)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def count_available(self, blocks: Sequence[int]) -> int:
        return sum(block in self._reusable and block not in self._guards for block in blocks)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.available, "the caller checks for room first"
        self.evict(count - len(self._empty))
        blocks = [self._empty.pop() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        self.total_references += count
        return blocks

    def retain(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if self._references[block] == 0:
                del self._reusable[block]
                self.guarded_reusable -= block in self._guards
            self._references[block] += 1
        self.total_references += len(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        self.total_references -= len(blocks)
        # Last block first: a prefix's tail is useless without its head, so it must be evicted sooner.
        for block in reversed(blocks):
            assert self._references[block] > 0, f"block {block} was released twice"
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            if block in self._name_of:
                self._reusable[block] = self.now_s
                self.guarded_reusable += block in self._guards
            else:
                self._empty.append(block)

    def publish(self, block: int, name: bytes) -> bool:
        """Make a full, held block findable. A second copy of the same content stays nameless, and gives False."""
        if name not in self._block_of:
            self._block_of[name] = block
            self._name_of[block] = name
            self.published_blocks += 1
            self.on_change(name)
        return self._block_of[name] == block

    def refresh(self, chain: Sequence[bytes]) -> None:
        """Count a prefix as just used."""
        for block in reversed(self.find_prefix(chain)):
            if block in self._reusable:
                self._reusable[block] = self.now_s
                self._reusable.move_to_end(block)

    def guard(self, blocks: Sequence[int]) -> None:
        self.guarded_reusable += self.count_available(blocks)
        self._guards.update(blocks)

    def unguard(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._guards[block] -= 1
            if not self._guards[block]:
                self._guards.pop(block)
        self.guarded_reusable -= self.count_available(blocks)

    def evict(self, count: int) -> None:
        """Up to so many."""
        if count <= 0:
            return
        for block in list(islice(filterfalse(self._guards.__contains__, self._reusable), count)):
            self.evicted_blocks += 1
            self.evicted_idle_s += self.now_s - self._reusable.pop(block)
            self._empty.append(block)
            del self._block_of[name := self._name_of.pop(block)]
            self.on_change(name)
