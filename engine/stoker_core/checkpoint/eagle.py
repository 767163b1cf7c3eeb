"""An EAGLE-3 head's config and tensors, in the original layout, that of `speculators`, or with latent attention."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from stoker_core.checkpoint.architecture import ModelConfig, Size
from stoker_core.checkpoint.config import MAX_LAYERS, parse_config
from stoker_core.checkpoint.tensors import StoredTensor
from stoker_core.errors import StokerError

FEATURES = "fc.weight"  # only a head has it; `architectures` varies too much to go by
_OFFSET_FORMATS = {"I64": "q", "int32": "i"}


@dataclass(frozen=True)
class Eagle:
    layer_names: tuple[str, ...]
    feature_layers: tuple[int, ...]  # of the target, whose inputs the head reads side by side
    feature_width: int  # of each
    draft_vocab_size: int
    target_ids: tuple[int, ...] | None  # of the tokens that it can draft, unless those are all
    has_embedding: bool  # else it uses the target's
    norm_before_residual: bool
    norm_output: bool
    norm_each_feature: bool
    norm_all_features: bool


class _Nested(Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None


class _Published(Struct):
    speculators_model_type: str = "eagle3"
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    stoker_feature_layers: list[int] | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    eagle_config: _Nested | None = None
    norm_before_residual: bool = False
    norm_output: bool = False
    fc_norm: bool = False
    norm_before_fc: bool = False


def layer_config(keys: dict[str, Any]) -> ModelConfig:
    """A head's layers are Llama's or DeepSeek's with a dense MLP, whatever the family of its target."""
    nested = keys.get("transformer_layer_config")
    own = nested if isinstance(nested, dict) else keys
    family = "kimi_k2" if own.get("kv_lora_rank") else "llama"
    fixed = {"architectures": None, "model_type": family, "first_k_dense_replace": MAX_LAYERS}
    return parse_config({"max_position_embeddings": 2048} | own | fixed)


def parse_head(
    keys: dict[str, Any], tensors: Mapping[str, StoredTensor], target_layers: int
) -> tuple[ModelConfig, Eagle]:
    config = layer_config(keys)
    published = msgspec.convert({key: value for key, value in keys.items() if value is not None}, _Published)
    name = "midlayer" if "midlayer.hidden_norm.weight" in tensors else "layers.0"
    if published.speculators_model_type != "eagle3" or f"{name}.hidden_norm.weight" not in tensors:
        raise StokerError("it is a head of another kind than EAGLE-3")
    draft_vocab_size = published.draft_vocab_size or config.vocab_size
    return config, Eagle(
        layer_names=(name, *(f"layers.{number}" for number in range(1, config.layers))),
        feature_layers=_feature_layers(published, target_layers),
        feature_width=published.target_hidden_size or config.hidden_size,
        draft_vocab_size=draft_vocab_size,
        target_ids=_target_ids(tensors.get("d2t"), draft_vocab_size, config.vocab_size),
        has_embedding="embed_tokens.weight" in tensors,
        norm_before_residual=published.norm_before_residual,
        norm_output=published.norm_output,
        norm_each_feature=published.fc_norm,
        norm_all_features=published.norm_before_fc,
    )


def default_feature_layers(target_layers: int) -> list[int]:
    return [2, target_layers // 2, target_layers - 3]


def _feature_layers(published: _Published, target_layers: int) -> tuple[int, ...]:
    """Published lists name layers by their inputs or by their outputs, and only a first entry of 1 tells which."""
    nested = published.eagle_config.eagle_aux_hidden_state_layer_ids if published.eagle_config else None
    if nested and nested[0] == 1:
        nested = [layer + 1 for layer in nested]
    given = published.stoker_feature_layers or published.eagle_aux_hidden_state_layer_ids or nested
    layers = given or default_feature_layers(target_layers)
    if not all(0 <= layer < target_layers for layer in layers):
        raise StokerError(f"it reads the inputs of layers {layers}, and the model has {target_layers} layers")
    return tuple(layers)


def _target_ids(offsets: StoredTensor | None, draft_vocab_size: int, vocab_size: int) -> tuple[int, ...] | None:
    if offsets is None:
        if draft_vocab_size != vocab_size:
            raise StokerError(f"it drafts {draft_vocab_size:,} of {vocab_size:,} tokens, and has no d2t to say which")
        return None
    layout = f"<{draft_vocab_size}{_OFFSET_FORMATS.get(offsets.dtype, 'x')}"
    if offsets.dtype not in _OFFSET_FORMATS or offsets.size_bytes != struct.calcsize(layout):
        raise StokerError(f"d2t must hold {draft_vocab_size:,} integers, as draft_vocab_size says")
    with offsets.file.open("rb") as file:
        file.seek(offsets.offset)
        data = file.read(offsets.size_bytes).ljust(offsets.size_bytes, b"\0")  # a cut file is noticed by its state
    ids = tuple(index + offset for index, offset in enumerate(struct.unpack(layout, data)))
    if min(ids) < 0 or max(ids) >= vocab_size:
        raise StokerError(f"d2t points outside the vocabulary of {vocab_size:,} tokens")
    return ids
