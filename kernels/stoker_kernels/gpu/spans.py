# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""The inner loop of attention over the paged cache: a running softmax in base 2, a span of keys at a time."""

import triton
import triton.language as tl

from stoker_kernels.gpu.tiles import MIN_DOT_SIDE, padded

STAGES = 5  # half go to looking blocks up, so keys and values are fetched two spans ahead


@triton.jit
def absorb_spans(
    q, peak, total, mixed, keys, values, table, first, end, limits, scale_log2, key_block_stride, value_block_stride,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, SPAN_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
):  # fmt: skip
    """`keys` and `values` point to one head. Unless MASKED, the spans are whole, and every query sees all of them."""
    dims = tl.arange(0, PADDED_DIM)[None, :]
    for start in range(first, end, SPAN_KEYS):
        positions = start + tl.arange(0, SPAN_KEYS)
        # A zero weight would not cancel the NaN of an unwritten slot, so the last written one is read in its place.
        slots = tl.minimum(positions, end - 1) if MASKED else positions
        blocks, within_block = tl.load(table + slots // BLOCK_SIZE).to(tl.int64), slots % BLOCK_SIZE * HEAD_DIM
        key_rows = keys + (blocks * key_block_stride + within_block)[:, None] + dims
        value_rows = values + (blocks * value_block_stride + within_block)[:, None] + dims
        if HEAD_DIM == PADDED_DIM:
            k, v = tl.load(key_rows), tl.load(value_rows)
        else:
            k, v = (
                tl.load(key_rows, mask=dims < HEAD_DIM, other=0.0),
                tl.load(value_rows, mask=dims < HEAD_DIM, other=0.0),
            )
        scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
        if MASKED:
            scores = tl.where(positions[None, :] < limits[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale_log2)
        weights = tl.exp2(scores * scale_log2 - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(q.dtype), v.to(q.dtype), mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    return peak, total, mixed


def span_keys(head_dim: int, element_bytes: int) -> int:
    """So many that the spans in flight leave room for two programs in a processor's shared memory."""
    return max(MIN_DOT_SIDE, min(64, 16384 // (padded(head_dim) * element_bytes)))
