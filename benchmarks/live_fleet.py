"""A real local fleet for benchmarks, and a client that times its streams."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_STOKER = [sys.executable, "-m", "stoker_console"]
_TIMEOUT_S = 1800
_MOST_LOGS_SHOWN = 12
_LOWEST_PRIORITY = 19

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def spread(values: list[float], digits: int = 0) -> str:
    """The median and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


@dataclass(frozen=True)
class Stream:
    text: str
    tokens: int
    cached_tokens: int
    ttft_s: float
    total_s: float

    @property
    def decode_tokens_per_s(self) -> float:
        return (self.tokens - 1) / (self.total_s - self.ttft_s)


@dataclass(frozen=True)
class LiveFleet:
    url: str
    file: Path
    pid: int
    ready_s: float

    def run(self, *arguments: object) -> Any:
        """A `stoker` command's JSON."""
        command = [*_STOKER, *map(str, arguments), "--json", "--fleet", str(self.file)]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def status(self) -> Any:
        return self.run("status")

    def stream(self, prompt: list[int], max_tokens: int) -> Stream:
        """Greedy, and always `max_tokens` long."""
        body = {
            "model": "model",
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", json.dumps(body).encode(), headers)
        started_s = time.perf_counter()
        with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as response:
            ttft_s = time.perf_counter() - started_s  # the headers wait for the first token
            lines = response.read().splitlines()
        total_s = time.perf_counter() - started_s
        *chunks, last = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
        if "error" in last:
            raise RuntimeError(last["error"]["message"])
        text, usage = "".join(chunk["choices"][0]["text"] for chunk in chunks), last["usage"]
        cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Stream(text, usage["completion_tokens"], cached_tokens, ttft_s, total_s)

    def tokens_per_s(self, prompts: list[list[int]], max_tokens: int) -> float:
        """Of output, with all of the prompts sent at once."""
        started_s = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            tokens = sum(stream.tokens for stream in pool.map(lambda prompt: self.stream(prompt, max_tokens), prompts))
        return tokens / (time.perf_counter() - started_s)


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def peak_resident_bytes(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


@contextmanager
def live_fleet(model: str, *flags: str, state: str | None = None) -> Iterator[LiveFleet]:
    with nullcontext(state) if state else tempfile.TemporaryDirectory() as state_dir:
        command = [*_STOKER, "up", "--headless", "--model", model, "--name", "model", "--port", "0", *flags]
        started_s = time.perf_counter()
        with subprocess.Popen([*command, "--state-dir", state_dir], stdout=subprocess.PIPE, text=True) as process:
            try:
                assert process.stdout is not None
                word, _, url = process.stdout.readline().strip().partition(" ")
                if word != "ready":
                    raise RuntimeError("the fleet did not start")
                yield LiveFleet(url, Path(state_dir) / "fleet.toml", process.pid, time.perf_counter() - started_s)
            except BaseException:
                for log in sorted(Path(state_dir).glob("nodes/*/*.log"))[:_MOST_LOGS_SHOWN]:
                    print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}", file=sys.stderr)
                raise
            finally:
                process.terminate()


@contextmanager
def busy_simulation(workers: int, state: str | None = None) -> Iterator[LiveFleet]:
    """Under 3 agent requests a second. It stands for other hosts, so it yields the cores to whatever is measured."""
    with live_fleet("simulated-70b", "--simulate", str(workers), state=state) as fleet:
        command = [*_STOKER, "bench", "--fleet", str(fleet.file), "--rate", "3", "--duration", "3600"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as load:
            try:
                for process in (psutil.Process(load.pid), *psutil.Process(fleet.pid).children(recursive=True)):
                    process.nice(_LOWEST_PRIORITY)
                yield fleet
                if load.poll() is not None:
                    raise RuntimeError("the traffic ended early")
            finally:
                load.kill()
