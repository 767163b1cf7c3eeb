"""What a kernel's check is made of."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from stoker_kernels.interface import Kernels, LayerCache

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Sequences:
    count: int
    rows: int  # 1, or the whole context
    context: int


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    decode: Sequences
    prefill: Sequences

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def cache(self, blocks: int) -> LayerCache:
        pool = self.randn(blocks, 2, self.kv_heads, BLOCK_SIZE, self.head_dim)
        return LayerCache(pool[:, 0], pool[:, 1])


@dataclass(frozen=True)
class Case:
    name: str
    shape: str
    call: Callable[[Kernels], Tensor]
    peer: str
    call_peer: Callable[[], object]
    mutated: tuple[Tensor, ...] = ()
