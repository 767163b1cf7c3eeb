"""Start-up time, idle cost and single-stream speed on this machine's CPU, beside `transformers` in float32.

Stoker is timed from outside, through the gateway. The two take turns, on the same prompts and number of threads.
"""

import argparse
import os
import random
import statistics
import sys
import time

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import psutil
import torch
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedModel

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet, spread
from stoker_core.checkpoint.source import open_checkpoint

PROMPT_TOKENS = 256
OUTPUT_TOKENS = 96
IDLE_S = 10
READY_LIMIT_S = 20
DECODE_RATIO_FLOOR = 2
FLEETS = {"1 prefill + 1 decode": ("--prefill", "1", "--decode", "1"), "1 mixed": ("--mixed", "1")}


@torch.inference_mode()
def peer_speeds(model: PreTrainedModel, prompt: list[int]) -> tuple[float, float]:
    """Prefill and decode tokens/s of a bare loop, which is a little faster than `generate`."""
    started_s = time.perf_counter()
    cache = DynamicCache(config=model.config)
    step = model(torch.tensor([prompt]), cache=cache, logits_to_keep=1)
    first_s = time.perf_counter()
    for _ in range(OUTPUT_TOKENS - 1):
        step = model(step.logits[:, -1:].argmax(-1), cache=cache)
    assert cache.get_seq_length() == len(prompt) + OUTPUT_TOKENS - 1
    return len(prompt) / (first_s - started_s), (OUTPUT_TOKENS - 1) / (time.perf_counter() - first_s)


def idle_percent(fleet: LiveFleet) -> dict[str, float]:
    """The busiest process of each kind, in percent of one core."""
    status = fleet.status()
    groups = {kind: [psutil.Process(each["pid"]) for each in status[kind]] for kind in ("workers", "gateways", "nodes")}
    for process in (process for group in groups.values() for process in group):
        process.cpu_percent()
    time.sleep(IDLE_S)
    return {kind: max(process.cpu_percent() for process in group) for kind, group in groups.items()}


def measure(source: str, flags: tuple[str, ...], peer: PreTrainedModel, rounds: int) -> bool:
    chance = random.Random(0)
    with live_fleet(source, *flags) as fleet:
        decoder = fleet.status()["workers"][-1]
        torch.set_num_threads(decoder["threads"])
        ours, theirs = [], []
        for _ in range(1 + rounds):  # the first warms both up
            prompt = chance.choices(range(100, peer.config.vocab_size), k=PROMPT_TOKENS)
            stream = fleet.stream(prompt, OUTPUT_TOKENS)
            ours.append((PROMPT_TOKENS / stream.ttft_s, stream.decode_tokens_per_s))
            theirs.append(peer_speeds(peer, prompt))
        idle = idle_percent(fleet)

    print(f"  {decoder['kernels']} kernels, {decoder['threads']} thread(s) a worker")
    print(f"  ready in {fleet.ready_s:.1f} s (limit {READY_LIMIT_S})")
    ratios = {}
    for index, phase in enumerate(("prefill", "decode")):
        mine, peers = [each[index] for each in ours[1:]], [each[index] for each in theirs[1:]]
        ratios[phase] = [a / b for a, b in zip(mine, peers, strict=True)]
        print(f"  {phase} tokens/s: {spread(mine)}, transformers {spread(peers)}, ratio {spread(ratios[phase], 2)}")
    print("  idle, % of a core: " + ", ".join(f"{kind} {percent:.1f}" for kind, percent in idle.items()))
    return fleet.ready_s < READY_LIMIT_S and statistics.median(ratios["decode"]) >= DECODE_RATIO_FLOOR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    peer = AutoModelForCausalLM.from_pretrained(open_checkpoint(arguments.model).folder, dtype=torch.float32).eval()
    met = []
    for name, flags in FLEETS.items():
        print(f"{name}: median (range) of {arguments.rounds} rounds", flush=True)
        met.append(measure(arguments.model, flags, peer, arguments.rounds))
    print("every mark is met" if all(met) else "a mark was missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
