"""A small cache of what is costly to make again."""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps the last used entries, up to a count and a total size, in any unit. Safe to share between threads."""

    def __init__(self, most_size: int, most_entries: float = math.inf) -> None:
        self._most_entries = most_entries
        self._most_size = most_size
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: Value, size: int) -> None:
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = (value, size)
            self._size += size
            while len(self._entries) > self._most_entries or self._size > self._most_size:
                self._size -= self._entries.popitem(last=False)[1][1]
