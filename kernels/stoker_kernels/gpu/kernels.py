"""The Triton kernels behind the `Kernels` interface."""

import torch.nn.functional as F
import triton
from torch import Tensor

from stoker_kernels.gpu import attention, rowwise
from stoker_kernels.interface import AttentionBatch, LayerCache
from stoker_kernels.reference import ReferenceKernels


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET was set when the kernels were defined, which is when Triton reads it."""
    return not isinstance(attention.paged_attention_kernel, triton.JITFunction)


def start_driver() -> None:
    """Make Triton build its launcher now, so that a host without a compiler finds out before its first request."""
    triton.runtime.driver.active.get_current_target()


class TritonKernels:
    """Implements `Kernels`. Launches go to the current CUDA device and stream, and never wait for them."""

    @property
    def name(self) -> str:
        return "triton"

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype != weight.dtype:
            return ReferenceKernels().linear(x, weight, bias)
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, None, weight, eps)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rowwise.rms_norm(x, residual, weight, eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return rowwise.swiglu(gate_up)

    def rope_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, slots: Tensor, cache: LayerCache
    ) -> Tensor:
        return rowwise.rope_and_cache(query, key, value, cos_sin, slots, cache)

    def paged_attention(self, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
        return attention.paged_attention(query, cache, batch, scale)
