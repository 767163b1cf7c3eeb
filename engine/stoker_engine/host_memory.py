"""The memory of a real worker's host tier."""

import asyncio
import mmap
import threading
import weakref
from collections.abc import Sequence
from queue import SimpleQueue
from typing import NoReturn

import numpy as np
import torch

from stoker_core.host import huge_page_memory
from stoker_engine.executor import ThreadedExecutor


class ThreadedMemory:
    """Implements `HostMemory`. It is pinned beside a GPU, so that copies to it need no bounce buffer."""

    def __init__(self, device: torch.device, executor: ThreadedExecutor) -> None:
        self._executor = executor
        self._pin = _Pinning(device).pin if device.type == "cuda" else memoryview

    async def allocate(self, size_bytes: int) -> memoryview:
        return await asyncio.to_thread(self._allocate, size_bytes)

    async def copy(self, targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
        await self._executor.copy(lambda: _copy(targets, sources))

    def _allocate(self, size_bytes: int) -> memoryview:
        try:
            return self._pin(huge_page_memory(size_bytes))
        except OSError as error:
            raise MemoryError(error.strerror) from error


class _Pinning:
    """Registers memory in place: torch's own pinned allocator rounds sizes up, and never gives memory back."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        self._unused = SimpleQueue[tuple[int, mmap.mmap]]()  # the one queue that a finaliser may use
        threading.Thread(target=self._unpin_unused, name="unpin", daemon=True).start()

    def pin(self, memory: mmap.mmap) -> memoryview:
        """Until its last view has gone. Not on a thread that launches kernels: a refusal would fail the next."""
        torch.cuda.set_device(self._device)
        array = np.frombuffer(memory, np.uint8)
        if int(outcome := self._runtime.cudaHostRegister(array.ctypes.data, len(memory), 0)):
            raise MemoryError(f"CUDA could not pin host memory: {self._runtime.cudaGetErrorString(outcome)}")
        weakref.finalize(array, self._unused.put, (array.ctypes.data, memory))
        return array.data

    def _unpin_unused(self) -> NoReturn:
        """Not where the last view goes. That is the event loop, which must not wait for a GPU, and has GPU 0."""
        torch.cuda.set_device(self._device)
        while True:
            address, memory = self._unused.get()
            self._runtime.cudaHostUnregister(address)
            del memory  # which unmaps it


def _copy(targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
    for target, source in zip(targets, sources, strict=True):
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))  # without the interpreter's lock
