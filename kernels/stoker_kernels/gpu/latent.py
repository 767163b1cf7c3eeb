# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""Multi-head latent attention, in its two forms.

Their keys are 512 + 64 and 128 + 64 wide. Each is taken as two parts, since padding to a power of two would waste up
to half of the work.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker_kernels.formats import merge
from stoker_kernels.gpu.tiles import BUSY_PROGRAMS, MIN_DOT_SIDE, first_tile, padded, run_of, table_of
from stoker_kernels.interface import AttentionBatch, Partial

MAX_SPLITS = 64
MIN_SPLIT_KEYS = 256
_LOG2_E = math.log2(math.e)


@triton.jit
def _load_part(rows, valid, FIRST: tl.constexpr, END: tl.constexpr, PADDED: tl.constexpr):
    dims = FIRST + tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + dims, mask=valid[:, None] & (dims < END), other=0.0)


@triton.jit
def _absorb(scores, seen, values, peak, total, mixed):
    """One span of a running softmax, in base 2. `peak` starts finite, so that a row which sees nothing gets no NaN."""
    scores = tl.where(seen, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), mixed


@triton.jit
def _finish(out, log_totals, places, valid, peak, total, mixed, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    dims = tl.arange(0, PADDED)[None, :]
    divisor = tl.where(total == 0, 1.0, total)
    mixed = (mixed / divisor[:, None]).to(out.dtype.element_ty)
    tl.store(out + places[:, None] * WIDTH + dims, mixed, mask=valid[:, None] & (dims < WIDTH))
    log_total = (peak + tl.log2(divisor)) * 0.6931471805599453
    tl.store(log_totals + places, tl.where(total == 0, float("-inf"), log_total), mask=valid)


@triton.jit(
    do_not_specialize=["sequences", "table_stride", "tokens"],
    do_not_specialize_on_alignment=["query_starts", "block_tables", "table_rows", "visible"],
)
def latent_attention_kernel(
    out, log_totals, query, cache, query_starts, block_tables, table_rows, visible,
    scale_log2, sequences, table_stride, tokens, token_stride, head_stride, block_stride,
    HEADS: tl.constexpr, LATENT: tl.constexpr, WIDTH: tl.constexpr, PADDED_LATENT: tl.constexpr,
    PADDED_ROPE: tl.constexpr, BLOCK_SLOTS: tl.constexpr, TILE_QUERIES: tl.constexpr, SPAN_KEYS: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0), tl.program_id(1)
    sequence = run_of(tile, query_starts, sequences, HEADS, TILE_QUERIES)
    first_row = tl.load(query_starts + sequence)
    query_count = (tl.load(query_starts + sequence + 1) - first_row) * HEADS
    first_query = (tile - first_tile(query_starts, sequence, HEADS, TILE_QUERIES)) * TILE_QUERIES
    if (first_query < 0) | (first_query >= query_count):
        return

    queries = first_query + tl.arange(0, TILE_QUERIES)
    valid = queries < query_count
    rows, heads = (first_row + queries // HEADS).to(tl.int64), queries % HEADS
    query_rows = query + rows * token_stride + heads * head_stride
    q_latent = _load_part(query_rows, valid, 0, LATENT, PADDED_LATENT)
    q_rope = _load_part(query_rows, valid, LATENT, WIDTH, PADDED_ROPE)
    limits = tl.load(visible + rows, mask=valid, other=0)
    longest = tl.max(limits, 0)
    split_keys = tl.cdiv(longest, tl.num_programs(1) * SPAN_KEYS) * SPAN_KEYS
    end = tl.minimum(longest, (split + 1) * split_keys)

    table = table_of(sequence, block_tables, table_rows, table_stride)
    peak = tl.full([TILE_QUERIES], -1e30, tl.float32)
    total = tl.zeros([TILE_QUERIES], tl.float32)
    mixed = tl.zeros([TILE_QUERIES, PADDED_LATENT], tl.float32)
    for start in range(split * split_keys, end, SPAN_KEYS):
        slots = start + tl.arange(0, SPAN_KEYS)
        blocks = tl.load(table + slots // BLOCK_SLOTS, mask=slots < end, other=0).to(tl.int64)
        key_rows = cache + blocks * block_stride + slots % BLOCK_SLOTS * WIDTH
        latents = _load_part(key_rows, slots < end, 0, LATENT, PADDED_LATENT).to(q_latent.dtype)
        ropes = _load_part(key_rows, slots < end, LATENT, WIDTH, PADDED_ROPE).to(q_latent.dtype)
        scores = tl.dot(q_latent, tl.trans(latents), input_precision="ieee")
        scores = tl.dot(q_rope, tl.trans(ropes), scores, input_precision="ieee") * scale_log2
        peak, total, mixed = _absorb(scores, slots[None, :] < limits[:, None], latents, peak, total, mixed)
    places = (split * tokens + rows) * HEADS + heads
    _finish(out, log_totals, places, valid, peak, total, mixed, LATENT, PADDED_LATENT)


def latent_attention(
    query: Tensor, cache: Tensor, batch: AttentionBatch, visible: Tensor, latent_size: int, scale: float
) -> Partial:
    """A few long contexts would leave most of the GPU idle, so each is split, and the parts are merged."""
    (tokens, heads, width), sequences = query.shape, batch.context_lengths.shape[0]
    exact = max(query.element_size(), cache.element_size()) == 4
    # Hopper's warp-group products need 64 queries, whose sums leave next to no registers: none to widen 8-bit keys in.
    most_queries = 64 if cache.element_size() == 2 and heads <= 64 else 32
    tile_queries = MIN_DOT_SIDE if exact else min(most_queries, padded(heads))
    span_keys = MIN_DOT_SIDE if exact or tile_queries == 64 else 32
    tiles = tokens * heads // tile_queries
    splits = max(1, min(MAX_SPLITS, BUSY_PROGRAMS // max(1, tiles), batch.max_context_length // MIN_SPLIT_KEYS))
    out = query.new_empty(splits, tokens, heads, latent_size)
    log_totals = query.new_empty(splits, tokens, heads, dtype=torch.float32)
    if tokens and sequences:
        latent_attention_kernel[(tiles + sequences, splits)](
            out, log_totals, query, cache, batch.query_starts, batch.block_tables, batch.table_rows, visible,
            scale * _LOG2_E, sequences, batch.block_tables.stride(0), tokens, *query.stride()[:2], cache.stride(0),
            HEADS=heads, LATENT=latent_size, WIDTH=width, PADDED_LATENT=padded(latent_size),
            PADDED_ROPE=padded(width - latent_size), BLOCK_SLOTS=cache.shape[1], TILE_QUERIES=tile_queries,
            SPAN_KEYS=span_keys, num_warps=8, num_stages=2, enable_fp_fusion=True,
        )  # fmt: skip
    if splits == 1:
        return Partial(out[0], log_totals[0])
    merged = merge(Partial(out, log_totals))
    return Partial(merged.mixed.to(query.dtype), merged.log_totals)


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["visible"])
def expanded_attention_kernel(
    out, log_totals, query, keys, values, visible, scale_log2, row_count,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride,
    HEADS: tl.constexpr, MAIN: tl.constexpr, WIDTH: tl.constexpr, PADDED_REST: tl.constexpr,
    VALUE_WIDTH: tl.constexpr, PADDED_VALUE: tl.constexpr, TILE_ROWS: tl.constexpr, SPAN_KEYS: tl.constexpr,
):  # fmt: skip
    # Later rows see more keys. They start first, so that the launch ends on short ones.
    tile, head = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)
    rows = (tile * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    valid = rows < row_count
    query_rows = query + rows * query_stride + head * query_head_stride
    q_main = _load_part(query_rows, valid, 0, WIDTH, MAIN)
    q_rest = _load_part(query_rows, valid, MAIN, WIDTH, PADDED_REST)
    limits = tl.load(visible + rows, mask=valid, other=0)
    end = tl.max(limits, 0)

    peak = tl.full([TILE_ROWS], -1e30, tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    mixed = tl.zeros([TILE_ROWS, PADDED_VALUE], tl.float32)
    for start in range(0, end, SPAN_KEYS):
        slots = start + tl.arange(0, SPAN_KEYS)
        key_rows = keys + slots.to(tl.int64) * key_stride + head * key_head_stride
        value_rows = values + slots.to(tl.int64) * value_stride + head * value_head_stride
        k_main = _load_part(key_rows, slots < end, 0, WIDTH, MAIN)
        k_rest = _load_part(key_rows, slots < end, MAIN, WIDTH, PADDED_REST)
        scores = tl.dot(q_main, tl.trans(k_main), input_precision="ieee")
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee") * scale_log2
        v = _load_part(value_rows, slots < end, 0, VALUE_WIDTH, PADDED_VALUE)
        peak, total, mixed = _absorb(scores, slots[None, :] < limits[:, None], v, peak, total, mixed)
    _finish(out, log_totals, rows * HEADS + head, valid, peak, total, mixed, VALUE_WIDTH, PADDED_VALUE)


def expanded_attention(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Partial:
    (rows, heads, width), value_width = query.shape, values.shape[2]
    out = Partial(query.new_empty(rows, heads, value_width), query.new_empty(rows, heads, dtype=torch.float32))
    main = padded(-(-width // 2))
    tile_rows, span_keys = (32, 32) if query.element_size() == 4 else (128, 64)
    if rows:
        expanded_attention_kernel[(-(-rows // tile_rows), heads)](
            *out, query, keys, values, visible, scale * _LOG2_E, rows,
            *query.stride()[:2], *keys.stride()[:2], *values.stride()[:2],
            HEADS=heads, MAIN=main, WIDTH=width, PADDED_REST=padded(width - main),
            VALUE_WIDTH=value_width, PADDED_VALUE=padded(value_width), TILE_ROWS=tile_rows, SPAN_KEYS=span_keys,
            num_warps=8, num_stages=2, enable_fp_fusion=True,
        )  # fmt: skip
    return out
