"""Every operation in plain PyTorch, summing in float32: the tests' oracle, and the fallback on any device."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_kernels.formats import narrow, unpack
from stoker_kernels.interface import (
    AttentionBatch,
    Choices,
    Draws,
    Experts,
    LayerCache,
    Matrix,
    Packed,
    Partial,
    Routing,
)

# Small enough that a widened slice of the weight is still in the processor's cache when it is multiplied.
WIDENED_WEIGHT_ELEMENTS = 1 << 19
# Bounds the [heads, rows, context] scores of a long prompt.
SCORE_ELEMENTS = 1 << 24


class ReferenceKernels:
    """Implements `Kernels`. Attention reads the batch on the host, so it cannot be captured in a CUDA graph."""

    @property
    def name(self) -> str:
        return "reference"

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Packed):
            weight = unpack(weight, x.dtype)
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
        real = slots >= 0
        blocks, offsets = slots[real] // block_size, slots[real] % block_size
        cache.keys[blocks, :, offsets] = narrow(_rotate(key, cos_sin)[real], cache.keys.dtype)
        cache.values[blocks, :, offsets] = narrow(value[real], cache.values.dtype)
        return _rotate(query, cos_sin).to(query.dtype)

    def paged_attention(self, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
        out = query.new_zeros(query.shape)
        row_ranges = pairwise(batch.query_starts.tolist())
        for (start, end), context_length, table in zip(
            row_ranges, batch.context_lengths.tolist(), _tables(batch), strict=True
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

    def rope_and_cache_latent(
        self, query: Tensor, latent: Tensor, key: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, adjacent: bool
    ) -> Tensor:
        heads = torch.cat([query, key[:, None]], dim=1)
        heads = _rotate(torch.cat([heads[..., ::2], heads[..., 1::2]], dim=-1) if adjacent else heads, cos_sin)
        own = slots >= 0
        rows = narrow(torch.cat([latent.float(), heads[:, -1]], dim=-1)[own], cache.dtype)
        cache[slots[own] // cache.shape[1], slots[own] % cache.shape[1]] = rows
        return heads[:, :-1].to(query.dtype)

    def latent_attention(
        self, query: Tensor, cache: Tensor, batch: AttentionBatch, visible: Tensor, latent_size: int, scale: float
    ) -> Partial:
        out = _nothing_seen(query, latent_size)
        row_ranges = pairwise(batch.query_starts.tolist())
        for (start, end), length, table in zip(row_ranges, batch.context_lengths.tolist(), _tables(batch), strict=True):
            keys = _gather(cache[:, None], table, length).expand(query.shape[1], -1, -1)
            rows = slice(start, end)
            into = Partial(out.mixed[rows], out.log_totals[rows])
            _attend_to_visible(query[rows], keys, keys[..., :latent_size], visible[rows], scale, into)
        return out

    def expanded_attention(self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Partial:
        out = _nothing_seen(query, values.shape[-1])
        _attend_to_visible(query, keys.transpose(0, 1).float(), values.transpose(0, 1).float(), visible, scale, out)
        return out

    def route(self, x: Tensor, router: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
        logits = F.linear(x.float(), router.float())
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        merits = logits if bias is None else scores + bias  # large logits all have the same sigmoid
        if routing.top_groups < routing.groups:
            grouped = torch.unflatten(merits, 1, (routing.groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(routing.top_groups).indices
            barred = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, False)
            merits = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
        chosen = merits.topk(routing.top_k).indices
        weights = scores.gather(1, chosen)
        if routing.normalised:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return Choices(chosen.int(), weights * routing.scale)

    def mix_experts(self, x: Tensor, experts: Experts, choices: Choices) -> Tensor:
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert in (torch.unique(choices.experts) - experts.first).tolist():
            if 0 <= expert < experts.down.shape[0]:
                tokens, places = torch.where(choices.experts == expert + experts.first)
                weights = choices.weights[tokens, places, None]
                inputs = (x[tokens] * weights).to(x.dtype) if experts.weigh_input else x[tokens]
                mixed = self.linear(self.swiglu(self.linear(inputs, experts.gate_up[expert])), experts.down[expert])
                out.index_add_(0, tokens, mixed.float() if experts.weigh_input else mixed * weights)
        return out.to(x.dtype)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        chosen, rows = logits.argmax(dim=1), draws.temperatures.nonzero()[:, 0]
        logits, (temperatures, top_ps, top_ks, keys) = logits[rows].float(), (each[rows] for each in draws)
        scores = (logits - logits.amax(dim=1, keepdim=True)) / temperatures[:, None]
        cut = (top_ks > 0) | (top_ps < 1)
        scores[cut] = _truncate(scores[cut], top_ks[cut], top_ps[cut])
        chosen[rows] = (scores + _gumbel_noise(keys, logits.shape[1])).argmax(dim=1)
        return chosen


def _truncate(scores: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    ranked, width = scores.sort(dim=1, descending=True).values, scores.shape[1]
    last = torch.where(top_ks > 0, top_ks.clamp(max=width), width).long()[:, None] - 1
    within_k = ranked >= ranked.gather(1, last)
    probabilities = ranked.masked_fill(~within_k, -torch.inf).softmax(dim=1)
    within_p = (probabilities.cumsum(dim=1) - probabilities < top_ps[:, None]) | (top_ps[:, None] >= 1)
    kept = (within_k & within_p).sum(dim=1, keepdim=True).clamp(min=1)
    return scores.masked_fill(scores < ranked.gather(1, kept - 1), -torch.inf)


def _gumbel_noise(keys: Tensor, width: int) -> Tensor:
    token_ids = torch.arange(width, dtype=torch.int32, device=keys.device)
    bits = _scramble(_scramble(token_ids ^ keys[:, :1]) + keys[:, 1:])
    uniform = ((bits & 0x7FFFFF).float() + 0.5) / 0x800000
    return -(-uniform.log()).log()


def _scramble(bits: Tensor) -> Tensor:
    """A multiply-xorshift mix of int32 values. The masks undo the sign that `>>` drags in."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
    return bits ^ ((bits >> 15) & 0x1FFFF)


def _tables(batch: AttentionBatch) -> list[Tensor]:
    rows = range(len(batch.block_tables)) if batch.table_rows is None else batch.table_rows.tolist()
    return [batch.block_tables[row] for row in rows]


def _nothing_seen(query: Tensor, width: int) -> Partial:
    shape = query.shape[:2]
    return Partial(query.new_zeros(*shape, width), query.new_full(shape, -torch.inf, dtype=torch.float32))


def _attend_to_visible(
    query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, into: Partial
) -> None:
    """`keys` and `values` are float32 [heads, context, width]."""
    heads, length, _ = keys.shape
    step = max(1, SCORE_ELEMENTS // (heads * max(1, length)))
    for first in range(0, len(query) if length else 0, step):
        rows = slice(first, first + step)
        scores = torch.einsum("rhd,hcd->rhc", query[rows].float(), keys) * scale
        scores.masked_fill_(torch.arange(length, device=query.device) >= visible[rows, None, None], -torch.inf)
        weights = torch.where(visible[rows, None, None] > 0, scores.softmax(-1), 0)
        into.mixed[rows] = torch.einsum("rhc,hcd->rhd", weights, values)
        into.log_totals[rows] = scores.logsumexp(-1)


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
