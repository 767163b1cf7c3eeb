"""Multi-head latent attention. A stage's ranks divide the weights by head, and the cache by token.

Few rows read the latents as they are cached: every rank attends with all heads over its own tokens, and the ranks then
swap the partial results. Many rows of one sequence instead gather its latents a span at a time, and expand them.
"""

import torch
from torch import Tensor

from stoker_core.host import return_freed_memory
from stoker_core.parallel.blueprint import LatentPlan
from stoker_core.parallel.overhead import EXPANDED_TOKENS
from stoker_engine.batch import GroupBatch, LongRows
from stoker_engine.models.attention import Positions
from stoker_engine.models.layers import Linear, Parts, RmsNorm
from stoker_kernels.formats import merge, unpack
from stoker_kernels.interface import LayerCache, Packed, Partial

_NORM_EPS = 1e-6  # in the reference, whatever the config says


class LatentAttention:
    def __init__(self, parts: Parts, plan: LatentPlan) -> None:
        assert parts.config.latent
        self._sizes, self._heads = parts.config.latent, plan.heads
        self._scale, self._adjacent = parts.config.softmax_scale, parts.config.adjacent_rope
        self._kernels, self._links = parts.kernels, parts.links
        self._down = Linear(parts, plan.down)
        self._query_up = plan.query_up and (
            RmsNorm(parts, plan.query_up[0], _NORM_EPS),
            Linear(parts, plan.query_up[1]),
        )
        self._kv_norm = RmsNorm(parts, plan.kv_norm, _NORM_EPS)
        self._kv_up = parts.weights.matrix(plan.kv_up)
        self._output = Linear(parts, plan.output)

    def __call__(self, x: Tensor, positions: Positions, batch: GroupBatch, cache: LayerCache) -> Tensor:
        assert batch.latent
        sizes, latents, down = self._sizes, cache.keys[:, 0], self._down(x)
        query, latent, key = down.split_with_sizes([down.shape[1] - sizes.cached_dim, sizes.kv_rank, sizes.rope_dim], 1)
        if self._query_up:
            query = self._query_up[1](self._query_up[0](query))
        plain, turning = torch.unflatten(query, 1, (self._heads, -1)).split_with_sizes(
            [sizes.plain_dim, sizes.rope_dim], 2
        )
        turned = self._kernels.rope_and_cache_latent(
            turning, self._kv_norm(latent), key, positions.cos_sin, batch.slots, latents, self._adjacent
        )
        mixed = x.new_empty(len(x), self._heads, sizes.value_dim)
        if short := len(batch.latent.visible):
            mixed[:short] = self._absorbed(plain[:short], turned[:short], batch, latents)
        for long in batch.latent.long:
            whole_query = torch.cat([plain[long.rows], turned[long.rows]], dim=2)
            mixed[long.rows] = self._expanded(whole_query, positions.indices[long.rows], long, latents)
        return self._output(mixed.flatten(1))

    def _absorbed(self, plain: Tensor, turned: Tensor, batch: GroupBatch, latents: Tensor) -> Tensor:
        assert batch.latent
        sizes, links = self._sizes, self._links
        up = unpack(self._kv_up, plain.dtype).view(self._heads, -1, sizes.kv_rank)
        to_keys, to_values = up.split_with_sizes([sizes.plain_dim, sizes.value_dim], 1)
        query = torch.cat([torch.bmm(plain.transpose(0, 1), to_keys).transpose(0, 1), turned], dim=2)
        query = links.gather_all(query).transpose(0, 1).flatten(1, 2)
        seen = self._kernels.latent_attention(
            query, latents, batch.attention, batch.latent.visible, sizes.kv_rank, self._scale
        )
        mixed = self._merge_over_ranks(seen) if links.width > 1 else seen.mixed
        return torch.bmm(mixed.transpose(0, 1), to_values.transpose(1, 2)).transpose(0, 1)

    def _merge_over_ranks(self, seen: Partial) -> Tensor:
        """The totals travel as bits beside the values, so that it takes one exchange."""
        dtype, rank = seen.mixed.dtype, self._sizes.kv_rank
        packed = torch.cat([seen.mixed, seen.log_totals[..., None].view(dtype)], dim=2)
        parts = self._links.swap(torch.unflatten(packed, 1, (self._links.width, -1)).transpose(0, 1))
        log_totals = parts[..., rank:].contiguous().view(torch.float32)[..., 0]
        return merge(Partial(parts[..., :rank], log_totals)).mixed.to(dtype)

    def _expanded(self, query: Tensor, positions: Tensor, long: LongRows, latents: Tensor) -> Tensor:
        sizes, block_size = self._sizes, latents.shape[1] * self._links.width
        # A GPU would compile a packed product anew for a last span of few tokens.
        up = unpack(self._kv_up, query.dtype) if isinstance(self._kv_up, Packed) else self._kv_up
        total: Partial | None = None
        for start in range(0, long.context_length, EXPANDED_TOKENS):
            count = min(EXPANDED_TOKENS, long.context_length - start)
            own = latents[long.table[start // block_size : -(-(start + count) // block_size)]].to(query.dtype)
            span = self._links.gather_all(own).permute(1, 2, 0, 3).reshape(-1, sizes.cached_dim)[:count]
            expanded = self._kernels.linear(span[:, : sizes.kv_rank], up).view(count, self._heads, -1)
            shared_key = span[:, None, sizes.kv_rank :].expand(-1, self._heads, -1)
            keys = torch.cat([expanded[..., : sizes.plain_dim], shared_key], dim=2)
            visible = (positions + 1 - start).clamp(0, count).int()
            part = self._kernels.expanded_attention(query, keys, expanded[..., sizes.plain_dim :], visible, self._scale)
            total = part if total is None else _combine(total, part)
        assert total
        if query.is_cpu and long.context_length > EXPANDED_TOKENS:
            return_freed_memory()  # aligned tensors seldom fit the last span's holes, so the heap grows with each
        return total.mixed


def _combine(first: Partial, second: Partial) -> Partial:
    """In float32. Every row has seen a key of `first`."""
    log_totals = torch.logaddexp(first.log_totals, second.log_totals)
    mixed = first.mixed * (first.log_totals - log_totals).exp()[..., None]
    return Partial(mixed.addcmul_(second.mixed, (second.log_totals - log_totals).exp()[..., None]), log_totals)
