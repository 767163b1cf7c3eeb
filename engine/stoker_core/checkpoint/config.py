"""A model's `config.json`, as published or as `transformers` saves it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker_core.checkpoint.architecture import ModelConfig, Positive, Rope, Size
from stoker_core.checkpoint.families import FAMILIES
from stoker_core.checkpoint.quantisation import parse_quantisation
from stoker_core.checkpoint.vision import parse_vision
from stoker_core.errors import StokerError
from stoker_core.kv_format import FLOAT_DTYPES

MAX_LAYERS = 1024
MAX_EXPERTS = 1024
MAX_CONFIG_BYTES = 16 * 2**20
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_NULL_MEANS_NONE = ("q_lora_rank", "attention_chunk_size")  # any other null stands for the default


class _Published(Struct):
    """The keys that every family has."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Meta(gt=0, le=MAX_LAYERS)]
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    use_sliding_window: bool = False
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    quantization_config: dict[str, Any] = {}
    dtype: str = ""
    torch_dtype: str = ""


def read_config(path: Path) -> ModelConfig:
    return decode_config(_read(path), path)


def read_keys(path: Path) -> dict[str, Any]:
    data = _read(path)
    with naming(path):
        return _decode(data)


def decode_config(data: bytes, path: Path) -> ModelConfig:
    """`path` is only named in errors."""
    with naming(path):
        return parse_config(_decode(data))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Whatever is wrong with a config's keys becomes a `StokerError` about its file."""
    try:
        yield
    except (ValueError, RecursionError, StokerError) as error:
        raise StokerError(f"{path}: {error}") from error


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_CONFIG_BYTES:
        raise StokerError(f"{path} is too large to be a model's config.json")
    return data


def _decode(data: bytes) -> dict[str, Any]:
    return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = _family(raw)
    keys = FAMILIES[family].defaults | _text_keys(raw)
    published = msgspec.convert(keys, _Published)
    _refuse_unsupported(published)
    heads = published.num_attention_heads
    kv_heads = published.num_key_value_heads or heads
    head_dim = published.head_dim or max(1, published.hidden_size // heads)
    dtype = published.dtype or published.torch_dtype
    rope = _rope(published)
    stretched_tokens = int(rope.original_max_position_embeddings * rope.factor) if rope.rope_type == "yarn" else 0
    plain = ModelConfig(
        family=family,
        dtype=dtype if dtype in FLOAT_DTYPES else "bfloat16",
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
        softmax_scale=head_dim**-0.5,
        tied_head=published.tie_word_embeddings,
        qkv_bias=published.attention_bias,
        output_bias=published.attention_bias,
        quantisation=parse_quantisation(published.quantization_config),
        vision=parse_vision(family, raw, published.vocab_size),
    )
    config = FAMILIES[family].refine(plain, keys)
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise StokerError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
    if config.mixture and not config.mixture.top_k <= config.mixture.experts <= MAX_EXPERTS:
        raise StokerError(f"there must be from num_experts_per_tok to {MAX_EXPERTS} experts")
    return config


def _text_keys(raw: dict[str, Any]) -> dict[str, Any]:
    """A model that also takes images keeps its text model's keys in `text_config`, and a few beside it."""
    text = raw.get("text_config")
    if isinstance(text, dict):
        outer = {key: raw.get(key) for key in ("quantization_config", "dtype", "torch_dtype")}
        raw = outer | {key: value for key, value in text.items() if value is not None or key not in outer}
    return {key: value for key, value in raw.items() if value is not None or key in _NULL_MEANS_NONE}


def _without_nulls(raw: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in raw.items() if value is not None}


def _family(raw: dict[str, Any]) -> str:
    family, architectures = raw.get("model_type"), raw.get("architectures")
    named = architectures[0] if isinstance(architectures, list) and architectures else None
    if isinstance(family, str) and family in FAMILIES and named in (None, *FAMILIES[family].architectures):
        return family
    supported = ", ".join(dict.fromkeys(each.architectures[0] for each in FAMILIES.values()))
    raise StokerError(f"unsupported architecture {named or 'n/a'} (model_type {family!r}); supported: {supported}")


def _refuse_unsupported(published: _Published) -> None:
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
    if given.get("partial_rotary_factor", 1) != 1 or given.get("truncate") is False:
        raise StokerError("RoPE with partial_rotary_factor or truncate is not supported")
    return rope
