"""One worker with random weights of Llama 8B's shape, against its marks and its peers. They take the GPU in turn."""

import gc
import math
import random
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM

from gpu_fleet import llama_shape
from gpu_marks import memory_bytes_per_s, report
from live_fleet import LiveFleet, cpu_s, live_fleet
from loading import evict
from random_models import write_random_model

ONE_STREAM_SHARE = 0.75
OVER_PEERS = 1.2
# Infire's, on an H100 NVL and ShareGPT. Its 40.91 requests a second make 421 tokens each, so prompts count too.
INFIRE_TOKENS_PER_S, INFIRE_CORES, INFIRE_START_S = 17_224, 0.25, 4.0
_PEER_START_S = 240
_PROMPT_TOKENS = 128


@dataclass(frozen=True)
class Scale:
    config: dict[str, int]
    streams: int
    requests: int
    mean_tokens: int  # of a prompt, and of an answer


FULL = Scale(llama_shape(128_256, 4096, 14_336, 32, 32, 8), 200, 1000, 210)
SMALL = Scale(llama_shape(512, 64, 128, 2, 4, 2), 4, 12, 12)


@dataclass(frozen=True)
class Speeds:
    one_stream: float  # tokens of output a second
    total: float  # of prompts and output, under load
    cores: float


def run(device: torch.device, *, small: bool) -> None:
    scale = SMALL if small else FULL
    with tempfile.TemporaryDirectory() as scratch:
        folder, state = Path(scratch) / "model", f"{scratch}/state"
        step_bytes = _write_model(folder, scale, device)
        limit = memory_bytes_per_s(device) / step_bytes
        _free_memory()
        with live_fleet(str(folder), "--mixed", "1", state=state) as fleet:
            ours = _measure(fleet, scale)
        share = ours.one_stream / limit
        report(
            share >= ONE_STREAM_SHARE, f"1 stream: {ours.one_stream:.0f} tokens/s, {share:.0%} of the memory's limit"
        )
        load = f"{scale.streams} streams"
        report(ours.total >= INFIRE_TOKENS_PER_S, f"{load}: {ours.total:.0f} tokens/s; Infire {INFIRE_TOKENS_PER_S}")
        report(ours.cores <= INFIRE_CORES, f"{load}: {ours.cores:.0%} of a core in all; Infire {INFIRE_CORES:.0%}")

        evict(list(Path(scratch).rglob("*.safetensors")))  # this second start finds its kernels compiled
        with live_fleet(str(folder), "--mixed", "1", state=state) as fleet:
            start_s = fleet.ready_s + fleet.stream([1] * 16, 1).ttft_s
            phases = ", ".join(f"{name} {s:.1f}" for name, s in fleet.status()["workers"][0]["start_phases_s"].items())
        report(start_s < INFIRE_START_S, f"disk to first token: {start_s:.1f} s ({phases}); Infire {INFIRE_START_S:g}")

        _compare("1 stream", ours.one_stream, "transformers", _static_cache_rate(folder, scale, device))
        _free_memory()
        if small or not shutil.which("vllm"):
            print("skip vLLM: it needs a GPU, and its command on the PATH")
            return
        with _vllm(folder) as peer:
            theirs = _measure(peer, scale)
        _compare("1 stream", ours.one_stream, "vLLM", theirs.one_stream)
        _compare(load, ours.total, f"vLLM, at {theirs.cores:.0%} of a core", theirs.total)


def _write_model(folder: Path, scale: Scale, device: torch.device) -> int:
    """Gives the bytes of weights that one token reads."""
    model = write_random_model(folder, "llama", scale.config | {"max_position_embeddings": 8192}, device)
    return sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _compare(load: str, ours: float, peer: str, theirs: float) -> None:
    report(ours >= OVER_PEERS * theirs, f"{load}: {ours / theirs:.2f} times the {theirs:.0f} tokens/s of {peer}")


def _decode_rate(generate: Callable[[int], object], scale: Scale) -> float:
    """From the times of a long and a short answer, so that the prompt and the transport drop out."""

    def seconds(tokens: int) -> float:
        began_s = time.perf_counter()
        generate(tokens)
        return time.perf_counter() - began_s

    _, *rounds = [seconds(8 + 2 * scale.mean_tokens) - seconds(8) for _ in range(4)]  # the first compiles or captures
    return 2 * scale.mean_tokens / statistics.median(rounds)


def _measure(server: LiveFleet, scale: Scale) -> Speeds:
    chance, vocabulary = random.Random(0), range(scale.config["vocab_size"])

    def length() -> int:
        return min(max(4, round(chance.lognormvariate(math.log(scale.mean_tokens) - 0.5, 1))), 10 * scale.mean_tokens)

    def load(count: int) -> float:
        requests = [(chance.choices(vocabulary, k=length()), length()) for _ in range(count)]
        with ThreadPoolExecutor(scale.streams) as pool:
            return sum(pool.map(lambda each: len(each[0]) + server.stream(*each).tokens, requests))

    one_stream = _decode_rate(lambda tokens: server.stream(chance.choices(vocabulary, k=_PROMPT_TOKENS), tokens), scale)
    load(scale.streams)
    processes = [root := psutil.Process(server.pid), *root.children(recursive=True)]
    used_s, began_s = sum(map(cpu_s, processes)), time.perf_counter()
    tokens, seconds = load(scale.requests), time.perf_counter() - began_s
    return Speeds(one_stream, tokens / seconds, (sum(map(cpu_s, processes)) - used_s) / seconds)


@torch.inference_mode()
def _static_cache_rate(folder: Path, scale: Scale, device: torch.device) -> float:
    """On a GPU, `generate` then compiles its decode step and replays it from a CUDA graph."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    prompt = torch.ones(1, _PROMPT_TOKENS, dtype=torch.int64, device=device)
    settings = {"attention_mask": prompt, "do_sample": False, "eos_token_id": None, "cache_implementation": "static"}
    return _decode_rate(lambda tokens: model.generate(prompt, max_new_tokens=tokens, **settings).cpu(), scale)


@contextmanager
def _vllm(folder: Path) -> Iterator[LiveFleet]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    url, began_s = f"http://127.0.0.1:{port}", time.perf_counter()
    command = ["vllm", "serve", folder, "--served-model-name", "model", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not _answers(url):
                if process.poll() is not None or time.perf_counter() - began_s > _PEER_START_S:
                    raise RuntimeError("vLLM did not start")
                time.sleep(0.5)
            yield LiveFleet(url, folder, process.pid, time.perf_counter() - began_s)
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False
