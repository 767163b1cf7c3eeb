# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""Causal attention over the paged cache, for prefill and decode rows in one launch.

A "query" is one head of one token. The queries that share a KV head are numbered token by token and cut into tiles,
so one program reads each key once for the whole group, and even a decode step feeds the tensor cores.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from stoker_kernels.gpu.tiles import MIN_DOT_SIDE, first_tile, power_of_two_from, run_of
from stoker_kernels.interface import AttentionBatch, LayerCache


@triton.jit(
    do_not_specialize=["sequences", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "context_lengths", "block_tables"],
)
def paged_attention_kernel(
    out, query, keys, values, query_starts, context_lengths, block_tables,
    scale_log2, sequences, table_stride, token_stride, head_stride, key_block_stride, value_block_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, TILE_QUERIES: tl.constexpr, SPAN_KEYS: tl.constexpr,
):  # fmt: skip
    # Later tiles of a prompt see more keys. They start first, so that the launch ends on short ones.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1)
    sequence = run_of(tile, query_starts, sequences, GROUP, TILE_QUERIES)
    first_row = tl.load(query_starts + sequence)
    row_count = tl.load(query_starts + sequence + 1) - first_row
    first_query = (tile - first_tile(query_starts, sequence, GROUP, TILE_QUERIES)) * TILE_QUERIES
    if (first_query < 0) | (first_query >= row_count * GROUP):
        return

    queries = first_query + tl.arange(0, TILE_QUERIES)
    rows = (first_row + queries // GROUP).to(tl.int64)
    heads = kv_head * GROUP + queries % GROUP
    dims = tl.arange(0, PADDED_DIM)[None, :]
    query_mask = (queries < row_count * GROUP)[:, None] & (dims < HEAD_DIM)
    q = tl.load(query + (rows * token_stride + heads * head_stride)[:, None] + dims, mask=query_mask, other=0.0)

    cached = tl.load(context_lengths + sequence) - row_count
    query_positions = cached + queries // GROUP
    visible = cached + tl.minimum(row_count, (first_query + TILE_QUERIES - 1) // GROUP + 1)
    table = block_tables + sequence.to(tl.int64) * table_stride
    peak = tl.full([TILE_QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([TILE_QUERIES], tl.float32)
    mixed = tl.zeros([TILE_QUERIES, PADDED_DIM], tl.float32)
    for start in range(0, visible, SPAN_KEYS):
        positions = start + tl.arange(0, SPAN_KEYS)
        blocks = tl.load(table + positions // BLOCK_SIZE, mask=positions < visible, other=0).to(tl.int64)
        within_block = (kv_head * BLOCK_SIZE + positions % BLOCK_SIZE) * HEAD_DIM
        # A zero weight would not cancel the NaN of an unwritten slot, so those are never loaded.
        written = (positions < visible)[:, None] & (dims < HEAD_DIM)
        k = tl.load(keys + (blocks * key_block_stride + within_block)[:, None] + dims, mask=written, other=0.0)
        v = tl.load(values + (blocks * value_block_stride + within_block)[:, None] + dims, mask=written, other=0.0)
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee") * scale_log2
        scores = tl.where(positions[None, :] <= query_positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(q.dtype), v.to(q.dtype), mixed * decay[:, None], input_precision="ieee")
        peak = new_peak

    out_offsets = ((rows * (KV_HEADS * GROUP) + heads) * HEAD_DIM)[:, None] + dims
    tl.store(out + out_offsets, (mixed / total[:, None]).to(out.dtype.element_ty), mask=query_mask)


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int


def choose_tiling(max_queries: int, padded_dim: int, element_bytes: int) -> Tiling:
    """A model gets two tilings, and so two compilations: one for steps that only decode, one for all others."""
    row_bytes = padded_dim * element_bytes
    keys = max(MIN_DOT_SIDE, min(64, 16384 // row_bytes))
    if max_queries <= MIN_DOT_SIDE:
        return Tiling(MIN_DOT_SIDE, keys, warps=4)
    if element_bytes == 4:  # exact float32 products run outside the tensor cores, and need far more registers
        return Tiling(32, min(keys, 32), warps=8)
    return Tiling(64, keys, warps=4 if padded_dim <= 128 else 8)


def paged_attention(query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
    tokens, heads, head_dim = query.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    group, sequences = heads // kv_heads, batch.context_lengths.shape[0]
    out = query.new_empty(tokens, heads, head_dim)
    if tokens == 0 or sequences == 0:
        return out
    padded_dim = max(MIN_DOT_SIDE, power_of_two_from(head_dim))
    element_bytes = max(query.element_size(), cache.keys.element_size())
    tiling = choose_tiling(batch.max_query_length * group, padded_dim, element_bytes)
    paged_attention_kernel[(tokens * group // tiling.queries + sequences, kv_heads)](
        out, query, cache.keys, cache.values, batch.query_starts, batch.context_lengths, batch.block_tables,
        scale * math.log2(math.e), sequences, batch.block_tables.stride(0), query.stride(0), query.stride(1),
        cache.keys.stride(0), cache.values.stride(0),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PADDED_DIM=padded_dim, BLOCK_SIZE=block_size,
        TILE_QUERIES=tiling.queries, SPAN_KEYS=tiling.keys, num_warps=tiling.warps, num_stages=3,
        enable_fp_fusion=True,  # no longer the default from Triton 3.10
    )  # fmt: skip
    return out
