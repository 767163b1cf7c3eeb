"""The layers that models are assembled from. Each declares its own weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from stoker_core.checkpoint.config import ModelConfig
from stoker_engine.batch import GroupBatch
from stoker_engine.weights import Weights
from stoker_kernels.interface import Kernels, LayerCache


@dataclass(frozen=True)
class Parts:
    """What every layer is built from."""

    config: ModelConfig
    weights: Weights
    kernels: Kernels


class Linear:
    """One or more projections of the same input, computed as one product."""

    def __init__(self, parts: Parts, in_size: int, out_sizes: Mapping[str, int], bias: bool) -> None:
        declare = parts.weights.declare
        self._kernels = parts.kernels
        self._weight = declare({f"{name}.weight": (size, in_size) for name, size in out_sizes.items()})
        self._bias = declare({f"{name}.bias": (size,) for name, size in out_sizes.items()}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.linear(x, self._weight, self._bias)


class RmsNorm:
    def __init__(self, parts: Parts, name: str, size: int) -> None:
        self._kernels = parts.kernels
        self._eps = parts.config.norm_eps
        self._weight = parts.weights.declare({f"{name}.weight": (size,)})

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)

    def after_adding(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)


class GatedMlp:
    def __init__(self, parts: Parts, name: str) -> None:
        config = parts.config
        self._kernels = parts.kernels
        gate_and_up = {f"{name}.gate_proj": config.mlp_size, f"{name}.up_proj": config.mlp_size}
        self._gate_up = Linear(parts, config.hidden_size, gate_and_up, config.mlp_bias)
        self._down = Linear(parts, config.mlp_size, {f"{name}.down_proj": config.hidden_size}, config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.swiglu(self._gate_up(x)))


class Attention:
    def __init__(self, parts: Parts, name: str) -> None:
        config = parts.config
        self._kernels = parts.kernels
        self._head_dim = config.head_dim
        self._head_counts = (config.heads, config.kv_heads, config.kv_heads)
        query_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        sizes = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self._qkv = Linear(parts, config.hidden_size, sizes, config.qkv_bias)
        self._output = Linear(parts, query_size, {f"{name}.o_proj": config.hidden_size}, config.output_bias)
        self._query_norm = RmsNorm(parts, f"{name}.q_norm", config.head_dim) if config.qk_norm else None
        self._key_norm = RmsNorm(parts, f"{name}.k_norm", config.head_dim) if config.qk_norm else None

    def __call__(self, x: Tensor, cos_sin: Tensor, batch: GroupBatch, cache: LayerCache) -> Tensor:
        tokens = x.shape[0]
        query, key, value = self._qkv(x).view(tokens, -1, self._head_dim).split_with_sizes(self._head_counts, 1)
        if self._query_norm and self._key_norm:
            query, key = self._query_norm(query), self._key_norm(key)
        query = self._kernels.rope_and_cache(query, key, value, cos_sin, batch.slots, cache)
        mixed = self._kernels.paged_attention(query, cache, batch.attention, self._head_dim**-0.5)
        return self._output(mixed.view(tokens, -1))
