"""Stoker and llama.cpp turn about on this CPU: the same 16-bit weights and KV, threads and prompts.

Each runs in a process of its own, as a library. For each case, llama.cpp first tries all of its settings, and then
competes with the fastest. Its products round their inputs to 16 bits; Stoker's do only as `cpu_bf16`, which competes
too where the processor has it. Greedy tokens are checked against `transformers` in float32.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as a worker does
sys.path.extend(str(Path(__file__).parents[1] / folder) for folder in (".peers", "tests"))

import psutil
from tokenizers import Tokenizer

from ceilings import Ceilings
from live_fleet import SMALL_MODEL, spread
from stoker_core.checkpoint.source import open_checkpoint
from stoker_kernels.cpu.build import load_library

MODELS = (SMALL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct")
MARK = 1.2
CHECKED_TOKENS = 24
_SETTLE_S = 0.1  # for the other side's threads to stop spinning
_TEXT = Path(__file__).parent.parent / "docs"


@dataclass(frozen=True)
class Case:
    streams: int
    context_tokens: int
    steps: int  # 0 for the prompt itself

    def tokens_per_s(self, engine: Any, text: list[int], steps: int | None = None) -> float:
        time.sleep(_SETTLE_S)
        if not self.steps:
            return self.context_tokens / engine.prefill_s(text[: self.context_tokens])
        steps = steps or self.steps
        return self.streams * steps / engine.decode(text[-self.streams :], steps)[0]

    def prepare(self, engine: Any, text: list[int]) -> None:
        if self.steps:
            engine.hold(text[: self.context_tokens], self.streams)

    def limit(self, ceilings: Ceilings, config: Any) -> float:
        if not self.steps:
            return ceilings.tokens_per_s(config, 1, self.context_tokens, self.context_tokens / 2)
        return ceilings.tokens_per_s(config, self.streams, 1, self.context_tokens + self.steps / 2)


CASES = {
    "prefill": Case(1, 512, 0),
    "decode-1": Case(1, 128, 48),
    "decode-16": Case(16, 128, 12),
    "decode-16-long": Case(16, 4000, 4),
}


def _stoker(*arguments: Any, **settings: Any) -> Any:
    from in_process import InProcess

    return InProcess(*arguments, **settings)


def _llama(*arguments: Any) -> Any:
    from llama_peer import LlamaPeer

    return LlamaPeer(*arguments)


class Apart(BaseManager):
    """A process for one engine."""


Apart.register("stoker", _stoker)
Apart.register("llama", _llama)


def apart(processes: ExitStack) -> Any:
    return processes.enter_context(Apart(ctx=get_context("spawn")))


def reference_tokens(folder: Path, prompt: list[int]) -> list[int]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    made = model.generate(torch.tensor([prompt]), max_new_tokens=CHECKED_TOKENS, do_sample=False, eos_token_id=None)
    return made[0, len(prompt) :].tolist()


def agreeing_tokens(engine: Any, prompt: list[int], expected: list[int]) -> int:
    engine.hold(prompt[:-1], 1)
    [made] = engine.decode(prompt[-1:], len(expected) - 1)[1]
    return next((index for index, token_id in enumerate(expected) if made[index] != token_id), len(expected))


def compare(model: str, arguments: argparse.Namespace, ceilings: Ceilings, scratch: Path) -> bool:
    from llama_peer import Settings
    from support.gguf_files import write_gguf

    checkpoint = open_checkpoint(model)
    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    text = tokenizer.encode("".join(each.read_text() for each in sorted(_TEXT.glob("*.md")))).ids[:4096]
    for weights in ("F16", "BF16"):
        write_gguf(checkpoint.folder, weights, scratch / weights)
    candidates = [Settings(weights, flash) for weights in ("F16", "BF16") for flash in (False, True)]
    cases = {name: CASES[name] for name in arguments.cases}
    streams, context = max(c.streams for c in cases.values()), 96 + max(c.context_tokens for c in cases.values())
    with ExitStack() as processes:
        settings = {"device": "cpu", "threads": arguments.threads, "kv_dtype": arguments.kv_dtype}
        pool_bytes = checkpoint.config.kv_format("", arguments.kv_dtype, 16).pool_bytes((streams + 2) * context // 16)
        expected = reference_tokens(checkpoint.folder, prompt := text[:65])
        print(model)
        ours, met, peer_is_known = {}, [], False
        for kernels in ("cpu", "cpu_bf16") if load_library().stoker_has_pairs() else ("cpu",):
            ours[kernels] = apart(processes).stoker(model, kv_device_bytes=pool_bytes, kernels=kernels, **settings)
        for engine in ours.values():
            agreed = agreeing_tokens(engine, prompt, expected)
            print(f"  {engine.features()}; the first {agreed} of {CHECKED_TOKENS} greedy tokens are the reference's")
            met.append(agreed == CHECKED_TOKENS)
        for name, case in cases.items():
            with ExitStack() as peers:
                speeds = {}
                for each in candidates:
                    size = (case.streams, case.context_tokens + 96)
                    peer = apart(peers).llama(scratch / each.weights, each, arguments.threads, *size)
                    if not peer_is_known:
                        agreed, peer_is_known = agreeing_tokens(peer, prompt, expected), True
                        print(f"  peer: {peer.features()}; {agreed} of {CHECKED_TOKENS} tokens are the reference's")
                    case.prepare(peer, text)
                    speeds[each] = (max(case.tokens_per_s(peer, text, case.steps // 2) for _ in range(2)), peer)
                best = max(speeds, key=lambda each: speeds[each][0])
                for engine in ours.values():
                    case.prepare(engine, text)
                    case.tokens_per_s(engine, text)
                engines = [speeds[best][1], *ours.values()]
                rounds = [[case.tokens_per_s(engine, text) for engine in engines] for _ in range(arguments.rounds)]
            if case.streams > 1:  # the kind of weights has no bearing on attention, and a long prompt takes minutes
                candidates = [each for each in candidates if each.weights == best.weights]
            (theirs, *every_mine), limit = zip(*rounds, strict=True), case.limit(ceilings, checkpoint.config)
            print(f"  {name}: llama.cpp {spread(theirs, 1)} tokens/s ({best}); the limit in float32 is {limit:.0f}")
            ratios = [[a / b for a, b in zip(mine, theirs, strict=True)] for mine in every_mine]
            for kernels, mine, own_ratios in zip(ours, every_mine, ratios, strict=True):
                print(f"    {kernels}: {spread(mine, 1)} tokens/s, ratio {spread(own_ratios, 2)}", flush=True)
            met.append(max(map(statistics.median, ratios)) >= MARK)
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--kv-dtype", choices=("float16", "float32"), default="float16", help="Stoker's")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    try:
        import llama_peer  # noqa: F401
    except ImportError as error:
        sys.exit(f"llama.cpp is missing ({error}): run `make peers`")
    ceilings = Ceilings.measure(arguments.threads)
    print(f"{arguments.threads} threads: {ceilings}. Median (range) of {arguments.rounds} rounds; the mark is {MARK}.")
    with tempfile.TemporaryDirectory() as scratch:
        met = [compare(model, arguments, ceilings, Path(scratch)) for model in arguments.models]
    print("every mark is met" if all(met) else "a mark was missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
