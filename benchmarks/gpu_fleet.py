"""A whole prefill-to-decode run on random weights: checked against `transformers` in float32, then timed."""

import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedModel

from live_fleet import LiveFleet, live_fleet
from random_models import shortfall, write_random_model

# How far below the reference's top logit a token may be. bfloat16 activations cost a few hundredths; a token chosen
# from wrong KV falls short by whole units.
LOGIT_MARGIN = {"cuda": 0.2, "cpu": 1e-3}
_CHECKED_TOKENS = 32
_TIMED_TOKENS = 128


@dataclass(frozen=True)
class Scale:
    name: str
    config: dict[str, int]
    long_prompt_tokens: int
    streams: int
    reference_bytes: int  # float32 attention holds a few [heads, tokens, tokens] matrices


def llama_shape(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


FULL = Scale("Llama 3.2 1B's shape", llama_shape(128_256, 2048, 8192, 16, 32, 8), 8_500, 64, 32 * 2**30)
SMALL = Scale("a tiny shape", llama_shape(512, 128, 256, 2, 4, 2), 600, 4, 0)


def run(device: torch.device, *, small: bool) -> bool:
    scale = SMALL if small else FULL
    with tempfile.TemporaryDirectory() as folder:
        config = scale.config | {"max_position_embeddings": 16_384}
        reference = write_random_model(Path(folder), "llama", config, device).float()
        # The workers size their pools from free memory, so what the reference will need is taken while they start.
        ballast = torch.empty(scale.reference_bytes, dtype=torch.uint8, device=device)
        with live_fleet(folder, "--prefill", "1", "--decode", "1") as fleet:
            del ballast
            worker = fleet.status()["workers"][0]
            pool_gib = worker["kv"]["tiers"]["device"]["capacity_bytes"] / 2**30
            print(f"{scale.name} on {worker['device']} with {worker['kernels']} kernels, over {worker['transport']}")
            print(f"ready in {fleet.ready_s:.1f} s, with {pool_gib:.1f} GiB of KV a worker")
            passed = _check(fleet, reference, scale) and worker["device"].startswith(device.type)
            _time(fleet, reference.to(torch.bfloat16) if device.type == "cuda" else reference, scale)
    return passed


@torch.inference_mode()
def _check(fleet: LiveFleet, reference: PreTrainedModel, scale: Scale) -> bool:
    chance = random.Random(0)
    lengths = (1, 15, 16, 17, 100, 333, scale.long_prompt_tokens)
    prompts = [chance.choices(range(reference.config.vocab_size), k=length) for length in lengths]
    with ThreadPoolExecutor(len(prompts)) as pool:
        cold, warm = (list(pool.map(lambda prompt: fleet.stream(prompt, _CHECKED_TOKENS), prompts)) for _ in range(2))
    worst = max(shortfall(reference, prompt, each.text) for prompt, each in zip(prompts * 2, cold + warm, strict=True))

    margin, decode = LOGIT_MARGIN[reference.device.type], fleet.status()["workers"][1]
    checks = {
        f"every token is within {margin} of the reference's top logit (worst {worst:.4f})": worst <= margin,
        "the second round hit the cache": cold[-1].cached_tokens == 0 < warm[-1].cached_tokens,
        "the decode worker computed no prompt token": decode["prefilled_tokens"] == 0 < decode["kv"]["received_bytes"],
    }
    for claim, holds in checks.items():
        print(f"{'ok  ' if holds else 'FAIL'} {claim}")
    return all(checks.values())


def _time(fleet: LiveFleet, peer: PreTrainedModel, scale: Scale) -> None:
    chance = random.Random(1)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [chance.choices(range(peer.config.vocab_size), k=length) for _ in range(count)]

    long_prompts = prompts(3, scale.long_prompt_tokens // 2)
    ttft_s = statistics.median(fleet.stream(prompt, 2).ttft_s for prompt in long_prompts)
    peer_ttft_s = statistics.median(_peer_seconds(peer, [prompt], 1) for prompt in long_prompts)
    print(f"TTFT at {len(long_prompts[0])} tokens: {ttft_s * 1000:.1f} ms, transformers {peer_ttft_s * 1000:.1f} ms")
    for streams in (1, scale.streams):
        batch = prompts(streams, 128)
        ours = fleet.tokens_per_s(batch, _TIMED_TOKENS)
        theirs = streams * _TIMED_TOKENS / _peer_seconds(peer, batch, _TIMED_TOKENS)
        print(f"{streams} stream(s): {ours:.0f} tokens/s, transformers {theirs:.0f}, ratio {ours / theirs:.2f}")


@torch.inference_mode()
def _peer_seconds(peer: PreTrainedModel, prompts: list[list[int]], tokens: int) -> float:
    started_s = time.perf_counter()
    inputs = torch.tensor(prompts, device=peer.device)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    peer.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, pad_token_id=0, **lengths).cpu()
    return time.perf_counter() - started_s
