"""Host memory for the weights, in one piece, so that small tensors get huge pages too.

A first touch can be slower than a fast disk, above all in a virtual machine, so an idle core may fault it in while
torch is being imported. This module must not import torch.
"""

import mmap
import threading
from pathlib import Path

import numpy as np

from stoker_core.checkpoint.source import Checkpoint
from stoker_core.host import available_memory_bytes, huge_page_memory
from stoker_core.launch import WorkerSpec

_STRIDE_BYTES = 256 * 2**20  # long, since each must win the interpreter's lock back from the import
_MAX_SHARE_OF_FREE = 0.5  # whether the model fits has not been worked out yet
_GPU_DRIVER = Path("/dev/nvidiactl")


class Arena:
    def __init__(self, size_bytes: int, *, touches: bool = True) -> None:
        self._memory = huge_page_memory(_whole_pages(size_bytes))
        self._taken_bytes = 0
        self._touched_bytes = 0
        self._settled = threading.Event()
        if not touches:
            self._settled.set()
        self._toucher = threading.Thread(target=self._touch, name="arena", daemon=True)
        self._toucher.start()

    def settle(self) -> int:
        """Stop touching, which would overwrite weights, and say how many bytes are resident."""
        self._settled.set()
        self._toucher.join()
        return self._touched_bytes

    def take(self, size_bytes: int) -> memoryview | None:
        """None once it is used up."""
        self.settle()
        start = self._taken_bytes
        if start + size_bytes > len(self._memory):
            return None
        self._taken_bytes += _whole_pages(size_bytes)
        return memoryview(self._memory)[start : start + size_bytes]

    def release_rest(self) -> None:
        self.settle()
        if self._taken_bytes < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, self._taken_bytes)

    def _touch(self) -> None:
        memory = np.frombuffer(self._memory, np.uint8)
        while self._touched_bytes < len(memory) and not self._settled.is_set():
            stride = memory[self._touched_bytes : self._touched_bytes + _STRIDE_BYTES]
            np.copyto(stride[:: mmap.PAGESIZE], 0)
            self._touched_bytes += len(stride)


def arena_for(spec: WorkerSpec, checkpoint: Checkpoint) -> Arena | None:
    """Only for a host's one CPU worker: peers would need the idle core, and could not count memory taken so early."""
    on_cpu = spec.device == "cpu" or (spec.device == "auto" and not _GPU_DRIVER.exists())
    size_bytes = sum(_whole_pages(tensor.size_bytes) for tensor in checkpoint.tensors.values())
    fits = 0 < size_bytes < available_memory_bytes() * _MAX_SHARE_OF_FREE
    alone = spec.peer_count == spec.own_layout.ranks == 1
    return Arena(size_bytes) if on_cpu and fits and alone and not spec.waits_to_load else None


def _whole_pages(size_bytes: int) -> int:
    return size_bytes + -size_bytes % mmap.PAGESIZE
