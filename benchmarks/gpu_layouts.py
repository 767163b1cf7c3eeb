"""A model with latent attention and experts, on one GPU and under each kind of layout: checked, then timed."""

import random
import tempfile
from pathlib import Path

import torch

from live_fleet import live_fleet
from random_models import shortfall, write_random_model

# In float32, since in 16 bits a near-tie may go to another expert, after which nothing is alike.
LOGIT_MARGIN = 5e-3
LAYOUTS = {"one rank": (), "TP2": ("--tp", "2"), "PP2": ("--pp", "2"), "EP2": ("--ep", "2")}
_SHARED = {"n_routed_experts": 16, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 4, "first_k_dense_replace": 1}
_SHARED |= {"max_position_embeddings": 4096, "num_attention_heads": 16, "num_key_value_heads": 16}
_FULL = {"vocab_size": 32_000, "hidden_size": 1024, "intermediate_size": 4096, "moe_intermediate_size": 512}
_SMALL = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
_SMALL |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}


def run(device: torch.device, *, small: bool) -> bool:
    """With `small`, one layout on the CPU."""
    config = _SHARED | (_SMALL | {"num_hidden_layers": 2} if small else _FULL | {"num_hidden_layers": 8})
    names = ["EP2"] if small else list(LAYOUTS)[: None if torch.cuda.device_count() > 1 else 1]
    if names == ["one rank"]:
        print("skip TP, PP and EP over NCCL: they need two GPUs")
    chance, passed, rates = random.Random(0), True, {}
    streams, tokens = (4, 8) if small else (64, 64)
    with tempfile.TemporaryDirectory() as folder:
        reference = write_random_model(Path(folder), "deepseek_v3", config, device, torch.float32)
        prompts = [chance.choices(range(512), k=length) for length in (1, 17, 400, *[64] * streams)]
        for name in names:
            with live_fleet(folder, "--mixed", "1", "--kv-device", "2GiB", *LAYOUTS[name]) as fleet:
                worst = max(shortfall(reference, prompt, fleet.stream(prompt, tokens).text) for prompt in prompts[:3])
                rates[name], (worker,) = fleet.tokens_per_s(prompts[3:], tokens), fleet.status()["workers"]
            holds = worst <= LOGIT_MARGIN and worker["device"].startswith(device.type)
            print(
                f"{'ok  ' if holds else 'FAIL'} {name} on {worker['device']}: worst token {worst:.4f} below the top; "
                f"{rates[name]:.0f} tokens/s, {rates[name] / rates[names[0]]:.2f} times {names[0]}"
            )
            passed &= holds
    return passed
