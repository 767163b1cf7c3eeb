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
            torch.empty((count, *group.block_shape(kv_format.block_size)), dtype=dtype, device=device)
            for group, count in zip(kv_format.layout, kv_format.pool_blocks(block_count), strict=True)
        ]
        # A latent cache has one vector for both.
        self.layers = [[LayerCache(layer[:, 0], layer[:, -1]) for layer in pool.unbind(1)] for pool in pools]
        self.device = device
        self.format = kv_format
        self.block_bytes = kv_format.block_bytes
        self.size_bytes = sum(pool.nbytes for pool in pools)
        self._pools = {
            group: pool.view(len(pool), -1).view(torch.int32) for group, pool in enumerate(pools) if pool.numel()
        }
        # NumPy moves whole rows, where torch's scatter on a CPU moves single words.
        self._host_pools = {group: pool.numpy() for group, pool in self._pools.items() if device.type == "cpu"}
        # Blocks are copied only after the step that wrote them has ended, so copies need not queue behind steps.
        self._copy_stream = _urgent_stream(device) if device.type == "cuda" else None

    def read_blocks(self, blocks: Blocks, into: Pieces) -> None:
        if self._host_pools:
            for ids, rows in self._batches(blocks, into):
                for group, columns in self._columns(blocks).items():
                    # The mode "raise" would copy twice.
                    self._host_pools[group].take(ids[group], axis=0, out=rows[:, columns], mode="clip")
            return
        with self.copying():
            for ids, rows in self._batches(blocks, into):
                torch.from_numpy(rows).copy_(self.gather(ids), non_blocking=True)

    def write_blocks(self, blocks: Blocks, data: Pieces) -> None:
        if self._host_pools:
            for ids, rows in self._batches(blocks, data):
                for group, columns in self._columns(blocks).items():
                    self._host_pools[group][ids[group]] = rows[:, columns]
            return
        with self.copying():
            for ids, rows in self._batches(blocks, data):
                self.scatter(ids, torch.from_numpy(rows).to(self.device, non_blocking=True))

    def in_place(self, blocks: Blocks) -> list[memoryview]:
        """What `read_blocks` would copy, where it lies. Only on a CPU."""
        groups = list(self._columns(blocks))
        return [
            self._host_pools[group][blocks[group][index]].data.cast("B")
            for index in range(len(blocks[0]))
            for group in groups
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
        groups = [self._pools[group].index_select(0, self._on_device(blocks[group])) for group in self._columns(blocks)]
        return groups[0] if len(groups) == 1 else torch.cat(groups, dim=1)

    def scatter(self, blocks: Blocks, words: Tensor) -> None:
        """The reverse of `gather`."""
        rows = words.view(len(blocks[0]), -1)
        for group, columns in self._columns(blocks).items():
            self._pools[group].index_copy_(0, self._on_device(blocks[group]), rows[:, columns])

    def _on_device(self, ids: list[int]) -> Tensor:
        on_host = torch.tensor(ids, dtype=torch.int64, pin_memory=self._copy_stream is not None)
        return on_host.to(self.device, non_blocking=True)

    def _columns(self, blocks: Blocks) -> dict[int, slice]:
        """For each group that has some of the blocks, its part of a row."""
        groups = [group for group in self._pools if blocks[group]]
        edges = pairwise(accumulate((self._pools[group].shape[1] for group in groups), initial=0))
        return {group: slice(start, end) for group, (start, end) in zip(groups, edges, strict=True)}

    def _batches(self, blocks: Blocks, pieces: Pieces) -> Iterator[tuple[Blocks, Rows]]:
        return rows_of(self.format, blocks, pieces, _BATCH_BYTES)


def _urgent_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals out 32 streams of each priority in turn, so an ordinary one may be NCCL's, or one under capture."""
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def rows_of(kv_format: KvFormat, blocks: Blocks, pieces: Pieces, batch_bytes: int) -> Iterator[tuple[Blocks, Rows]]:
    """The blocks a batch at a time, each with the memory that is meant for it."""
    done, count, size_bytes = 0, len(blocks[0]), kv_format.bytes_of(blocks)
    if sum(map(len, pieces)) < size_bytes:
        raise ValueError(f"{count} blocks do not fit in {sum(map(len, pieces))} bytes")
    if not size_bytes:
        return
    row_bytes = size_bytes // count
    batch_blocks = max(1, batch_bytes // row_bytes)
    for piece in pieces:
        rest = np.frombuffer(piece, np.int32).reshape(-1, row_bytes // 4)[: count - done]
        while len(rest):
            rows, rest = rest[:batch_blocks], rest[batch_blocks:]
            yield [ids[done : done + len(rows)] for ids in blocks], rows
            done += len(rows)
