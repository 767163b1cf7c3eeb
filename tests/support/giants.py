"""The sizes of Kimi K2.5, Llama 4 Scout and DeepSeek-V3, under the keys that their makers use."""

from support.quantised import INT4_EXPERTS

_MLA = {"hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61, "moe_intermediate_size": 2048}
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}

KIMI = {
    "model_type": "kimi_k25",
    "text_config": _MLA
    | {"vocab_size": 163_840, "num_attention_heads": 64, "max_position_embeddings": 262_144, "dtype": "bfloat16"}
    | {"first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1}
    | {"rope_scaling": _YARN | {"factor": 64.0}, "quantization_config": INT4_EXPERTS},
}
DEEPSEEK = (
    _MLA
    | {"model_type": "deepseek_v3", "vocab_size": 129_280, "num_attention_heads": 128}
    | {"max_position_embeddings": 163_840, "rope_scaling": _YARN | {"factor": 40}}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
)
SCOUT = {
    "model_type": "llama4",
    "text_config": {"vocab_size": 202_048, "hidden_size": 5120, "intermediate_size": 8192, "num_hidden_layers": 48}
    | {"num_attention_heads": 40, "num_key_value_heads": 8, "max_position_embeddings": 10_485_760},
}
