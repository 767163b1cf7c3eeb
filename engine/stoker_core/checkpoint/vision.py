"""A model's vision tower, as its `config.json` describes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from stoker_core.checkpoint.tensors import StoredTensor
from stoker_core.errors import StokerError
from stoker_core.images import Patching
from stoker_core.kv_format import FLOAT_DTYPES

# Kimi shrinks a picture to these. Rounding its sides up to whole tokens can then add a tenth.
KIMI_PATCHES, KIMI_SIDE_PATCHES = 16_384, 512
_KIMI_PADDED_PATCHES = 18_432
_TANH_GELU = "gelu_pytorch_tanh"
_KIMI_PUBLISHED_KEYS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_hidden_layers": "num_hidden_layers",
    "vt_num_attention_heads": "num_attention_heads",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "media_placeholder_token_id": "image_token_id",
    "projector_ln_eps": "projection_layer_norm_eps",
}

_Size = Annotated[int, Meta(gt=0, le=2**16)]
_Layers = Annotated[int, Meta(gt=0, le=256)]
_TokenId = Annotated[int, Meta(ge=0)]
_Eps = Annotated[float, Meta(gt=0)]


@dataclass(frozen=True)
class Vision:
    """A transformer over square patches, and a projector that turns each square of patches into one embedding."""

    kind: Literal["kimi", "idefics3"]
    patching: Patching
    patch_pixels: int
    width: int
    mlp_size: int
    layers: int
    heads: int
    position_grid: tuple[int, int]  # of the learned table
    norm_eps: float
    projector_eps: float = 0.0

    @property
    def merged_side(self) -> int:
        """In patches, of the square that one token stands for."""
        return self.patching.token_pixels // self.patch_pixels

    @property
    def prefix(self) -> str:
        return "vision_tower." if self.kind == "kimi" else "model.vision_model."

    def is_among(self, tensors: Mapping[str, StoredTensor]) -> bool:
        """Some checkpoints keep the tower's config, but leave its weights out or quantise them."""
        own = {name: each for name, each in tensors.items() if name.startswith((self.prefix, "mm_projector."))}
        return any("patch_embed" in name for name in own) and all(each.dtype in FLOAT_DTYPES for each in own.values())


class _Kimi(Struct):
    hidden_size: _Size = 1152
    intermediate_size: _Size = 4304
    num_hidden_layers: _Layers = 27
    num_attention_heads: _Size = 16
    hidden_act: str = _TANH_GELU
    patch_size: _Size = 14
    pos_emb_height: _Size = 64
    pos_emb_width: _Size = 64
    merge_kernel_size: tuple[_Size, _Size] = (2, 2)
    image_token_id: _TokenId = 163_605
    projection_layer_norm_eps: _Eps = 1e-5


class _Idefics3(Struct):
    hidden_size: _Size = 1152
    intermediate_size: _Size = 3072
    num_hidden_layers: _Layers = 12
    num_attention_heads: _Size = 16
    hidden_act: str = _TANH_GELU
    patch_size: _Size = 32
    image_size: _Size = 224
    layer_norm_eps: _Eps = 1e-6
    scale_factor: _Size = 2
    image_token_id: _TokenId = 128_257


def parse_vision(family: str, raw: dict[str, Any], vocab_size: int) -> Vision | None:
    tower = raw.get("vision_config")
    if not isinstance(tower, dict):
        return None
    outer = {key: value for key, value in raw.items() if key != "hidden_size"}
    keys = {_KIMI_PUBLISHED_KEYS.get(key, key): value for key, value in (outer | tower).items() if value is not None}
    if family == "idefics3":
        return _idefics3(msgspec.convert(keys, _Idefics3), vocab_size)
    return _kimi(msgspec.convert(keys, _Kimi), vocab_size) if family == "kimi_k25" else None


def _kimi(own: _Kimi, vocab_size: int) -> Vision | None:
    """None for a tower that the engine cannot run, since the text model is of use without it."""
    side, other_side = own.merge_kernel_size
    rotates = own.hidden_size % (4 * own.num_attention_heads) == 0
    if not rotates or (side, other_side, own.hidden_act) != (2, 2, _TANH_GELU) or own.image_token_id >= vocab_size:
        return None
    return Vision(
        kind="kimi",
        patching=Patching(own.image_token_id, side * own.patch_size, _KIMI_PADDED_PATCHES // side**2),
        patch_pixels=own.patch_size,
        width=own.hidden_size,
        mlp_size=own.intermediate_size,
        layers=own.num_hidden_layers,
        heads=own.num_attention_heads,
        position_grid=(own.pos_emb_height, own.pos_emb_width),
        norm_eps=1e-5,
        projector_eps=own.projection_layer_norm_eps,
    )


def _idefics3(own: _Idefics3, vocab_size: int) -> Vision:
    patches = own.image_size // own.patch_size
    if own.hidden_act != _TANH_GELU:
        raise StokerError(f"the vision tower's hidden_act {own.hidden_act!r} is not supported, only {_TANH_GELU!r}")
    if not patches or patches % own.scale_factor or own.hidden_size % own.num_attention_heads:
        raise StokerError("scale_factor must divide the patches of a side, and the vision tower's heads its width")
    if own.image_token_id >= vocab_size:
        raise StokerError(f"image_token_id must be below vocab_size, {vocab_size}")
    tokens = (patches // own.scale_factor) ** 2
    return Vision(
        kind="idefics3",
        patching=Patching(own.image_token_id, own.scale_factor * own.patch_size, tokens, own.image_size),
        patch_pixels=own.patch_size,
        width=own.hidden_size,
        mlp_size=own.intermediate_size,
        layers=own.num_hidden_layers,
        heads=own.num_attention_heads,
        position_grid=(patches, patches),
        norm_eps=own.layer_norm_eps,
    )
