"""Small checkpoints with random weights, written by `transformers`."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY_VOCAB_SIZE = 264
END_OF_TURN = 256
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant:"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
YARN_WITH_MSCALE = {
    "rope_type": "yarn",
    "rope_theta": 5e4,
    "factor": 64.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 0.8,
}
_OWN_SETTINGS = {
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "vocab_size": TINY_VOCAB_SIZE + 1,
        "tie_word_embeddings": True,
        "num_local_experts": 6,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.5,
    },
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,  # from 32 rows on, a sequence's keys and values are expanded
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "rope_parameters": YARN_WITH_MSCALE,
    },
    "llama4_text": {
        "num_hidden_layers": 5,
        "head_dim": 16,
        "intermediate_size": 64,
        "intermediate_size_mlp": 136,
        "interleave_moe_layer_step": 2,
        "num_local_experts": 4,
        "attention_chunk_size": 32,
        "floor_scale": 4,
    },
}


def write_tiny_checkpoint(folder, family="llama", *, dtype="bfloat16", seed=0, shard_size="1GB", **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": TINY_VOCAB_SIZE,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": END_OF_TURN,
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **settings | _OWN_SETTINGS.get(family, {}) | overrides)
    )
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            # They start as ones and zeros, so a loader that dropped them would pass.
            if "norm" in name or name.endswith("bias"):
                parameter += 0.3 * torch.randn_like(parameter)
            if name.endswith(("router.weight", "gate.weight", "router.layer.weight")):
                parameter.normal_(std=0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    write_byte_tokenizer(folder)
    return folder


def write_byte_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def edit_config(folder, remove=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(config | changes))


def edit_tensors(folder, change):
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})


def wrap_as_published(folder, model_type, architecture, text_type):
    """As Kimi K2.5 and Llama 4 are published: inside a model that takes images, and with the older config keys."""
    text = json.loads((folder / "config.json").read_text()) | {"model_type": text_type}
    rope = text.pop("rope_parameters")
    text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    text["torch_dtype"] = text.pop("dtype")
    for derived in ("head_dim",) if text_type == "kimi_k2" else ("layer_types", "no_rope_layers", "moe_layers"):
        del text[derived]
    config = {"architectures": [architecture], "model_type": model_type, "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    edit_tensors(
        folder,
        lambda tensors: (
            {f"language_model.{name}": tensor for name, tensor in tensors.items()}
            | {"vision_tower.unused.weight": tensors["model.norm.weight"].clone()}
        ),
    )
