# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""Causal attention over the paged cache, for the sequences that have several rows.

A "query" is one head of one token. The queries that share a KV head are numbered token by token and cut into tiles,
so one program reads each key once for the whole group.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from stoker_kernels.gpu.spans import STAGES, absorb_spans, span_keys
from stoker_kernels.gpu.tiles import first_tile, padded, run_of, table_of
from stoker_kernels.interface import AttentionBatch, LayerCache


@triton.jit(
    do_not_specialize=["sequences", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "context_lengths", "block_tables", "table_rows"],
)
def prefill_attention_kernel(
    out, query, keys, values, query_starts, context_lengths, block_tables, table_rows,
    scale_log2, sequences, table_stride, token_stride, head_stride, key_block_stride, value_block_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, TILE_QUERIES: tl.constexpr, SPAN_KEYS: tl.constexpr,
):  # fmt: skip
    # Later tiles of a prompt see more keys. They start first, in every head, so that the launch ends on short ones.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    sequence = run_of(tile, query_starts, sequences, GROUP, TILE_QUERIES)
    first_row = tl.load(query_starts + sequence)
    row_count = tl.load(query_starts + sequence + 1) - first_row
    first_query = (tile - first_tile(query_starts, sequence, GROUP, TILE_QUERIES)) * TILE_QUERIES
    if (row_count == 1) | (first_query < 0) | (first_query >= row_count * GROUP):
        return

    queries = first_query + tl.arange(0, TILE_QUERIES)
    rows = (first_row + queries // GROUP).to(tl.int64)
    heads = kv_head * GROUP + queries % GROUP
    dims = tl.arange(0, PADDED_DIM)[None, :]
    query_mask = (queries < row_count * GROUP)[:, None] & (dims < HEAD_DIM)
    q = tl.load(query + (rows * token_stride + heads * head_stride)[:, None] + dims, mask=query_mask, other=0.0)

    cached = tl.load(context_lengths + sequence) - row_count
    limits = cached + queries // GROUP + 1
    seen_by_all = (cached + first_query // GROUP + 1) // SPAN_KEYS * SPAN_KEYS
    end = cached + tl.minimum(row_count, (first_query + TILE_QUERIES - 1) // GROUP + 1)
    table = table_of(sequence, block_tables, table_rows, table_stride)
    keys += kv_head * (BLOCK_SIZE * HEAD_DIM)
    values += kv_head * (BLOCK_SIZE * HEAD_DIM)
    peak = tl.full([TILE_QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([TILE_QUERIES], tl.float32)
    mixed = tl.zeros([TILE_QUERIES, PADDED_DIM], tl.float32)
    peak, total, mixed = absorb_spans(
        q, peak, total, mixed, keys, values, table, 0, seen_by_all, limits, scale_log2,
        key_block_stride, value_block_stride, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, SPAN_KEYS, False,
    )  # fmt: skip
    peak, total, mixed = absorb_spans(
        q, peak, total, mixed, keys, values, table, seen_by_all, end, limits, scale_log2,
        key_block_stride, value_block_stride, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, SPAN_KEYS, True,
    )  # fmt: skip
    out_offsets = ((rows * (KV_HEADS * GROUP) + heads) * HEAD_DIM)[:, None] + dims
    tl.store(out + out_offsets, (mixed / total[:, None]).to(out.dtype.element_ty), mask=query_mask)


def _tile(head_dim: int, element_bytes: int) -> tuple[int, int]:
    """Its queries, and the keys of a span."""
    keys, is_wide = span_keys(head_dim, element_bytes), padded(head_dim) > 128
    if element_bytes == 4:  # exact float32 products run outside the tensor cores, and need far more registers
        return 16 if is_wide else 32, min(keys, 32)
    # Two warp groups, each with the 64 rows of one of Hopper's products, unless the sums would not fit.
    queries = 64 if is_wide else 128
    if cuda_capability_geq(9) and not cuda_capability_geq(12):
        return queries, keys
    # Other tensor cores take their keys through registers, and may have only 99 KiB of shared memory.
    return queries, min(keys, 16 if is_wide else 32)


def attend_prompts(out: Tensor, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale_log2: float) -> None:
    (tokens, heads, head_dim), (_, kv_heads, block_size, _) = query.shape, cache.keys.shape
    group, sequences = heads // kv_heads, batch.context_lengths.shape[0]
    element_bytes = max(query.element_size(), cache.keys.element_size())
    queries, keys = _tile(head_dim, element_bytes)
    prefill_attention_kernel[((tokens * group // queries + sequences) * kv_heads,)](
        out, query, cache.keys, cache.values, batch.query_starts, batch.context_lengths, batch.block_tables,
        batch.table_rows, scale_log2, sequences, batch.block_tables.stride(0), *query.stride()[:2],
        cache.keys.stride(0), cache.values.stride(0),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PADDED_DIM=padded(head_dim), BLOCK_SIZE=block_size,
        TILE_QUERIES=queries, SPAN_KEYS=keys, num_warps=8, num_stages=STAGES,
        enable_fp_fusion=True,  # no longer the default from Triton 3.10
    )  # fmt: skip
