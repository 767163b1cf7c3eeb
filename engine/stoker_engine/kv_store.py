"""The device memory behind the block pools."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker_core.kv_format import KvFormat
from stoker_core.scheduling.cache import Blocks
from stoker_core.tiers.tier import Pieces
from stoker_engine.weights import torch_dtype
from stoker_kernels.interface import LayerCache

_BATCH_BYTES = 32 * 2**20  # bounds the temporaries of a copy between host and device

Rows = NDArray[np.int32]  # a block to a row


class KvStore:
    """All layers of a block lie together, so that a block moves as one piece.

    Copies treat it as a row of 32-bit words, and take many blocks a call, so that they seldom need the GIL.
    """

    def __init__(self, kv_format: KvFormat, block_count: int, device: torch.device) -> None:
        dtype = torch_dtype(kv_format.dtype)
        pools = [
            torch.empty((block_count, *group.block_shape(kv_format.block_size)), dtype=dtype, device=device)
            for group in kv_format.layout
        ]
        self.layers = [[LayerCache(layer[:, 0], layer[:, 1]) for layer in pool.unbind(1)] for pool in pools]
        self.device = device
        self.block_bytes = kv_format.block_bytes
        self._pools = [pool.view(block_count, -1).view(torch.int32) for pool in pools]
        edges = accumulate((pool.shape[1] for pool in self._pools), initial=0)
        self._columns = [slice(start, end) for start, end in pairwise(edges)]  # each group's part of a row
        self._block_words = self._columns[-1].stop
        # NumPy moves whole rows, where torch's scatter on a CPU moves single words.
        self._host_pools = [pool.numpy() for pool in self._pools] if device.type == "cpu" else None
        # Blocks are copied only after the step that wrote them has ended, so copies need not queue behind steps.
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def read_blocks(self, blocks: Blocks, into: Pieces) -> None:
        if self._host_pools:
            for ids, rows in self._batches(blocks, into):
                for pool, group_ids, columns in zip(self._host_pools, ids, self._columns, strict=True):
                    pool.take(group_ids, axis=0, out=rows[:, columns], mode="clip")  # "raise" would copy twice
            return
        with self.copying():
            for ids, rows in self._batches(blocks, into):
                torch.from_numpy(rows).copy_(self.gather(ids), non_blocking=True)

    def write_blocks(self, blocks: Blocks, data: Pieces) -> None:
        if self._host_pools:
            for ids, rows in self._batches(blocks, data):
                for pool, group_ids, columns in zip(self._host_pools, ids, self._columns, strict=True):
                    pool[group_ids] = rows[:, columns]
            return
        with self.copying():
            for ids, rows in self._batches(blocks, data):
                self.scatter(ids, torch.from_numpy(rows).to(self.device, non_blocking=True))

    def in_place(self, blocks: Blocks) -> list[memoryview]:
        """What `read_blocks` would copy, where it lies. Only on a CPU."""
        assert self._host_pools
        return [
            pool[block].data.cast("B")
            for ids in zip(*blocks, strict=True)
            for pool, block in zip(self._host_pools, ids, strict=True)
        ]

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Work on the device that is begun inside runs beside the steps, and has ended on the way out."""
        if not self._copy_stream:
            yield
            return
        torch.cuda.set_device(self.device)  # or leaving the stream would put this thread, and a new context, on GPU 0
        try:
            with torch.cuda.stream(self._copy_stream):
                yield
        finally:
            self._copy_stream.synchronize()

    def gather(self, blocks: Blocks) -> Tensor:
        """A copy on the device, a block to a row. Call it while `copying`."""
        groups = [pool.index_select(0, ids) for pool, ids in zip(self._pools, self._on_device(blocks), strict=True)]
        return groups[0] if len(groups) == 1 else torch.cat(groups, dim=1)

    def scatter(self, blocks: Blocks, words: Tensor) -> None:
        """The reverse of `gather`."""
        rows = words.view(-1, self._block_words)
        for pool, ids, columns in zip(self._pools, self._on_device(blocks), self._columns, strict=True):
            pool.index_copy_(0, ids, rows[:, columns])

    def _on_device(self, blocks: Blocks) -> tuple[Tensor, ...]:
        ids = torch.tensor(blocks, dtype=torch.int64, pin_memory=self._copy_stream is not None)
        return ids.to(self.device, non_blocking=True).unbind()

    def _batches(self, blocks: Blocks, pieces: Pieces) -> Iterator[tuple[Blocks, Rows]]:
        done, count = 0, len(blocks[0])
        batch_blocks = max(1, _BATCH_BYTES // self.block_bytes)
        if sum(map(len, pieces)) < count * self.block_bytes:
            raise ValueError(f"{count} blocks do not fit in {sum(map(len, pieces))} bytes")
        for piece in pieces:
            rest = np.frombuffer(piece, np.int32).reshape(-1, self._block_words)[: count - done]
            while len(rest):
                rows, rest = rest[:batch_blocks], rest[batch_blocks:]
                yield [ids[done : done + len(rows)] for ids in blocks], rows
                done += len(rows)
