"""A model's `config.json`, as published or as `transformers` saves it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker_core.errors import StokerError
from stoker_core.kv_format import CacheGroup

FAMILIES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

_Size = Annotated[int, Meta(gt=0)]
_Positive = Annotated[float, Meta(gt=0)]


class Rope(Struct, frozen=True):
    rope_type: str
    rope_theta: _Positive
    original_max_position_embeddings: _Size
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0  # llama3
    high_freq_factor: _Positive = 4.0
    beta_fast: _Positive = 32.0  # yarn
    beta_slow: _Positive = 1.0
    attention_factor: _Positive | None = None


class _Published(Struct):
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    max_position_embeddings: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    rms_norm_eps: _Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    rope_theta: _Positive = 10_000.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    quantization_config: dict[str, Any] = {}


@dataclass(frozen=True)
class ModelConfig:
    family: str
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
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def cache_layout(self) -> tuple[CacheGroup, ...]:
        return (CacheGroup("full", self.layers, self.kv_heads, self.head_dim),)


def read_config(path: Path) -> ModelConfig:
    try:
        return decode_config(path.read_bytes(), path)
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from error


def decode_config(data: bytes, path: Path) -> ModelConfig:
    """`path` is only named in errors."""
    try:
        return parse_config(msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any]))
    except (ValueError, StokerError) as error:
        raise StokerError(f"{path}: {error}") from error


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = _family(raw)
    published = msgspec.convert(_without_nulls(raw), _Published)
    _refuse_unsupported(published)
    heads = published.num_attention_heads
    kv_heads = published.num_key_value_heads or heads
    head_dim = published.head_dim or (128 if family == "qwen3" else published.hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise StokerError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    rope = _rope(published)
    stretched_tokens = int(rope.original_max_position_embeddings * rope.factor) if rope.rope_type == "yarn" else 0
    return ModelConfig(
        family=family,
        vocab_size=published.vocab_size,
        hidden_size=published.hidden_size,
        mlp_size=published.intermediate_size,
        layers=published.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context_tokens=max(published.max_position_embeddings, stretched_tokens),
        norm_eps=published.rms_norm_eps,
        rope=rope,
        tied_head=published.tie_word_embeddings,
        qkv_bias=family == "qwen2" or published.attention_bias,
        output_bias=family != "qwen2" and published.attention_bias,
        mlp_bias=family == "llama" and published.mlp_bias,
        qk_norm=family == "qwen3",
    )


def _without_nulls(raw: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in raw.items() if value is not None}


def _family(raw: dict[str, Any]) -> str:
    family, architectures = raw.get("model_type"), raw.get("architectures")
    named = architectures[0] if isinstance(architectures, list) and architectures else None
    if isinstance(family, str) and family in FAMILIES and named in (None, FAMILIES[family]):
        return family
    supported = ", ".join(FAMILIES.values())
    raise StokerError(f"unsupported architecture {named or 'n/a'} (model_type {family!r}); supported: {supported}")


def _refuse_unsupported(published: _Published) -> None:
    if published.quantization_config:
        method = published.quantization_config.get("quant_method", "unknown")
        raise StokerError(f"quantised checkpoints are not supported (quant_method {method!r})")
    if published.hidden_act != "silu":
        raise StokerError(f"hidden_act {published.hidden_act!r} is not supported, only 'silu'")
    if published.use_sliding_window:
        raise StokerError("use_sliding_window is not supported")


def _rope(published: _Published) -> Rope:
    given = _without_nulls(published.rope_scaling or published.rope_parameters)
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": published.rope_parameters.get("rope_theta") or published.rope_theta,
        "original_max_position_embeddings": published.max_position_embeddings,
    }
    rope = msgspec.convert(defaults | given, Rope)
    if rope.rope_type not in _ROPE_TYPES:
        raise StokerError(f"rope_type {rope.rope_type!r} is not supported; supported: {', '.join(_ROPE_TYPES)}")
    if "mscale" in given or given.get("partial_rotary_factor", 1) != 1 or given.get("truncate") is False:
        raise StokerError("RoPE with mscale, partial_rotary_factor or truncate is not supported")
    return rope
