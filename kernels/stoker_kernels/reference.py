"""Every operation in plain PyTorch, summing in float32: the tests' oracle, and the fallback on any device."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_kernels.interface import AttentionBatch, LayerCache

# Small enough that a widened slice of the weight is still in the processor's cache when it is multiplied.
WIDENED_WEIGHT_ELEMENTS = 1 << 19
# Bounds the [heads, rows, context] scores of a long prompt.
SCORE_ELEMENTS = 1 << 24


class ReferenceKernels:
    """Implements `Kernels`. Attention reads the batch on the host, so it cannot be captured in a CUDA graph."""

    @property
    def name(self) -> str:
        return "reference"

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # Accelerators sum 16-bit products in float32 by themselves.
        if x.dtype == weight.dtype and (x.dtype == torch.float32 or not x.is_cpu):
            return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
        wide_x = x.float()
        out = wide_x.new_empty(x.shape[0], weight.shape[0])
        slice_rows = max(16, WIDENED_WEIGHT_ELEMENTS // max(1, weight.shape[1]))
        widened = wide_x.new_empty(min(slice_rows, weight.shape[0]), weight.shape[1])
        for start in range(0, weight.shape[0], slice_rows):
            rows = weight[start : start + slice_rows]
            out[:, start : start + slice_rows] = F.linear(wide_x, widened[: len(rows)].copy_(rows))
        if bias is not None:
            out += bias
        return out.to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        inverse_rms = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (wide * inverse_rms * weight.float()).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        residual += x
        return self.rms_norm(residual, weight, eps).to(x.dtype)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def rope_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, slots: Tensor, cache: LayerCache
    ) -> Tensor:
        block_size = cache.keys.shape[2]
        blocks, offsets = slots // block_size, slots % block_size
        cache.keys[blocks, :, offsets] = _rotate(key, cos_sin).to(cache.keys.dtype)
        cache.values[blocks, :, offsets] = value.to(cache.values.dtype)
        return _rotate(query, cos_sin).to(query.dtype)

    def paged_attention(self, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
        out = query.new_zeros(query.shape)
        row_ranges = pairwise(batch.query_starts.tolist())
        for (start, end), context_length, table in zip(
            row_ranges, batch.context_lengths.tolist(), batch.block_tables, strict=True
        ):
            if start == end:
                continue
            keys = _gather(cache.keys, table, context_length)
            values = _gather(cache.values, table, context_length)
            chunk_rows = max(1, SCORE_ELEMENTS // (query.shape[1] * context_length))
            for first in range(start, end, chunk_rows):
                last = min(first + chunk_rows, end)
                visible = context_length - (end - last)
                out[first:last] = _attend(query[first:last].float(), keys[:, :visible], values[:, :visible], scale)
        return out


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None, :].chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _gather(pool: Tensor, table: Tensor, context_length: int) -> Tensor:
    """One sequence's keys or values, as float32 [kv_heads, context_length, head_dim]."""
    block_count = -(-context_length // pool.shape[2])
    return pool[table[:block_count].long()].transpose(0, 1).flatten(1, 2)[:, :context_length].float()


def _attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Causal attention of [rows, heads, head_dim], whose rows are the last of the context."""
    rows, (kv_heads, context_length, _) = query.shape[0], keys.shape
    scores = torch.einsum("rkgd,kcd->kgrc", torch.unflatten(query, 1, (kv_heads, -1)), keys) * scale
    positions = torch.arange(context_length, device=query.device)
    scores.masked_fill_(positions[None, :] > positions[-rows:, None], -torch.inf)
    return torch.einsum("kgrc,kcd->rkgd", scores.softmax(-1), values).flatten(1, 2)
