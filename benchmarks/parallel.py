"""Layouts on this CPU, through the gateway: a pipeline's gain, a very long prompt, and loading. Linux only."""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""

import psutil
import torch

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet, peak_resident_bytes, spread
from random_models import write_random_model
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.parallel.footprint import Setup, footprint
from stoker_core.parallel.layout import Layout

PIPELINE_FLOOR = 1.6
STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 64, 8, 64
LONG_PROMPT_TOKENS = 256 * 1024
LOADING_LIMIT = 1.2  # times a rank's weights, beyond the runtime
EXPERT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MIB = 2**20
_TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 300_000}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 1}
_LATENT = {"num_hidden_layers": 1, "q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8}
_LATENT |= {"v_head_dim": 16}
_CHUNKED = {"num_hidden_layers": 4, "head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 64}
LONG_MODELS = {"latent": ("deepseek_v3", _TINY | _LATENT), "chunked": ("llama4_text", _TINY | _CHUNKED)}


def rank_pids(fleet: LiveFleet) -> list[int]:
    (worker,) = fleet.status()["workers"]
    return [rank["pid"] for rank in worker["ranks"]] or [worker["pid"]]


def pipeline(rounds: int) -> bool:
    """Three fleets take turns. Two replicas need no link between them, and so show what a second core can give.

    The one-core worker's gateway and clients have the other core; those of the other fleets must share their two.
    """
    cores, chance = sorted(os.sched_getaffinity(0))[:2], random.Random(0)
    with ExitStack() as stack:

        def start(*flags: str) -> LiveFleet:
            return stack.enter_context(live_fleet(SMALL_MODEL, "--max-wait", "600", *flags))

        os.sched_setaffinity(0, cores[:1])  # a worker takes as many threads as it has cores
        single = start("--mixed", "1")
        os.sched_setaffinity(0, cores)
        (worker_pid,) = rank_pids(single)
        for process in psutil.Process(single.pid).children(recursive=True):
            for thread in process.threads() if process.pid != worker_pid else ():
                os.sched_setaffinity(thread.id, cores)
        fleets = {"one core": single, "two replicas": start("--mixed", "2"), "PP2": start("--mixed", "1", "--pp", "2")}
        rates: dict[str, list[float]] = {name: [] for name in fleets}
        for _ in range(rounds):
            prompts = [chance.choices(range(100, 49_000), k=PROMPT_TOKENS) for _ in range(STREAMS)]
            for name, fleet in fleets.items():
                rates[name].append(fleet.tokens_per_s(prompts, OUTPUT_TOKENS))
        idle = fleets["PP2"].status()["workers"][0]["stage_idle_shares"]
    ratios = {name: [a / b for a, b in zip(own, rates["one core"], strict=True)] for name, own in rates.items()}
    for name, own in rates.items():
        print(f"  {name}: {spread(own)} tokens/s, ratio {spread(ratios[name], 2)}")
    print(f"  PP2's floor is {PIPELINE_FLOOR}; at the end its stages were idle for shares of {idle}")
    return statistics.median(ratios["PP2"]) >= PIPELINE_FLOOR


def long_prompt(_: int) -> bool:
    """Each rank's growth from ready to its peak, beside its planned KV pool and activations."""
    met, layout = True, Layout(tp=2)
    for name, (family, config) in LONG_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_random_model(Path(folder), family, config, torch.device("cpu"))
            checkpoint = open_checkpoint(folder)
            plan = footprint(Setup(checkpoint.config, checkpoint.tensors, "cpu", step_tokens=2048), layout, 0)
            blocks = plan.kv_format.blocks_for(LONG_PROMPT_TOKENS) + 1
            pool = ("--kv-device", str(plan.kv_format.pool_bytes(blocks)), "--kv-host", "0")
            with live_fleet(folder, "--mixed", "1", "--tp", "2", "--step-tokens", "2048", *pool) as fleet:
                pids, started_s = rank_pids(fleet), time.perf_counter()
                ready = [psutil.Process(pid).memory_info().rss for pid in pids]
                fleet.stream(random.Random(0).choices(range(256), k=LONG_PROMPT_TOKENS), 4)
                grown = [peak_resident_bytes(pid) - before for pid, before in zip(pids, ready, strict=True)]
                print(f"  {name}, {layout}: {LONG_PROMPT_TOKENS:,} tokens in {time.perf_counter() - started_s:.0f} s")
        for number, (rank, growth) in enumerate(zip(plan.ranks, grown, strict=True)):
            kv_bytes, overhead = rank.kv.format.pool_bytes(blocks), sum(rank.overhead.values())
            print(
                f"    rank {number} grew {growth / MIB:.0f} MiB, {growth / (kv_bytes + overhead):.2f} of the planned "
                f"{kv_bytes / MIB:.0f} MiB of KV and {overhead / MIB:.0f} MiB of overhead"
            )
            met &= growth <= kv_bytes + overhead
    return met


def loading(_: int) -> bool:
    """Each rank's peak less the runtime, which is what a rank of a tiny model takes."""
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), *LONG_MODELS["chunked"], torch.device("cpu"))
        with live_fleet(folder, "--mixed", "1", "--tp", "2") as fleet:
            runtimes = list(map(peak_resident_bytes, rank_pids(fleet)))
    whole_bytes, met = sum(each.size_bytes for each in open_checkpoint(EXPERT_MODEL).tensors.values()), True
    for flag in ("--tp", "--pp", "--ep"):
        with live_fleet(EXPERT_MODEL, "--mixed", "1", flag, "2") as fleet:
            ranks = fleet.status()["workers"][0]["ranks"]
            peaks = [peak_resident_bytes(rank["pid"]) - runtime for rank, runtime in zip(ranks, runtimes, strict=True)]
        over_own = [peak / rank["weight_bytes"] for peak, rank in zip(peaks, ranks, strict=True)]
        print(f"  {flag} 2: {max(over_own):.2f} of a rank's own weights, {max(peaks) / whole_bytes:.2f} of all")
        met &= max(over_own) < LOADING_LIMIT
    return met


def main() -> int:
    parts = {"pipeline": pipeline, "long-prompt": long_prompt, "loading": loading}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    met = []
    for name in [arguments.only] if arguments.only else parts:
        print(name, flush=True)
        met.append(parts[name](arguments.rounds))
    print("every mark is met" if all(met) else "a mark was missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
