# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""The operations that treat each token by itself: norms, SwiGLU, and RoPE with the cache write.

Activation strides are fixed by the model, so kernels specialise on them to get wide loads. Token counts change with
every step, and never cause a compilation.
"""

import triton
import triton.language as tl
from torch import Tensor

from stoker_kernels.gpu.tiles import power_of_two_from
from stoker_kernels.interface import LayerCache

# Narrow rows share a program until it has this much to do.
TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["row_count"])
def rms_norm_kernel(
    out, x, residual, weight, eps, row_count, token_stride, head_stride, residual_stride,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    columns = tl.arange(0, TILE_COLUMNS)[None, :]
    mask = (rows < row_count) & (columns < WIDTH)
    offsets = rows // HEADS * token_stride + rows % HEADS * head_stride + columns
    wide = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    if residual is not None:
        residual_rows = residual + rows * residual_stride + columns
        summed = (wide + tl.load(residual_rows, mask=mask, other=0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual_rows, summed, mask=mask)
        wide = summed.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)[:, None]
    gains = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, (wide * inverse_rms * gains).to(out.dtype.element_ty), mask=mask)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    heads, head_stride = (x.shape[1], x.stride(1)) if x.dim() == 3 else (1, 0)
    row_count, width = x.shape[0] * heads, x.shape[-1]
    tile_columns = power_of_two_from(width)
    tile_rows = max(1, TILE_ELEMENTS // tile_columns)
    if row_count:
        rms_norm_kernel[(-(-row_count // tile_rows),)](
            out, x, residual, weight, eps, row_count, x.stride(0), head_stride,
            0 if residual is None else residual.stride(0),
            HEADS=heads, WIDTH=width, TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns,
            num_warps=min(16, max(4, tile_columns // 512)),
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def swiglu_kernel(
    out, gate_up, tokens, token_stride, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
):
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    columns = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    mask = (rows < tokens) & (columns < WIDTH)
    gate = tl.load(gate_up + rows * token_stride + columns, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + rows * token_stride + WIDTH + columns, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, (gate / (1 + tl.exp(-gate)) * up).to(out.dtype.element_ty), mask=mask)


def swiglu(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    tile_columns = min(TILE_ELEMENTS, power_of_two_from(width))
    tile_rows = TILE_ELEMENTS // tile_columns
    if tokens:
        swiglu_kernel[(-(-tokens // tile_rows), -(-width // tile_columns))](
            out, gate_up, tokens, gate_up.stride(0), WIDTH=width, TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns
        )
    return out


@triton.jit
def _store_narrowed(target, values, mask):
    if target.dtype.element_ty.primitive_bitwidth == 8:
        values = tl.clamp(values.to(tl.float32), -448.0, 448.0)
    tl.store(target, values.to(target.dtype.element_ty), mask=mask)


@triton.jit
def _rotate_into(target, source, mask, cos, sin, HALF: tl.constexpr):
    first = tl.load(source, mask=mask, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, mask=mask, other=0.0).to(tl.float32)
    _store_narrowed(target, first * cos - second * sin, mask)
    _store_narrowed(target + HALF, second * cos + first * sin, mask)


@triton.jit(do_not_specialize=["token_count"], do_not_specialize_on_alignment=["slots"])
def rope_and_cache_kernel(
    out, query, key, value, cos_sin, slots, keys, values, token_count,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride,
    cos_sin_stride, key_block_stride, value_block_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr, PADDED_HEADS: tl.constexpr, PADDED_KV_HEADS: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * TILE_TOKENS + tl.arange(0, TILE_TOKENS))[:, None, None]
    dims = tl.arange(0, PADDED_HALF)[None, None, :]
    in_range = (tokens < token_count) & (dims < HALF)
    cos = tl.load(cos_sin + tokens * cos_sin_stride + dims, mask=in_range, other=0.0)
    sin = tl.load(cos_sin + tokens * cos_sin_stride + HALF + dims, mask=in_range, other=0.0)

    heads = tl.arange(0, PADDED_HEADS)[None, :, None]
    query_rows = query + tokens * query_stride + heads * query_head_stride + dims
    out_rows = out + (tokens * HEADS + heads) * (2 * HALF) + dims
    _rotate_into(out_rows, query_rows, in_range & (heads < HEADS), cos, sin, HALF)

    kv_heads = tl.arange(0, PADDED_KV_HEADS)[None, :, None]
    slot = tl.load(slots + tokens, mask=tokens < token_count, other=0)
    mask = in_range & (kv_heads < KV_HEADS) & (slot >= 0)
    within_block = (kv_heads * BLOCK_SIZE + slot % BLOCK_SIZE) * (2 * HALF) + dims
    key_rows = key + tokens * key_stride + kv_heads * key_head_stride + dims
    _rotate_into(keys + slot // BLOCK_SIZE * key_block_stride + within_block, key_rows, mask, cos, sin, HALF)
    value_rows = value + tokens * value_stride + kv_heads * value_head_stride + dims
    value_slots = values + slot // BLOCK_SIZE * value_block_stride + within_block
    _store_narrowed(value_slots, tl.load(value_rows, mask=mask), mask)
    _store_narrowed(value_slots + HALF, tl.load(value_rows + HALF, mask=mask), mask)


def rope_and_cache(
    query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, slots: Tensor, cache: LayerCache
) -> Tensor:
    tokens, heads, head_dim = query.shape
    _, kv_heads, block_size, _ = cache.keys.shape
    out = query.new_empty(tokens, heads, head_dim)
    padded_heads, padded_half = power_of_two_from(heads), power_of_two_from(head_dim // 2)
    tile_tokens = max(1, TILE_ELEMENTS // (2 * padded_heads * padded_half))
    if tokens:
        rope_and_cache_kernel[(-(-tokens // tile_tokens),)](
            out, query, key, value, cos_sin, slots, cache.keys, cache.values, tokens,
            *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
            cos_sin.stride(0), cache.keys.stride(0), cache.values.stride(0),
            HEADS=heads, KV_HEADS=kv_heads, HALF=head_dim // 2, BLOCK_SIZE=block_size, TILE_TOKENS=tile_tokens,
            PADDED_HEADS=padded_heads, PADDED_KV_HEADS=power_of_two_from(kv_heads), PADDED_HALF=padded_half,
        )  # fmt: skip
    return out


@triton.jit
def _rotate_pairs(target, source, dims, mask, cos, sin, HALF: tl.constexpr, ADJACENT: tl.constexpr):
    first = tl.load(source + (2 * dims if ADJACENT else dims), mask=mask, other=0.0).to(tl.float32)
    second = tl.load(source + (2 * dims + 1 if ADJACENT else HALF + dims), mask=mask, other=0.0).to(tl.float32)
    _store_narrowed(target + dims, first * cos - second * sin, mask)
    _store_narrowed(target + HALF + dims, second * cos + first * sin, mask)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def rope_and_cache_latent_kernel(
    out, query, latent, key, cos_sin, slots, cache,
    query_stride, query_head_stride, latent_stride, key_stride, cos_sin_stride, block_stride,
    HEADS: tl.constexpr, LATENT: tl.constexpr, HALF: tl.constexpr, BLOCK_SLOTS: tl.constexpr, ADJACENT: tl.constexpr,
    PADDED_HEADS: tl.constexpr, PADDED_LATENT: tl.constexpr, PADDED_HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    dims, heads = tl.arange(0, PADDED_HALF)[None, :], tl.arange(0, PADDED_HEADS)[:, None]
    cos = tl.load(cos_sin + token * cos_sin_stride + dims, mask=dims < HALF, other=0.0)
    sin = tl.load(cos_sin + token * cos_sin_stride + HALF + dims, mask=dims < HALF, other=0.0)
    source = query + token * query_stride + heads * query_head_stride
    mask = (heads < HEADS) & (dims < HALF)
    _rotate_pairs(out + (token * HEADS + heads) * (2 * HALF), source, dims, mask, cos, sin, HALF, ADJACENT)
    slot = tl.load(slots + token)
    if slot >= 0:
        row = cache + slot // BLOCK_SLOTS * block_stride + slot % BLOCK_SLOTS * (LATENT + 2 * HALF)
        columns = tl.arange(0, PADDED_LATENT)
        values = tl.load(latent + token * latent_stride + columns, mask=columns < LATENT)
        _store_narrowed(row + columns, values, columns < LATENT)
        _rotate_pairs(row + LATENT, key + token * key_stride, dims, dims < HALF, cos, sin, HALF, ADJACENT)


def rope_and_cache_latent(
    query: Tensor, latent: Tensor, key: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, adjacent: bool
) -> Tensor:
    (tokens, heads, rope_dim), latent_size = query.shape, latent.shape[1]
    out = query.new_empty(tokens, heads, rope_dim)
    if tokens:
        rope_and_cache_latent_kernel[(tokens,)](
            out, query, latent, key, cos_sin, slots, cache,
            *query.stride()[:2], latent.stride(0), key.stride(0), cos_sin.stride(0), cache.stride(0),
            HEADS=heads, LATENT=latent_size, HALF=rope_dim // 2, BLOCK_SLOTS=cache.shape[1], ADJACENT=adjacent,
            PADDED_HEADS=power_of_two_from(heads), PADDED_LATENT=power_of_two_from(latent_size),
            PADDED_HALF=power_of_two_from(rope_dim // 2),
        )  # fmt: skip
    return out
