"""The order in which a tier gives up blocks: least recently used first, and never a head before its tail."""

from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence


class PrefixLru:
    """A block whose turn comes while it has children is passed over, and goes right after the last of them.

    So using a prefix needs to touch only its last block, and every operation takes constant time on average.
    """

    def __init__(self) -> None:
        self._parent_of: dict[bytes, bytes | None] = {}
        self._children: dict[bytes, int] = {}  # also of a parent that was lost, since it may be written again
        self._queue: OrderedDict[bytes, float] = OrderedDict()  # the time of each one's last use, oldest first
        self._passed: dict[bytes, float] = {}
        self.evicted_blocks = 0
        self.evicted_idle_s = 0.0

    def __len__(self) -> int:
        return len(self._parent_of)

    def __contains__(self, name: object) -> bool:
        return name in self._parent_of

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._parent_of)

    def parent_of(self, name: bytes) -> bytes | None:
        return self._parent_of[name]

    def add(self, name: bytes, parent: bytes | None, now_s: float) -> None:
        assert name not in self._parent_of, "a block is added once"
        self._parent_of[name] = parent
        self._queue[name] = now_s
        if parent is not None:
            self._children[parent] = self._children.get(parent, 0) + 1

    def touch(self, chain: Sequence[bytes], now_s: float) -> None:
        """`chain` runs from a prompt's first block. Those of its blocks that are here count as just used."""
        name = next((name for name in reversed(chain) if name in self._parent_of), None)
        if name is not None:
            self._passed.pop(name, None)
            self._queue[name] = now_s
            self._queue.move_to_end(name)

    def evict(self, now_s: float, busy: Container[bytes] = ()) -> bytes | None:
        """Remove the coldest block that has no children and is not `busy`. None if there is no such block."""
        for _ in range(len(self._queue)):
            name, used_s = next(iter(self._queue.items()))
            if name in self._children:
                self._passed[name] = self._queue.pop(name)
            elif name in busy:
                self._queue[name] = now_s
                self._queue.move_to_end(name)
            else:
                self.remove(name)
                self.evicted_blocks += 1
                self.evicted_idle_s += now_s - used_s
                return name
        return None

    def remove(self, name: bytes) -> None:
        """Out of turn, as when it is found damaged. Its children stay."""
        parent = self._parent_of.pop(name)
        used_s = self._queue.pop(name) if name in self._queue else self._passed.pop(name)
        if parent is None:
            return
        self._children[parent] -= 1
        if not self._children[parent]:
            del self._children[parent]
            if parent in self._passed:
                self._queue[parent] = max(used_s, self._passed.pop(parent))
                self._queue.move_to_end(parent, last=False)
