"""What each family of models adds to the plain decoder, from the keys that only it has. Defaults are its makers'."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker_core.checkpoint.architecture import Interleaving, Latent, Mixture, ModelConfig, Positive, Size
from stoker_core.errors import StokerError

_Count = Annotated[int, Meta(ge=0, lt=2**31)]
Keys = dict[str, Any]


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    refine: Callable[[ModelConfig, Keys], ModelConfig]
    defaults: Keys = field(default_factory=dict)  # of the keys that every family has


def _llama(config: ModelConfig, keys: Keys) -> ModelConfig:
    return replace(config, mlp_bias=bool(keys.get("mlp_bias")))


def _idefics3(config: ModelConfig, keys: Keys) -> ModelConfig:
    if (text_type := keys.get("model_type", "llama")) != "llama":
        raise StokerError(f"the text model of an Idefics3 must be 'llama', not {text_type!r}")
    return _llama(config, keys)


def _qwen2(config: ModelConfig, _: Keys) -> ModelConfig:
    return replace(config, qkv_bias=True, output_bias=False)


def _qwen3(config: ModelConfig, _: Keys) -> ModelConfig:
    return replace(config, qk_norm=True)


class _Qwen3Moe(Struct):
    num_experts: Size = 128
    num_local_experts: Size | None = None
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: frozenset[int] = frozenset()


def _qwen3_moe(config: ModelConfig, keys: Keys) -> ModelConfig:
    own = msgspec.convert(keys, _Qwen3Moe)
    layers = frozenset(range(own.decoder_sparse_step - 1, config.layers, own.decoder_sparse_step)) - own.mlp_only_layers
    experts = own.num_local_experts or own.num_experts
    mixture = Mixture(
        layers, experts, own.num_experts_per_tok, own.moe_intermediate_size, normalised=own.norm_topk_prob
    )
    return replace(config, qk_norm=True, mixture=mixture)


class _GraniteMoe(Struct):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def _granite_moe(config: ModelConfig, keys: Keys) -> ModelConfig:
    own = msgspec.convert(keys, _GraniteMoe)
    return replace(
        config,
        mixture=Mixture(
            frozenset(range(config.layers)), own.num_local_experts, own.num_experts_per_tok, config.mlp_size
        ),
        softmax_scale=own.attention_multiplier,
        embedding_scale=own.embedding_multiplier,
        residual_scale=own.residual_multiplier,
        logit_scale=1 / own.logits_scaling,
    )


class _DeepSeek(Struct):
    q_lora_rank: Size | None = None
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    first_k_dense_replace: _Count = 3
    moe_layer_freq: int = 1
    n_routed_experts: Size = 256
    n_shared_experts: _Count = 1
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 2048
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    scoring_func: str = "sigmoid"


def _deepseek(config: ModelConfig, keys: Keys) -> ModelConfig:
    own = msgspec.convert(keys, _DeepSeek)
    if own.scoring_func != "sigmoid" or own.moe_layer_freq != 1:
        raise StokerError("scoring_func must be 'sigmoid', and moe_layer_freq 1")
    if own.n_routed_experts % own.n_group or own.qk_rope_head_dim % 2 or (own.kv_lora_rank + own.qk_rope_head_dim) % 4:
        raise StokerError("n_group must divide n_routed_experts, and the latent sizes must be multiples of 4")
    group_size = own.n_routed_experts // own.n_group
    if own.topk_group < own.n_group and (group_size < 2 or own.topk_group * group_size < own.num_experts_per_tok):
        raise StokerError("each of n_group must have two experts, and topk_group of them num_experts_per_tok")
    mixture = Mixture(
        layers=frozenset(range(own.first_k_dense_replace, config.layers)),
        experts=own.n_routed_experts,
        top_k=own.num_experts_per_tok,
        width=own.moe_intermediate_size,
        shared_width=own.n_shared_experts * own.moe_intermediate_size,
        sigmoid=True,
        normalised=own.norm_topk_prob,
        scale=own.routed_scaling_factor,
        groups=own.n_group,
        top_groups=min(own.topk_group, own.n_group),
        biased=True,
    )
    rope = config.rope
    sharpening = 1.0 if rope.rope_type == "default" else rope.magnitude(rope.mscale_all_dim) ** 2
    return replace(
        config,
        kv_heads=config.heads,
        head_dim=own.qk_rope_head_dim,
        softmax_scale=(own.qk_nope_head_dim + own.qk_rope_head_dim) ** -0.5 * sharpening,
        adjacent_rope=own.rope_interleave,
        latent=Latent(own.q_lora_rank, own.kv_lora_rank, own.qk_nope_head_dim, own.qk_rope_head_dim, own.v_head_dim),
        mixture=mixture,
    )


class _Llama4(Struct):
    intermediate_size_mlp: Size = 16384
    num_local_experts: Size = 16
    num_experts_per_tok: Size = 1
    moe_layers: frozenset[int] | None = None
    interleave_moe_layer_step: Size = 1
    no_rope_layers: list[int] = []  # 1 for a layer *with* RoPE
    no_rope_layer_interval: Size = 4
    layer_types: list[str] = []
    attention_chunk_size: Size | None = None
    use_qk_norm: bool = True
    attn_temperature_tuning: bool | int = True
    attn_scale: float = 0.1
    floor_scale: Positive = 8192


def _llama4(config: ModelConfig, keys: Keys) -> ModelConfig:
    own, layers = msgspec.convert(keys, _Llama4), frozenset(range(config.layers))
    if any(0 < len(listed) < config.layers for listed in (own.no_rope_layers, own.layer_types)):
        raise StokerError("no_rope_layers and layer_types must have an entry for each layer")
    rotated = own.no_rope_layers or [(layer + 1) % own.no_rope_layer_interval for layer in range(config.layers)]
    chunked = [kind == "chunked_attention" for kind in own.layer_types] or rotated
    interleaving = Interleaving(
        chunk_tokens=own.attention_chunk_size or 0,
        chunked_layers=frozenset(layer for layer in layers if chunked[layer] and own.attention_chunk_size),
        unrotated_layers=frozenset(layer for layer in layers if not rotated[layer]),
        unit_qk=own.use_qk_norm,
        temperature_scale=own.attn_scale if own.attn_temperature_tuning else 0.0,
        temperature_tokens=own.floor_scale,
    )
    step = own.interleave_moe_layer_step
    mixture = Mixture(
        layers=layers & (frozenset(range(step - 1, config.layers, step)) if own.moe_layers is None else own.moe_layers),
        experts=own.num_local_experts,
        top_k=own.num_experts_per_tok,
        width=config.mlp_size,
        shared_width=config.mlp_size,
        sigmoid=True,
        normalised=False,
        weigh_input=True,
    )
    return replace(
        config, mlp_size=own.intermediate_size_mlp, adjacent_rope=True, interleaving=interleaving, mixture=mixture
    )


_DEEPSEEK = Family(("DeepseekV3ForCausalLM",), _deepseek, {"q_lora_rank": 1536})
_LLAMA4_DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "attention_chunk_size": 8192}

FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), _llama),
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen2),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen3, {"head_dim": 128}),
    "qwen3_moe": Family(("Qwen3MoeForCausalLM",), _qwen3_moe),
    "granitemoe": Family(("GraniteMoeForCausalLM",), _granite_moe),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": replace(
        _DEEPSEEK, architectures=("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration")
    ),
    "llama4_text": Family(("Llama4ForCausalLM",), _llama4, _LLAMA4_DEFAULTS),
    "llama4": Family(("Llama4ForConditionalGeneration", "Llama4ForCausalLM"), _llama4, _LLAMA4_DEFAULTS),
    "idefics3": Family(("Idefics3ForConditionalGeneration",), _idefics3, {"num_attention_heads": 32}),
}
