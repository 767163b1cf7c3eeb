"""The tiers under a real worker's device."""

import asyncio
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from stoker_core.host import available_memory_bytes
from stoker_core.launch import WorkerSpec
from stoker_core.memory_plan import default_host_tier_bytes
from stoker_core.tiers.hierarchy import LowerTiers
from stoker_core.tiers.host import HostTier
from stoker_core.tiers.tier import Tier
from stoker_engine.cluster.tier import ClusterTier
from stoker_engine.disk.tier import DiskTier
from stoker_engine.executor import ThreadedExecutor
from stoker_engine.startup import Engine


class ThreadedMemory:
    """Pinned beside a GPU, so that copies to it need no bounce buffer."""

    def __init__(self, device: torch.device, executor: ThreadedExecutor) -> None:
        self._device = device
        self._executor = executor

    async def allocate(self, size_bytes: int) -> memoryview:
        return await asyncio.to_thread(self._allocate, size_bytes)

    async def copy(self, targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
        await self._executor.copy(lambda: _copy(targets, sources))

    def _allocate(self, size_bytes: int) -> memoryview:
        try:
            memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return _pinned(memory, self._device) if self._device.type == "cuda" else memoryview(memory)


def _pinned(memory: mmap.mmap, device: torch.device) -> memoryview:
    """Registered in place: torch's own pinned allocator rounds sizes up, and never gives memory back."""
    torch.cuda.set_device(device)
    runtime, array = torch.cuda.cudart(), np.frombuffer(memory, np.uint8)  # type: ignore[no-untyped-call]
    address = array.ctypes.data
    if code := int(runtime.cudaHostRegister(address, len(memory), 0)):
        raise MemoryError(f"CUDA could not pin host memory (error {code})")

    def unpin(_keep_mapped: mmap.mmap) -> None:
        runtime.cudaHostUnregister(address)

    weakref.finalize(array, unpin, memory)
    return array.data


def _copy(targets: Sequence[memoryview], sources: Sequence[memoryview]) -> None:
    for target, source in zip(targets, sources, strict=True):
        np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))  # without the interpreter's lock


def lower_tiers(spec: WorkerSpec, engine: Engine, executor: ThreadedExecutor) -> LowerTiers:
    block_bytes, memory = engine.kv_format.block_bytes, ThreadedMemory(engine.hardware.device, executor)
    host_workers = max(1, max(spec.peer_count, torch.cuda.device_count()) // spec.local_ranks)
    pool_bytes = engine.kv_format.pool_bytes(engine.kv_blocks)
    host_bytes = default_host_tier_bytes(pool_bytes, available_memory_bytes(), host_workers)
    tiers: list[Tier] = [HostTier(memory, block_bytes, host_bytes)]
    if spec.kv_disk_dirs:
        tiers.append(DiskTier(spec.kv_disk_dirs, spec.id, block_bytes, spec.kv_budget))
    if spec.kv_cluster_master:
        tiers.append(ClusterTier(spec.kv_cluster_master, spec.host, block_bytes, spec.wire))
    return LowerTiers(tiers, memory)
