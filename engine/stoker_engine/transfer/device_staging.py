"""Staging in device memory, from which a NIC or another GPU reads with no copy to the host.

It is plain torch, so it runs unchanged on a CPU.
"""

import hashlib
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

from stoker_core.scheduling.cache import Blocks
from stoker_core.serving.transfer import EngineChunk, TransferError
from stoker_engine.kv_store import KvStore
from stoker_engine.transfer.medium import Gpu
from stoker_engine.transfer.wire import SLOTS

_MAX_SLOT_BYTES = 32 * 2**20  # a fast NIC moves this in about the time that Python needs for a chunk
PULLS_EACH_WAY = 4  # further ones go through the host
_WORD_BYTES = 4
_ROW_WORDS = 4096

Copy = Callable[[Callable[[], Any]], Awaitable[Any]]  # runs it on a copy thread, and to its end


def gpu_of(device: torch.device) -> Gpu | None:
    if device.type != "cuda":
        return None
    card: Any = torch.cuda.get_device_properties(device)
    return Gpu(device.index, f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0")


def slot_bytes_for(pool_bytes: int) -> int:
    """Staging comes out of the memory that a worker leaves free, so all of it takes at most 1/32 of the pool's size."""
    return min(_MAX_SLOT_BYTES, pool_bytes // 32 // (2 * PULLS_EACH_WAY * SLOTS))


class DeviceChecksum:
    """The device multiplies each word by its column's 64-bit key and sums each row; the host hashes the sums.

    Keys are odd, so any one damaged word shows. Other damage to a row escapes about once in 2**32 times at worst.
    """

    def __init__(self, device: torch.device) -> None:
        seed = bytearray(hashlib.shake_128(b"stoker device checksum").digest(8 * _ROW_WORDS))
        self._keys = (torch.frombuffer(seed, dtype=torch.int64) | 1).to(device)

    def __call__(self, words: Tensor) -> int:
        whole = len(words) // _ROW_WORDS * _ROW_WORDS
        rows, tail = words[:whole].view(-1, _ROW_WORDS), words[whole:].unsqueeze(0)
        sums = torch.cat([(part * self._keys[: part.shape[1]]).sum(1) for part in (rows, tail)])
        return xxhash.xxh3_64_intdigest(sums.cpu().numpy().tobytes(), seed=len(words))


@dataclass(frozen=True, eq=False)
class DeviceSlot:
    words: Tensor
    store: KvStore
    checksum: DeviceChecksum
    copy: Copy

    @property
    def address(self) -> int:
        return self.words.data_ptr()

    @property
    def size_bytes(self) -> int:
        return self.words.nbytes

    async def fill(self, blocks: Blocks) -> tuple[int, int]:
        """Gives the size and the checksum."""
        size_bytes = self.store.format.bytes_of(blocks)
        if size_bytes > self.size_bytes:
            raise TransferError(f"{size_bytes} bytes were asked for at once, and staging holds {self.size_bytes}")

        def gather() -> int:
            words = self.store.gather(blocks).view(-1)
            self.words[: len(words)].copy_(words)
            return self.checksum(words)

        return size_bytes, await self.run(gather)

    def holding(self, size_bytes: int, checksum: int) -> EngineChunk:
        return _Arrived(self, size_bytes, checksum)

    async def run(self, work: Callable[[], Any]) -> Any:
        def beside_steps() -> Any:
            with self.store.copying():
                return work()

        try:
            return await self.copy(beside_steps)
        except torch.OutOfMemoryError as error:
            raise TransferError("the device has no memory to spare for a copy") from error


@dataclass(frozen=True)
class _Arrived:
    slot: DeviceSlot
    size_bytes: int
    checksum: int

    async def write_if_intact(self, blocks: Blocks) -> bool:
        def scatter() -> bool:
            # Device memory is too dear to retire after a failed read. Instead, what is checked and written is a copy
            # that Mooncake cannot reach, so a late write can fail the check but never slip in after it.
            words = self.slot.words[: self.size_bytes // _WORD_BYTES].clone()
            if intact := self.slot.checksum(words) == self.checksum:
                self.slot.store.scatter(blocks, words)
            return intact

        return bool(await self.slot.run(scatter))


class SlotPool:
    """The slots that have rested longest go first. Any thread may give some back."""

    def __init__(self, idle: list[list[DeviceSlot]]) -> None:
        self._idle = deque(idle)

    def __len__(self) -> int:
        return len(self._idle)

    def take(self) -> list[DeviceSlot] | None:
        return self._idle.popleft() if self._idle else None

    def give_back(self, slots: list[DeviceSlot]) -> None:
        self._idle.append(slots)


class DeviceStaging:
    """One allocation, made and registered up front: a peer's engine learns what is registered only at first contact."""

    def __init__(self, store: KvStore, copy: Copy, slot_bytes: int) -> None:
        slot_words = max(1, slot_bytes // store.block_bytes) * store.block_bytes // _WORD_BYTES
        self._store = store
        self._memory = self._allocate((2, PULLS_EACH_WAY, SLOTS, slot_words))
        checksum = DeviceChecksum(store.device)
        self.for_holder, self.for_lanes = (
            SlotPool([[DeviceSlot(words, store, checksum, copy) for words in pull] for pull in side])
            for side in self._memory
        )

    def register_with(self, register: Callable[[int, int, str], None]) -> None:
        device = self._store.device
        with self._store.copying():  # Mooncake needs the device to be this thread's
            register(self._memory.data_ptr(), self._memory.nbytes, str(device) if device.type == "cuda" else "*")

    def _allocate(self, shape: tuple[int, ...]) -> Tensor:
        device = self._store.device
        if device.type != "cuda":
            return torch.empty(shape, dtype=torch.int32)
        # For NVLink, Mooncake exports the whole CUDA allocation around an address, so this must share its with nothing.
        self._own_pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(self._own_pool, device):
            return torch.empty(shape, dtype=torch.int32, device=device)
