"""Host memory that KV passes through on its way between workers."""

import ctypes
import mmap

from stoker_core.host import huge_page_memory


class Staging:
    def __init__(self, size_bytes: int) -> None:
        self._memory = huge_page_memory(size_bytes)
        self.view = memoryview(self._memory)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def drop_pages(self) -> None:
        """Give the memory back, but keep its addresses, so that a late write still lands nowhere that matters."""
        self._memory.madvise(mmap.MADV_DONTNEED)
