"""Checkpoints with random weights, written by `transformers`."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel


def write_random_model(
    folder: Path, family: str, config: dict[str, object], device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> PreTrainedModel:
    """Each token's text is its id, so that the API's output can be checked."""
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **config), dtype=dtype).eval()
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({f"{token_id},": token_id for token_id in range(model.config.vocab_size)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return model


@torch.inference_mode()
def shortfall(reference: PreTrainedModel, prompt: list[int], text: str) -> float:
    """How far the worst token of an answer is below the reference's top logit."""
    output = [int(token_id) for token_id in text.split(",")[:-1]]
    inputs = torch.tensor([prompt + output[:-1]], device=reference.device)
    logits = reference(inputs, logits_to_keep=len(output), use_cache=False).logits[0]
    return float((logits.max(dim=1).values - logits[range(len(output)), output]).max())
