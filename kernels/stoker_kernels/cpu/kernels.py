"""Checks tensors and hands their addresses to the C kernels."""

import ctypes
import struct
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from stoker_kernels.interface import AttentionBatch, LayerCache
from stoker_kernels.reference import ReferenceKernels

# These mirror csrc/common.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
OUT_OF_MEMORY = 1
MAX_HEAD_DIM = 256

# The layout of each operation's `struct *_args`.
_pack_linear = struct.Struct("5P7q").pack
_pack_norm = struct.Struct("5P7qd").pack
_pack_swiglu = struct.Struct("3P3q").pack
_pack_rope = struct.Struct("P 2P7q P2q P2q P2q 3P3q").pack
_pack_attention = struct.Struct("P 2P7q 5P7qd").pack


class CpuKernels:
    """Implements `Kernels` for float32 activations. One thread at a time may call an instance.

    Whatever the C code was not written for (another dtype or layout, shapes that disagree) goes to the reference,
    which computes it or raises. Indices that would leave the cache raise IndexError.
    """

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        library.stoker_instruction_set.restype = ctypes.c_char_p
        library.stoker_pool_create.restype = ctypes.c_void_p
        self._name = f"cpu-{library.stoker_instruction_set().decode()}"
        self._pool: int = library.stoker_pool_create(ctypes.c_int64(threads))
        if not self._pool:
            raise OSError(f"the system would not start {threads} threads")
        # Not at exit, when a daemon thread may still be inside a kernel.
        weakref.finalize(self, library.stoker_pool_destroy, ctypes.c_void_p(self._pool)).atexit = False
        self._reference = ReferenceKernels()
        self._linear: Callable[[bytes], int] = library.stoker_linear
        self._rms_norm: Callable[[bytes], int] = library.stoker_rms_norm
        self._swiglu: Callable[[bytes], int] = library.stoker_swiglu
        self._rope_and_cache: Callable[[bytes], int] = library.stoker_rope_and_cache
        self._paged_attention: Callable[[bytes], int] = library.stoker_paged_attention

    @property
    def name(self) -> str:
        return self._name

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x_strides, weight_strides = _activation_strides(x, 2), weight.stride()
        (tokens, depth), (features, weight_depth) = x.shape, weight.shape
        if not (
            x_strides
            and weight.is_cpu
            and weight.dtype in DTYPE_CODES
            and weight_strides[1] == 1
            and depth == weight_depth
            and (bias is None or _is_parameter_vector(bias, features))
        ):
            return self._reference.linear(x, weight, bias)
        out = x.new_empty(tokens, features)
        bias_address, bias_dtype = (0, 0) if bias is None else (bias.data_ptr(), DTYPE_CODES[bias.dtype])
        arguments = _pack_linear(
            self._pool, x.data_ptr(), weight.data_ptr(), bias_address, out.data_ptr(),
            tokens, depth, features, x_strides[0], weight_strides[0], DTYPE_CODES[weight.dtype], bias_dtype,
        )  # fmt: skip
        if self._linear(arguments):
            raise MemoryError(f"no memory to transpose {tokens} x {depth} activations")
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        shape = x.shape
        strides = _activation_strides(x, 3 if len(shape) == 3 else 2)
        if not (strides and _is_parameter_vector(weight, shape[-1])):
            return self._reference.rms_norm(x, weight, eps)
        out = x.new_empty(*shape)
        arguments = _pack_norm(
            self._pool, x.data_ptr(), 0, weight.data_ptr(), out.data_ptr(),
            shape[0], shape[1] if len(shape) == 3 else 1, shape[-1],
            strides[0], strides[1], 0, DTYPE_CODES[weight.dtype], eps,
        )  # fmt: skip
        self._rms_norm(arguments)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        shape, strides, residual_strides = x.shape, _activation_strides(x, 2), _activation_strides(residual, 2)
        if not (strides and residual_strides and residual.shape == shape and _is_parameter_vector(weight, shape[1])):
            return self._reference.add_rms_norm(x, residual, weight, eps)
        tokens, width = shape
        out = x.new_empty(tokens, width)
        arguments = _pack_norm(
            self._pool, x.data_ptr(), residual.data_ptr(), weight.data_ptr(), out.data_ptr(),
            tokens, 1, width, strides[0], 0, residual_strides[0], DTYPE_CODES[weight.dtype], eps,
        )  # fmt: skip
        self._rms_norm(arguments)
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        shape, strides = gate_up.shape, _activation_strides(gate_up, 2)
        if not strides or shape[1] % 2:
            return self._reference.swiglu(gate_up)
        tokens, width = shape[0], shape[1] // 2
        out = gate_up.new_empty(tokens, width)
        self._swiglu(_pack_swiglu(self._pool, gate_up.data_ptr(), out.data_ptr(), tokens, width, strides[0]))
        return out

    def rope_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, slots: Tensor, cache: LayerCache
    ) -> Tensor:
        tokens, heads, head_dim = query.shape
        cache_fields, cos_sin_strides = _cache_fields(cache, head_dim), _activation_strides(cos_sin, 2)
        query_strides = _activation_strides(query, 3)
        key_strides, value_strides = _activation_strides(key, 3), _activation_strides(value, 3)
        if not (
            (cache_fields and cos_sin_strides and query_strides and key_strides and value_strides)
            and key.shape == value.shape == (tokens, cache.keys.shape[1], head_dim)
            and cos_sin.shape == (tokens, head_dim)
            and head_dim % 2 == 0
            and _is_index_vector(slots, torch.int64, tokens)
        ):
            return self._reference.rope_and_cache(query, key, value, cos_sin, slots, cache)
        out = query.new_empty(tokens, heads, head_dim)
        arguments = _pack_rope(
            self._pool, *cache_fields,
            query.data_ptr(), query_strides[0], query_strides[1],
            key.data_ptr(), key_strides[0], key_strides[1],
            value.data_ptr(), value_strides[0], value_strides[1],
            cos_sin.data_ptr(), slots.data_ptr(), out.data_ptr(), tokens, heads, cos_sin_strides[0],
        )  # fmt: skip
        if self._rope_and_cache(arguments):
            raise IndexError("a slot lies outside the cache")
        return out

    def paged_attention(self, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
        tables = batch.block_tables
        (tokens, heads, head_dim), (sequences, table_width) = query.shape, tables.shape
        cache_fields, strides = _cache_fields(cache, head_dim), _activation_strides(query, 3)
        table_stride, entry_stride = tables.stride()
        if not (
            (cache_fields and strides and heads % cache.keys.shape[1] == 0)
            and (tables.is_cpu and tables.dtype is torch.int32 and entry_stride == 1)
            and _is_index_vector(batch.query_starts, torch.int32, sequences + 1)
            and _is_index_vector(batch.context_lengths, torch.int32, sequences)
        ):
            return self._reference.paged_attention(query, cache, batch, scale)
        out = query.new_empty(tokens, heads, head_dim)
        arguments = _pack_attention(
            self._pool, *cache_fields, query.data_ptr(),
            batch.query_starts.data_ptr(), batch.context_lengths.data_ptr(), tables.data_ptr(), out.data_ptr(),
            tokens, heads, strides[0], strides[1], sequences, table_stride, table_width, scale,
        )  # fmt: skip
        status = self._paged_attention(arguments)
        if status == OUT_OF_MEMORY:
            raise MemoryError(f"no memory to plan attention for {tokens} tokens")
        if status:
            raise IndexError("the attention batch points outside the query, its block tables or the cache")
        return out


def _activation_strides(x: Tensor, axes: int) -> tuple[int, ...] | None:
    """The strides of a float32 tensor whose last axis is contiguous; None for any other."""
    strides = x.stride()
    return strides if x.dtype is torch.float32 and x.is_cpu and len(strides) == axes and strides[-1] == 1 else None


def _is_parameter_vector(x: Tensor, length: int) -> bool:
    return x.is_cpu and x.dtype in DTYPE_CODES and x.shape == (length,) and x.is_contiguous()


def _is_index_vector(x: Tensor, dtype: torch.dtype, length: int) -> bool:
    return x.is_cpu and x.dtype is dtype and x.shape == (length,) and x.is_contiguous()


def _cache_fields(cache: LayerCache, head_dim: int) -> tuple[int, ...] | None:
    """The fields of `struct layer_cache`; None for a cache that the C code cannot use."""
    keys, values = cache.keys, cache.values
    shape, dtype, key_strides, value_strides = keys.shape, keys.dtype, keys.stride(), values.stride()
    if not (
        (keys.is_cpu and values.is_cpu and dtype in DTYPE_CODES and values.dtype is dtype)
        and (values.shape == shape and shape[2] > 0 and shape[3] == head_dim <= MAX_HEAD_DIM)
        and key_strides[1:] == value_strides[1:] == (shape[2] * head_dim, head_dim, 1)
    ):
        return None
    return (keys.data_ptr(), values.data_ptr(), DTYPE_CODES[dtype], *shape, key_strides[0], value_strides[0])
