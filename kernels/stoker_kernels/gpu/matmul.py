# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""Products with weights that are packed, stacked by expert, or both.

It computes weights times inputs, not the reverse: Hopper takes only the left operand from registers, which is where
weights are unpacked, and lets only the right one be as narrow as a decode step's few tokens.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stoker_kernels.gpu.tiles import MIN_DOT_SIDE, first_tile, run_of
from stoker_kernels.interface import Matrix, Packed

_TILE_DEPTH = 64


class Grouping(NamedTuple):
    """Row i of the result takes input row `i // fan_out`. Rows of no expert here are left unwritten."""

    order: Tensor  # int32: the result's rows, sorted by expert
    starts: Tensor  # int32 [experts + 1]: where each expert's begin in `order`
    expected_rows: int  # for each expert, at most


@triton.jit
def _load_weights(
    data, scales, features, start, dtype: tl.constexpr, FEATURES: tl.constexpr, DEPTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr, SCALE_ROWS: tl.constexpr, SCALE_COLUMNS: tl.constexpr,
    TILE_FEATURES: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    valid = (features < FEATURES)[:, None]
    rows = data + features[:, None].to(tl.int64) * ROW_STRIDE
    if data.dtype.element_ty == tl.int32:
        words = start // 8 + tl.arange(0, TILE_DEPTH // 8)[None, :]
        packed = tl.load(rows + words, mask=valid & (words < DEPTH // 8), other=0)
        nibbles = (packed[:, :, None] >> (4 * tl.arange(0, 8))[None, None, :]) & 15
        weights = (tl.reshape(nibbles, [TILE_FEATURES, TILE_DEPTH]) - 8).to(tl.float32)
    else:
        columns = start + tl.arange(0, TILE_DEPTH)[None, :]
        weights = tl.load(rows + columns, mask=valid & (columns < DEPTH), other=0.0)
    if scales is not None:
        RUN: tl.constexpr = SCALE_COLUMNS if SCALE_COLUMNS < TILE_DEPTH else TILE_DEPTH
        ROW_SCALES: tl.constexpr = (DEPTH + SCALE_COLUMNS - 1) // SCALE_COLUMNS
        runs = start // SCALE_COLUMNS + tl.arange(0, TILE_DEPTH // RUN)[None, :]
        places = features[:, None] // SCALE_ROWS * ROW_SCALES + runs
        factors = tl.load(scales + places, mask=valid & (runs < ROW_SCALES), other=0.0).to(tl.float32)
        in_runs = tl.reshape(weights.to(tl.float32), [TILE_FEATURES, TILE_DEPTH // RUN, RUN]) * factors[:, :, None]
        weights = tl.reshape(in_runs, [TILE_FEATURES, TILE_DEPTH])
    return weights.to(dtype)


@triton.jit(do_not_specialize=["row_count", "experts"])
def matmul_kernel(
    out, x, data, scales, order, starts, factors, row_count, experts, x_stride, expert_stride, expert_scale_stride,
    FEATURES: tl.constexpr, DEPTH: tl.constexpr, ROW_STRIDE: tl.constexpr, FAN_OUT: tl.constexpr,
    SCALE_ROWS: tl.constexpr, SCALE_COLUMNS: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_FEATURES: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share their inputs, and an expert's tiles follow each other, so both stay in the L2 cache.
    FEATURE_TILES: tl.constexpr = (FEATURES + TILE_FEATURES - 1) // TILE_FEATURES
    tile = tl.program_id(0) // FEATURE_TILES
    features = tl.program_id(0) % FEATURE_TILES * TILE_FEATURES + tl.arange(0, TILE_FEATURES)
    if order is not None:
        expert = run_of(tile, starts, experts, 1, TILE_ROWS)
        first = tl.load(starts + expert) + (tile - first_tile(starts, expert, 1, TILE_ROWS)) * TILE_ROWS
        end = tl.load(starts + expert + 1)
        if (first < tl.load(starts + expert)) | (first >= end):
            return
        valid = first + tl.arange(0, TILE_ROWS) < end
        rows = tl.load(order + first + tl.arange(0, TILE_ROWS), mask=valid, other=0).to(tl.int64)
        data += expert.to(tl.int64) * expert_stride
        if scales is not None:
            scales += expert.to(tl.int64) * expert_scale_stride
    else:
        rows = (tile * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
        valid = rows < row_count

    inputs = x + (rows // FAN_OUT * x_stride)[None, :]
    sums = tl.zeros([TILE_FEATURES, TILE_ROWS], tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        columns = start + tl.arange(0, TILE_DEPTH)[:, None]
        part = tl.load(inputs + columns, mask=valid[None, :] & (columns < DEPTH), other=0.0)
        weights = _load_weights(
            data, scales, features, start, x.dtype.element_ty, FEATURES, DEPTH, ROW_STRIDE, SCALE_ROWS, SCALE_COLUMNS,
            TILE_FEATURES, TILE_DEPTH,
        )  # fmt: skip
        sums = tl.dot(weights, part, sums, input_precision="ieee")
    if factors is not None:
        sums *= tl.load(factors + rows, mask=valid, other=0.0)[None, :]
    mask = valid[None, :] & (features < FEATURES)[:, None]
    tl.store(out + rows[None, :] * FEATURES + features[:, None], sums.to(out.dtype.element_ty), mask=mask)


def matmul(
    x: Tensor, weight: Matrix, grouping: Grouping | None = None, fan_out: int = 1, factors: Tensor | None = None
) -> Tensor:
    """`factors` has one for each row of the result. Scales must be contiguous."""
    (features, depth), rows = weight.shape[-2:], x.shape[0] * fan_out
    data, scales = (weight.data, weight.scales) if isinstance(weight, Packed) else (weight, None)
    scale_shape = (weight.scale_rows, weight.scale_columns) if isinstance(weight, Packed) else (1, 1)
    few = (grouping.expected_rows if grouping else rows) <= MIN_DOT_SIDE or x.element_size() == 4
    tile_rows, tile_features = (MIN_DOT_SIDE, 64) if few else (64, 128)
    experts = data.shape[0] if grouping else 1
    out = x.new_empty(rows, features)
    tiles = rows // tile_rows + experts if grouping else -(-rows // tile_rows)
    if rows:
        matmul_kernel[(tiles * -(-features // tile_features),)](
            out, x, data, scales, *(grouping[:2] if grouping else (None, None)), factors,
            rows, experts, x.stride(0), data.stride(0), 0 if scales is None else scales.stride(0),
            FEATURES=features, DEPTH=depth, ROW_STRIDE=data.stride(-2), FAN_OUT=fan_out,
            SCALE_ROWS=scale_shape[0], SCALE_COLUMNS=scale_shape[1],
            TILE_ROWS=tile_rows, TILE_FEATURES=tile_features, TILE_DEPTH=_TILE_DEPTH,
            num_warps=4 if few else 8, num_stages=3, enable_fp_fusion=True,
        )  # fmt: skip
    return out
