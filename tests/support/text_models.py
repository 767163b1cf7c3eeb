"""The text files of two models: SmolLM2's byte-level BPE, and a small sentencepiece-style one built here."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, normalizers, processors

TEXT_FILE_NAMES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "config.json",
]


@cache
def smollm_files():
    paths = {name: hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in TEXT_FILE_NAMES}
    return {name: Path(path).read_text(encoding="utf-8") for name, path in paths.items()}


def sentencepiece_tokenizer():
    """Laid out like Llama 2's: three special tokens, the 256 bytes, then pieces."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "c"), ("a", "t"), ("▁c", "at"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcehté"]
    pieces += [left + right for left, right in merges]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def sentencepiece_files(**tokenizer_config):
    config = {"bos_token": "<s>", "eos_token": "</s>", **tokenizer_config}
    return {"tokenizer.json": sentencepiece_tokenizer().to_str(), "tokenizer_config.json": json.dumps(config)}
