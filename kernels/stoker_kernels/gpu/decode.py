# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""Attention over the paged cache, for the sequences that have one row.

The batch's contexts are cut into pieces of one size, so that a long one among many short ones spreads over the whole
GPU. The programs work that size out from the lengths on the device: the launch depends on shapes alone, and one CUDA
graph serves every context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker_kernels.gpu.spans import STAGES, absorb_spans, span_keys
from stoker_kernels.gpu.tiles import BUSY_PROGRAMS, padded, power_of_two_from, table_of
from stoker_kernels.interface import AttentionBatch, LayerCache

PIECE_STEP_KEYS = tl.constexpr(128)  # a multiple of every span
MOST_WAVES = 8  # more even out the load, but leave more to merge
_USUAL_SEQUENCES = 256
_MERGED_AT_ONCE = 32


@triton.jit
def _cut(query_starts, context_lengths, sequences, extra_pieces, PADDED_SEQUENCES: tl.constexpr):
    """The keys in a piece, and each sequence's pieces. Together these are at most `sequences + extra_pieces`."""
    each = tl.arange(0, PADDED_SEQUENCES)
    real = each < sequences
    rows = tl.load(query_starts + each + 1, mask=real, other=0) - tl.load(query_starts + each, mask=real, other=0)
    steps = tl.cdiv(tl.load(context_lengths + each, mask=rows == 1, other=0), PIECE_STEP_KEYS)
    piece_steps = tl.maximum(1, tl.cdiv(tl.sum(steps), extra_pieces))
    return piece_steps * PIECE_STEP_KEYS, tl.cdiv(steps, piece_steps)


@triton.jit
def _pieces_of(sequence, counts, PADDED_SEQUENCES: tl.constexpr):
    """The first, and how many."""
    each = tl.arange(0, PADDED_SEQUENCES)
    return tl.sum(tl.where(each < sequence, counts, 0)), tl.sum(tl.where(each == sequence, counts, 0))


@triton.jit(
    do_not_specialize=["sequences", "extra_pieces", "table_stride"],
    do_not_specialize_on_alignment=["query_starts", "context_lengths", "block_tables", "table_rows"],
)
def decode_attention_kernel(
    out, parts, log_totals, query, keys, values, query_starts, context_lengths, block_tables, table_rows, scale_log2,
    sequences, extra_pieces, table_stride, token_stride, head_stride, key_block_stride, value_block_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, PADDED_GROUP: tl.constexpr, SPAN_KEYS: tl.constexpr, PADDED_SEQUENCES: tl.constexpr,
):  # fmt: skip
    piece, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS  # a block's heads lie side by side
    piece_keys, counts = _cut(query_starts, context_lengths, sequences, extra_pieces, PADDED_SEQUENCES)
    sequence = tl.sum((tl.cumsum(counts, 0) <= piece).to(tl.int32))
    if sequence >= sequences:
        return

    first_piece, piece_count = _pieces_of(sequence, counts, PADDED_SEQUENCES)
    first = (piece - first_piece) * piece_keys
    end = tl.minimum(first + piece_keys, tl.load(context_lengths + sequence))
    row = tl.load(query_starts + sequence).to(tl.int64)
    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)[None, :]
    heads, mask = kv_head * GROUP + members, (members < GROUP)[:, None] & (dims < HEAD_DIM)
    q = tl.load(query + (row * token_stride + heads * head_stride)[:, None] + dims, mask=mask, other=0.0)
    peak, total, mixed = absorb_spans(
        q, tl.full([PADDED_GROUP], float("-inf"), tl.float32), tl.zeros([PADDED_GROUP], tl.float32),
        tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32),
        keys + kv_head * (BLOCK_SIZE * HEAD_DIM), values + kv_head * (BLOCK_SIZE * HEAD_DIM),
        table_of(sequence, block_tables, table_rows, table_stride), first, end, end + 0 * members, scale_log2,
        key_block_stride, value_block_stride, HEAD_DIM, PADDED_DIM, BLOCK_SIZE, SPAN_KEYS, True,
    )  # fmt: skip
    mixed /= total[:, None]
    if piece_count == 1:
        targets = out + ((row * (KV_HEADS * GROUP) + heads) * HEAD_DIM)[:, None] + dims
        tl.store(targets, mixed.to(out.dtype.element_ty), mask=mask)
    else:
        places = piece * (KV_HEADS * GROUP) + heads
        tl.store(parts + (places * HEAD_DIM)[:, None] + dims, mixed, mask=mask)
        tl.store(log_totals + places, peak + tl.log2(total), mask=members < GROUP)


@triton.jit(
    do_not_specialize=["sequences", "extra_pieces"], do_not_specialize_on_alignment=["query_starts", "context_lengths"]
)
def merge_pieces_kernel(
    out, parts, log_totals, query_starts, context_lengths, sequences, extra_pieces,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, PADDED_SEQUENCES: tl.constexpr,
    AT_ONCE: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(0), tl.program_id(1)
    _, counts = _cut(query_starts, context_lengths, sequences, extra_pieces, PADDED_SEQUENCES)
    first_piece, piece_count = _pieces_of(sequence, counts, PADDED_SEQUENCES)
    if piece_count <= 1:
        return

    dims = tl.arange(0, PADDED_DIM)
    peak = tl.full([], float("-inf"), tl.float32)
    total = tl.zeros([], tl.float32)
    mixed = tl.zeros([PADDED_DIM], tl.float32)
    for start in range(0, piece_count, AT_ONCE):
        pieces = start + tl.arange(0, AT_ONCE)
        places, real = (first_piece + pieces) * HEADS + head, pieces < piece_count
        logs = tl.load(log_totals + places, mask=real, other=float("-inf"))
        mask = real[:, None] & (dims < HEAD_DIM)[None, :]
        own = tl.load(parts + (places * HEAD_DIM)[:, None] + dims[None, :], mask=mask, other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, decay = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights)
        mixed = mixed * decay + tl.sum(own * weights[:, None], 0)
        peak = new_peak
    targets = out + (tl.load(query_starts + sequence).to(tl.int64) * HEADS + head) * HEAD_DIM + dims
    tl.store(targets, (mixed / total).to(out.dtype.element_ty), mask=dims < HEAD_DIM)


def attend_streams(out: Tensor, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale_log2: float) -> None:
    (_, heads, head_dim), (_, kv_heads, block_size, _) = query.shape, cache.keys.shape
    group, sequences = heads // kv_heads, batch.context_lengths.shape[0]
    most_steps = sequences * -(-batch.block_tables.shape[1] * block_size // PIECE_STEP_KEYS.value)
    extra_pieces = min(most_steps, -(-min(sequences, MOST_WAVES) * BUSY_PROGRAMS // kv_heads))
    pieces = sequences + extra_pieces
    padded_sequences = power_of_two_from(max(_USUAL_SEQUENCES, sequences, batch.block_tables.shape[0]))
    parts = query.new_empty(pieces, heads, head_dim, dtype=torch.float32)
    log_totals = query.new_empty(pieces, heads, dtype=torch.float32)
    decode_attention_kernel[(pieces * kv_heads,)](
        out, parts, log_totals, query, cache.keys, cache.values, batch.query_starts, batch.context_lengths,
        batch.block_tables, batch.table_rows, scale_log2, sequences, extra_pieces, batch.block_tables.stride(0),
        *query.stride()[:2], cache.keys.stride(0), cache.values.stride(0),
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PADDED_DIM=padded(head_dim), BLOCK_SIZE=block_size,
        PADDED_GROUP=padded(group), SPAN_KEYS=span_keys(head_dim, max(query.element_size(), cache.keys.element_size())),
        PADDED_SEQUENCES=padded_sequences, num_warps=4, num_stages=STAGES, enable_fp_fusion=True,
        maxnreg=168,  # as three programs to a processor allow; the assembler would take fewer, and spill
    )  # fmt: skip
    merge_pieces_kernel[(heads, sequences)](
        out, parts, log_totals, batch.query_starts, batch.context_lengths, sequences, extra_pieces,
        HEADS=heads, HEAD_DIM=head_dim, PADDED_DIM=padded(head_dim), PADDED_SEQUENCES=padded_sequences,
        AT_ONCE=_MERGED_AT_ONCE, num_warps=2,
    )  # fmt: skip
