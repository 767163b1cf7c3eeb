"""A real fleet under traffic, with a seeded series of kills, freezes, drains, role changes and reloads.

The model is tiny and random, and a reload swaps it for another. Every answer is checked against `transformers`. The
gateway and the lead's agent are never killed, so that their memory and open files can be followed.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError

import aiohttp
import psutil
import torch

from live_fleet import LiveFleet, live_fleet
from random_models import shortfall, write_random_model

MODEL = {
    "vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.2,
}  # fmt: skip
FLAGS = ("--prefill", "1", "--decode", "1", "--mixed", "1", "--kv-device", "1MiB", "--kv-host", "1MiB")
CLIENTS = 4
HUNG_AFTER_S = 120
NEAR_TIE = 1e-3
MOST_MEMORY_GROWTH, MOST_MORE_FILES = 1.1, 8  # from the run's third quarter to its last


class Soak:
    def __init__(self, fleet: LiveFleet, references: dict[Path, torch.nn.Module], seed: int, run_s: float) -> None:
        self.fleet, self.references, self.seed = fleet, references, seed
        self.ends_s = time.monotonic() + run_s
        self.outcomes, self.disturbances = Counter[str](), Counter[str]()
        self.samples: dict[str, list[tuple[int, int]]] = defaultdict(list)  # resident bytes, open files

    def until_the_end(self) -> Iterator[None]:
        while time.monotonic() < self.ends_s:
            yield

    async def client(self, session: aiohttp.ClientSession, number: int) -> None:
        chance, prompt = random.Random(f"{self.seed}/{number}"), list[int]()
        for _ in self.until_the_end():
            prompt = (prompt if len(prompt) < 400 else []) + chance.choices(range(512), k=chance.randint(1, 120))
            try:
                async with asyncio.timeout(HUNG_AFTER_S):
                    outcome = await self.ask(session, prompt, chance.randint(2, 200), leaves=chance.random() < 0.1)
            except TimeoutError:
                outcome = "hung"
            except aiohttp.ClientError as error:
                outcome = f"cut off: {type(error).__name__}"
            self.outcomes[outcome] += 1
            await asyncio.sleep(chance.random() / 2)

    async def ask(self, session: aiohttp.ClientSession, prompt: list[int], tokens: int, leaves: bool) -> str:
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        async with session.post("/v1/completions", json=body | {"stream": True}) as response:
            if response.status != 200:
                return f"refused with {response.status}"
            if leaves:
                response.close()
                return "left early"
            lines = (await response.read()).splitlines()
        chunks = [json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {")]
        if "error" in chunks[-1]:
            return f"failed: {chunks[-1]['error']['code']}"
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        is_right = any(shortfall(each, prompt, text) < NEAR_TIE for each in self.references.values())
        return "right" if is_right and text.count(",") == tokens else "wrong"

    def disturb(self) -> None:
        """It blocks. Each waits until the fleet is whole again."""
        chance, folders = random.Random(self.seed), list(self.references)
        for _ in self.until_the_end():
            status = self.settled()
            time.sleep(chance.uniform(1, 8))
            worker = chance.choice(sorted(status["workers"], key=lambda each: each["id"]))
            kind = chance.choice(["kill", "kill", "freeze", "kill an agent", "role", "role", "drain", "reload"])
            try:
                match kind:
                    case "kill":
                        psutil.Process(worker["pid"]).kill()
                    case "freeze":
                        freeze(psutil.Process(worker["pid"]), chance.uniform(1, 15))
                    case "kill an agent":
                        psutil.Process(chance.choice(status["nodes"][1:])["pid"]).kill()
                    case "role":
                        others = sorted({"prefill", "decode", "mixed"} - {worker["role"]})
                        self.fleet.run("role", worker["id"], chance.choice(others), "--yes")
                    case "drain":
                        self.fleet.run("drain", worker["id"], "--yes")
                        self.fleet.run("uncordon", worker["id"], "--yes")
                    case "reload":
                        self.fleet.run("reload", folders[1], "--yes")
                        folders.reverse()
            except CalledProcessError as error:
                kind = f"{kind}, refused"
                print(error.stderr.decode().strip(), file=sys.stderr)
            self.disturbances[kind] += 1
            time.sleep(2)  # until the fleet has noticed

    def settled(self) -> dict:
        deadline_s = time.monotonic() + HUNG_AFTER_S
        while time.monotonic() < deadline_s:
            with suppress(CalledProcessError):
                status = self.fleet.status()
                if all(each["state"] == "ready" for each in status["workers"] + status["nodes"]):
                    return status
            time.sleep(1)
        raise RuntimeError(f"the fleet is not whole after {HUNG_AFTER_S} s")

    async def run(self) -> None:
        status = self.settled()
        followed = {"gateway": status["gateways"][0]["pid"], "lead's agent": status["nodes"][0]["pid"]}
        async with aiohttp.ClientSession(self.fleet.url) as session, asyncio.TaskGroup() as tasks:
            tasks.create_task(asyncio.to_thread(self.disturb))
            for number in range(CLIENTS):
                tasks.create_task(self.client(session, number))
            for _ in self.until_the_end():
                for name, process in zip(followed, map(psutil.Process, followed.values()), strict=True):
                    self.samples[name].append((process.memory_info().rss, process.num_fds()))
                await asyncio.sleep(1)

    def held_blocks(self) -> int:
        """Leases that a killed worker's peers hold take a while to expire."""
        deadline_s = time.monotonic() + HUNG_AFTER_S
        while held := sum(worker["kv"]["held_blocks"] for worker in self.settled()["workers"]):
            if time.monotonic() > deadline_s:
                break
            time.sleep(2)
        return held


def freeze(process: psutil.Process, for_s: float) -> None:
    process.suspend()
    try:
        time.sleep(for_s)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def is_flat(name: str, samples: list[tuple[int, int]]) -> bool:
    size = len(samples) // 4
    quarters = [zip(*samples[first : first + size], strict=True) for first in range(0, 4 * size, size)]
    memory, files = zip(*([statistics.median(each) for each in quarter] for quarter in quarters), strict=True)
    print(f"{name}, by quarter: {[round(each / 2**20) for each in memory]} MiB, {list(map(round, files))} open files")
    return memory[3] <= MOST_MEMORY_GROWTH * memory[2] and files[3] <= files[2] + MOST_MORE_FILES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, choices=range(1, 1441), default=30, metavar="1..1440")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as root:
        configs = {Path(root, "a"): MODEL, Path(root, "b"): MODEL | {"num_hidden_layers": 3}}
        references = {
            folder: write_random_model(folder, "llama", config, torch.device("cpu"), torch.float32)
            for folder, config in configs.items()
        }
        with live_fleet(f"{root}/a", *FLAGS) as fleet:
            soak = Soak(fleet, references, options.seed, 60 * options.minutes)
            asyncio.run(soak.run())
            held_blocks = soak.held_blocks()
    print(f"disturbances: {dict(soak.disturbances)}\nrequests: {dict(soak.outcomes)}\nblocks still held: {held_blocks}")
    flat = [is_flat(name, samples) for name, samples in soak.samples.items()]
    met = all(flat) and not held_blocks and soak.outcomes["right"] and set(soak.outcomes) <= {"right", "left early"}
    print("every mark is met" if met else "a mark was missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
