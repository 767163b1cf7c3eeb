"""Which tensors the C kernels can take, and the fields that describe them."""

import torch
from torch import Tensor

from stoker_kernels.interface import LayerCache, Matrix

# These mirror csrc.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_CACHE_CODES = DTYPE_CODES | {torch.float8_e4m3fn: 3}
_PACKED_CODES = {torch.float8_e4m3fn: 3, torch.int32: 4}
MAX_HEAD_DIM = 576
MAX_EXPERTS = 1024


def activation_strides(x: Tensor, axes: int) -> tuple[int, ...] | None:
    """The strides of a float32 tensor whose last axis is contiguous; None for any other."""
    strides = x.stride()
    return strides if x.dtype is torch.float32 and x.is_cpu and len(strides) == axes and strides[-1] == 1 else None


def is_parameter_vector(x: Tensor, length: int) -> bool:
    return x.is_cpu and x.dtype in DTYPE_CODES and x.shape == (length,) and x.is_contiguous()


def is_vector_of(x: Tensor, dtype: torch.dtype, length: int) -> bool:
    return x.is_cpu and x.dtype is dtype and x.shape == (length,) and x.is_contiguous()


def cache_fields(cache: LayerCache, head_dim: int) -> tuple[int, ...] | None:
    """The fields of `struct layer_cache`; None for a cache that the C code cannot use."""
    keys, values = cache.keys, cache.values
    shape, dtype, key_strides, value_strides = keys.shape, keys.dtype, keys.stride(), values.stride()
    if not (
        (keys.is_cpu and values.is_cpu and dtype in _CACHE_CODES and values.dtype is dtype)
        and (values.shape == shape and shape[2] > 0 and shape[3] == head_dim <= MAX_HEAD_DIM)
        and key_strides[1:] == value_strides[1:] == (shape[2] * head_dim, head_dim, 1)
    ):
        return None
    return (keys.data_ptr(), values.data_ptr(), _CACHE_CODES[dtype], *shape, key_strides[0], value_strides[0])


def attention_cache_fields(keys: Tensor, values: Tensor, head_dim: int) -> tuple[int, ...] | None:
    """The fields of `struct attention_cache`, from [blocks, kv_heads, block_size, width] tensors."""
    (*shape, width), (*value_shape, value_width) = keys.shape, values.shape
    (*key_strides, key_step), (*value_strides, value_step) = keys.stride(), values.stride()
    if not (
        (keys.is_cpu and values.is_cpu and keys.dtype in _CACHE_CODES and values.dtype is keys.dtype)
        and (shape == value_shape and shape[2] > 0 and key_step == value_step == 1)
        and (width == head_dim <= MAX_HEAD_DIM and value_width <= MAX_HEAD_DIM)
    ):
        return None
    rows = (keys.data_ptr(), width, *key_strides, values.data_ptr(), value_width, *value_strides)
    return (*rows, _CACHE_CODES[keys.dtype], *shape)


def latent_cache_fields(cache: Tensor, width: int) -> tuple[int, ...] | None:
    """The last fields of `struct latent_rope_args`, from [blocks, block_size, width]."""
    if cache.is_cpu and cache.dtype in _CACHE_CODES and cache.shape[2] == width and cache.stride(2) == 1:
        return (_CACHE_CODES[cache.dtype], *cache.shape[:2], *cache.stride()[:2])
    return None


def matrix_fields(matrix: Matrix, depth: int) -> tuple[int, ...] | None:
    """The fields of `struct matrix`; of a stack, for its first."""
    features, own_depth = matrix.shape[-2:]
    data = matrix if isinstance(matrix, Tensor) else matrix.data
    row_stride, step = data.stride()[-2:]
    code = (DTYPE_CODES if data is matrix else _PACKED_CODES).get(data.dtype)
    if code is None or not data.is_cpu or step != 1 or own_depth != depth:
        return None
    shape = (features, depth, code, row_stride * data.itemsize)
    if isinstance(matrix, Tensor):
        return (data.data_ptr(), 0, *shape, 0, 0, 0, 0)
    scales, rows, columns = matrix.scales, matrix.scale_rows, matrix.scale_columns
    if not (
        (scales.is_cpu and scales.dtype in DTYPE_CODES and scales.is_contiguous())
        and (columns >= 8 and columns.bit_count() == 1)
        and scales.shape == (*data.shape[:-2], -(-features // rows), -(-depth // columns))
    ):
        return None
    return (data.data_ptr(), scales.data_ptr(), *shape, DTYPE_CODES[scales.dtype], scales.shape[-1], rows, columns)


def stacked_fields(stack: Matrix, shape: tuple[int, int, int]) -> tuple[int, ...] | None:
    """The fields of `struct stacked`."""
    if stack.shape != shape or (first := matrix_fields(stack, shape[2])) is None:
        return None
    if isinstance(stack, Tensor):
        return (*first, stack.stride(0) * stack.itemsize, 0)
    return (*first, stack.data.stride(0) * stack.data.itemsize, stack.scales.stride(0) * stack.scales.itemsize)
