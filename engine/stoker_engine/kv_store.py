"""The device memory behind the block pools."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from stoker_core.kv_format import KvFormat
from stoker_core.scheduling.cache import Blocks
from stoker_core.tiers.tier import Pieces
from stoker_engine.weights import torch_dtype
from stoker_kernels.interface import LayerCache


class KvStore:
    """All layers of a block lie together, so that a block moves as one piece."""

    def __init__(self, kv_format: KvFormat, block_count: int, device: torch.device) -> None:
        dtype = torch_dtype(kv_format.dtype)
        pools = [
            torch.empty((block_count, *group.block_shape(kv_format.block_size)), dtype=dtype, device=device)
            for group in kv_format.layout
        ]
        self.layers = [[LayerCache(layer[:, 0], layer[:, 1]) for layer in pool.unbind(1)] for pool in pools]
        self._block_bytes = [pool.view(block_count, -1).view(torch.uint8) for pool in pools]
        # Blocks are copied only after the step that wrote them has ended, so copies need not queue behind steps.
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def read_blocks(self, blocks: Blocks, into: Pieces) -> None:
        for block, staged in self._pairs(blocks, into):
            staged.copy_(block)

    def write_blocks(self, blocks: Blocks, data: Pieces) -> None:
        for block, staged in self._pairs(blocks, data):
            block.copy_(staged)

    def _pairs(self, blocks: Blocks, staging: Pieces) -> Iterator[tuple[Tensor, Tensor]]:
        pieces, rest = iter(staging), torch.empty(0)
        if self._copy_stream:  # or leaving the stream would put this thread, and a new context, on GPU 0
            torch.cuda.set_device(self._copy_stream.device)
        with torch.cuda.stream(self._copy_stream) if self._copy_stream else nullcontext():
            for block_ids in zip(*blocks, strict=True):
                if not len(rest):
                    rest = torch.frombuffer(next(pieces), dtype=torch.uint8)
                for pool, block_id in zip(self._block_bytes, block_ids, strict=True):
                    yield pool[block_id], rest[: pool.shape[1]]
                    rest = rest[pool.shape[1] :]
