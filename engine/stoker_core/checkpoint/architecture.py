"""What a model computes, in the engine's own terms. `config.py` reads it from a `config.json`."""

import math
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta, Struct

from stoker_core.checkpoint.quantisation import Quantisation
from stoker_core.checkpoint.vision import Vision
from stoker_core.kv_format import CacheGroup, KvFormat

Size = Annotated[int, Meta(gt=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0  # llama3
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0  # yarn
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    @property
    def amplitude(self) -> float:
        """Of the cosines and sines."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.magnitude(self.mscale) / self.magnitude(self.mscale_all_dim)
        return self.magnitude(1.0)

    def magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention: each token caches one short vector, from which every head's key and value follow."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int  # of a head's query and key, without RoPE
    rope_dim: int
    value_dim: int

    @property
    def cached_dim(self) -> int:
        return self.kv_rank + self.rope_dim

    @property
    def break_even_rows(self) -> float:
        """From so many rows of one sequence, expanding its keys and values takes less work than reading latents."""
        saved = 2 * self.kv_rank - self.plain_dim - self.value_dim
        return self.kv_rank * (self.plain_dim + self.value_dim) / saved if saved > 0 else math.inf


@dataclass(frozen=True)
class Mixture:
    """Routed experts in place of the MLP. The routing fields are those of the kernels' `Routing`."""

    layers: frozenset[int]
    experts: int
    top_k: int
    width: int
    shared_width: int = 0
    sigmoid: bool = False
    normalised: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    biased: bool = False
    weigh_input: bool = False


@dataclass(frozen=True)
class Interleaving:
    """Llama 4's two kinds of layer: most attend within a chunk, and the rest have no RoPE and see everything."""

    chunk_tokens: int = 0
    chunked_layers: frozenset[int] = frozenset()
    unrotated_layers: frozenset[int] = frozenset()
    unit_qk: bool = False  # a weightless norm, in the layers with RoPE
    temperature_scale: float = 0.0  # queries of the layers without RoPE grow with the position
    temperature_tokens: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    family: str
    dtype: str  # as the config declares it; the tensors have the last word
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_tokens: int
    norm_eps: float
    rope: Rope
    softmax_scale: float
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool = False
    qk_norm: bool = False
    adjacent_rope: bool = False  # dimension 2i turns with 2i + 1, not with i + head_dim / 2
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    latent: Latent | None = None
    mixture: Mixture | None = None
    interleaving: Interleaving = field(default_factory=Interleaving)
    quantisation: Quantisation | None = None
    vision: Vision | None = None

    @property
    def cache_layout(self) -> tuple[CacheGroup, ...]:
        if self.latent:
            return (CacheGroup("latent", self.layers, 1, self.latent.cached_dim, latent=True),)
        chunked, chunk_tokens = len(self.interleaving.chunked_layers), self.interleaving.chunk_tokens
        # The first group names a sequence's blocks from start to end, so it is there even if no layer uses it.
        full = CacheGroup("full", max(1, self.layers - chunked), self.kv_heads, self.head_dim)
        if not chunked:
            return (full,)
        return (full, CacheGroup(f"chunks of {chunk_tokens}", chunked, self.kv_heads, self.head_dim, chunk_tokens))

    def cache_group_of(self, layer: int) -> int:
        return int(layer in self.interleaving.chunked_layers)

    def kv_format(self, weights: str, dtype: str, block_size: int) -> KvFormat:
        """Blocks are made smaller where they would otherwise straddle a chunk's end."""
        chunk_tokens = self.interleaving.chunk_tokens if self.interleaving.chunked_layers else 0
        return KvFormat(weights, dtype, math.gcd(block_size, chunk_tokens), self.cache_layout)
