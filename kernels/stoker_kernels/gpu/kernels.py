"""The Triton kernels behind the `Kernels` interface."""

import math

import torch.nn.functional as F
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from stoker_kernels.gpu import rowwise, sampling
from stoker_kernels.gpu.decode import attend_streams
from stoker_kernels.gpu.experts import mix_experts, route
from stoker_kernels.gpu.latent import expanded_attention, latent_attention
from stoker_kernels.gpu.matmul import matmul
from stoker_kernels.gpu.prefill import attend_prompts
from stoker_kernels.interface import (
    AttentionBatch,
    Choices,
    Draws,
    Experts,
    LayerCache,
    Matrix,
    Packed,
    Partial,
    Routing,
)
from stoker_kernels.reference import ReferenceKernels


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET was set when the kernels were defined, which is when Triton reads it."""
    return not isinstance(rowwise.rms_norm_kernel, triton.JITFunction)


def start_driver() -> GPUTarget:
    """Make Triton build its launcher now, so that a host without a compiler finds out before its first request."""
    return triton.runtime.driver.active.get_current_target()


class TritonKernels:
    """Implements `Kernels`. Launches go to the current CUDA device and stream, and never wait for them."""

    @property
    def name(self) -> str:
        return "triton"

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Packed):
            out = matmul(x, weight)
            return out if bias is None else out.add_(bias)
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
        out, scale_log2 = query.new_empty(query.shape), scale * math.log2(math.e)
        if batch.max_query_length:
            attend_streams(out, query, cache, batch, scale_log2)
        if batch.max_query_length > 1:
            attend_prompts(out, query, cache, batch, scale_log2)
        return out

    def rope_and_cache_latent(
        self, query: Tensor, latent: Tensor, key: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, adjacent: bool
    ) -> Tensor:
        return rowwise.rope_and_cache_latent(query, latent, key, cos_sin, slots, cache, adjacent)

    def latent_attention(
        self, query: Tensor, cache: Tensor, batch: AttentionBatch, visible: Tensor, latent_size: int, scale: float
    ) -> Partial:
        return latent_attention(query, cache, batch, visible, latent_size, scale)

    def expanded_attention(self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Partial:
        return expanded_attention(query, keys, values, visible, scale)

    def route(self, x: Tensor, router: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
        return route(x, router, bias, routing)

    def mix_experts(self, x: Tensor, experts: Experts, choices: Choices) -> Tensor:
        return mix_experts(x, experts, choices)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return sampling.sample(logits, draws)
