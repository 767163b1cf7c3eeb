"""A tiny checkpoint of every family and storage, each with a plain one that `transformers` takes for the same."""

import shutil

from support.checkpoints import wrap_as_published, write_tiny_checkpoint
from support.quantised import write_quantised

_KIMI = ("kimi_k25", "KimiK25ForConditionalGeneration", "kimi_k2")
_SCOUT = ("llama4", "Llama4ForConditionalGeneration", "llama4_text")
_FLAT_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 1.0, "original_max_position_embeddings": 64}
_SCOUT_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 16.0} | _FLAT_ROPE

# The family, its settings, a quantisation and a wrapping.
_VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}, None, None),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, None, None),
    "qwen3": ("qwen3", {}, None, None),
    "qwen3-moe": ("qwen3_moe", {}, None, None),
    "granite": ("granitemoe", {}, None, None),
    "deepseek": ("deepseek_v3", {"attention_bias": True}, None, None),
    "deepseek-lite": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
        None,
        None,
    ),
    "deepseek-fp8": ("deepseek_v3", {}, "fp8 blocks", None),
    "kimi-int4": ("deepseek_v3", {"n_group": 1, "topk_group": 1}, "int4", _KIMI),
    "llama4": ("llama4_text", {"attention_chunk_size": 8, "num_experts_per_tok": 2}, None, None),
    "scout": ("llama4_text", {"rope_parameters": _SCOUT_ROPE, "interleave_moe_layer_step": 1}, None, _SCOUT),
    "qwen3-moe-fp8-channels": ("qwen3_moe", {}, "fp8 channels", None),
    "qwen3-moe-fp8-tensors": ("qwen3_moe", {}, "fp8 tensors", None),
}
NAMES = list(_VARIANTS)
WITH_EXPERTS = NAMES[3:]


def write_variant(root, name):
    """Returns the folder to serve, and the reference's."""
    family, settings, scheme, wrapping = _VARIANTS[name]
    served, reference = root / name, root / f"{name}-reference"
    if not served.exists():
        write_tiny_checkpoint(reference, family, dtype="float32" if scheme else "bfloat16", **settings)
        if scheme:
            write_quantised(reference, served, scheme)
        else:
            shutil.copytree(reference, served)
        if wrapping:
            wrap_as_published(served, *wrapping)
    return served, reference
