"""A dense Llama checkpoint in llama.cpp's format."""

import json

import gguf
import numpy as np
import safetensors


def write_gguf(folder, weights, path, with_text=False, first_layers=None):
    """`weights` is a type such as "F16" or "Q8_0". Without text it has no tokenizer, and takes only token ids."""
    config, kind = json.loads((folder / "config.json").read_text()), gguf.GGMLQuantizationType[weights]
    heads, kv_heads, layers = (
        config[f"num_{each}"] for each in ("attention_heads", "key_value_heads", "hidden_layers")
    )
    layers = first_layers or layers
    writer = gguf.GGUFWriter(path, "llama")
    if with_text:
        _add_text(writer, folder, config)
    else:
        writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, values in _tensors(folder):
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring dimensions together, not those half a head apart.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        own_name = names.get_name(name, try_suffixes=(".weight",))
        if name.startswith("model.layers.") and int(name.split(".")[2]) >= layers:
            continue
        if values.ndim == 1:
            writer.add_tensor(own_name, values)
        else:
            writer.add_tensor(own_name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _tensors(folder):
    """In float32. NumPy cannot load bfloat16, and torch takes seconds to import."""
    for shard in sorted(folder.glob("*.safetensors")):
        for name, stored in sorted(safetensors.deserialize(shard.read_bytes())):
            rows = np.frombuffer(stored["data"], np.uint8).reshape(*stored["shape"][:-1], -1)
            yield name, gguf.dequantize(rows, gguf.GGMLQuantizationType[stored["dtype"]])


def _add_text(writer, folder, config):
    """A byte-level BPE that splits words as SmolLM2's does."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    pieces = {token_id: (piece, gguf.TokenType.NORMAL) for piece, token_id in tokenizer["model"]["vocab"].items()}
    pieces |= {added["id"]: (added["content"], gguf.TokenType.CONTROL) for added in tokenizer["added_tokens"]}
    every = [pieces.get(index, (f"[PAD{index}]", gguf.TokenType.UNUSED)) for index in range(config["vocab_size"])]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([piece for piece, _ in every])
    writer.add_token_types([kind for _, kind in every])
    writer.add_token_merges(merges or ["<no> <merge>"])  # llama.cpp insists on one
    writer.add_bos_token_id(config.get("bos_token_id") or config["eos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])
