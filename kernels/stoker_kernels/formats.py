"""Conversions that are plain PyTorch on every device."""

import torch
from torch import Tensor

from stoker_kernels.interface import Matrix, Partial

FLOAT8_MAX = 448.0


def unpack(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    data = matrix.data
    if not data.is_floating_point():
        data = ((data[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=data.device)) & 15).flatten(-2) - 8
    rows, columns = (torch.arange(size, device=data.device) for size in data.shape[-2:])
    scales = matrix.scales[..., rows // matrix.scale_rows, :][..., columns // matrix.scale_columns]
    return (data.float() * scales.float()).to(dtype)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch would turn what is too large for 8 bits into NaN."""
    return (x.clamp(-FLOAT8_MAX, FLOAT8_MAX) if dtype.itemsize == 1 else x).to(dtype)


def merge(parts: Partial) -> Partial:
    """Attention over all the keys, from the parts along the first axis."""
    log_totals = parts.log_totals.logsumexp(0)
    shares = (parts.log_totals - log_totals.clamp(min=torch.finfo(torch.float32).min)).exp()
    return Partial((parts.mixed * shares[..., None]).sum(0), log_totals)
