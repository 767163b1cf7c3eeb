"""Attention over cached keys and values, for this rank's heads."""

from functools import cached_property

import torch
from torch import Tensor

from stoker_core.checkpoint.architecture import Interleaving
from stoker_core.parallel.blueprint import HeadsPlan
from stoker_engine.batch import GroupBatch
from stoker_engine.models.layers import Linear, Parts, RmsNorm
from stoker_kernels.interface import LayerCache


class Positions:
    """What one step's layers derive from its positions."""

    def __init__(self, positions: Tensor, cos_sin: Tensor, interleaving: Interleaving) -> None:
        self.indices = positions
        self.cos_sin = cos_sin
        self._interleaving = interleaving

    @cached_property
    def no_rotation(self) -> Tensor:
        cos_sin = torch.zeros_like(self.cos_sin)
        cos_sin[:, : cos_sin.shape[1] // 2].fill_(1)
        return cos_sin

    @cached_property
    def temperatures(self) -> Tensor:
        steps = ((self.indices.float() + 1) / self._interleaving.temperature_tokens).floor()
        return (1 + self._interleaving.temperature_scale * steps.log1p())[:, None, None]


class Attention:
    def __init__(self, parts: Parts, plan: HeadsPlan, layer: int) -> None:
        config = parts.config
        self._kernels = parts.kernels
        self._head_dim, self._scale = config.head_dim, config.softmax_scale
        self._head_counts = (plan.heads, plan.kv_heads, plan.kv_heads)
        self._qkv = Linear(parts, plan.qkv)
        self._output = Linear(parts, plan.output)
        self._rotates = layer not in config.interleaving.unrotated_layers
        self._adjacent = config.adjacent_rope
        self._norms = [RmsNorm(parts, held) for held in (plan.query_norm, plan.key_norm) if held]
        if config.interleaving.unit_qk and self._rotates:  # a rotation keeps the length, so the norm may come first
            ones = torch.ones(config.head_dim, dtype=parts.dtype, device=parts.weights.device)
            self._norms = [RmsNorm(parts, ones)] * 2

    def __call__(self, x: Tensor, positions: Positions, batch: GroupBatch, cache: LayerCache) -> Tensor:
        tokens = x.shape[0]
        query, key, value = self._qkv(x).view(tokens, -1, self._head_dim).split_with_sizes(self._head_counts, 1)
        if self._norms:
            query, key = self._norms[0](query), self._norms[1](key)
        if not self._rotates:
            query = (query * positions.temperatures).to(query.dtype)
        elif self._adjacent:
            query, key = _pairs_apart(query), _pairs_apart(key)
        cos_sin = positions.cos_sin if self._rotates else positions.no_rotation
        query = self._kernels.rope_and_cache(query, key, value, cos_sin, batch.slots, cache)
        mixed = self._kernels.paged_attention(query, cache, batch.attention, self._scale)
        return self._output(mixed.view(tokens, -1))


def _pairs_apart(x: Tensor) -> Tensor:
    """Queries and keys are reordered alike, which leaves their products as they were."""
    return torch.cat([x[..., ::2], x[..., 1::2]], dim=-1)
