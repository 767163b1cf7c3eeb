"""Goodput from half a fleet's capacity to five times it. Exits 1 if a mark is missed.

Capacity is the requests a second that the fleet serves to clients that keep it full. Goodput counts those within its
latency targets, over the time in which they arrived. Each load starts on an idle fleet, so a flood's onset is included.
"""

import argparse
import asyncio
import random
import re
import statistics
import sys
import time
from dataclasses import dataclass, field

import aiohttp

from live_fleet import SMALL_MODEL, live_fleet
from stoker_agent.simulation.sources import DEFAULT_SOURCE

LOADS = (0.5, 0.7, 0.85, 1.0, 1.5, 5.0)
GOODPUT_MARK, PROMPT_S = 0.8, 1.0


@dataclass(frozen=True)
class Setup:
    model: str
    flags: tuple[str, ...]
    prompt_tokens: int
    output_tokens: int
    ttft_s: float
    inter_token_s: float
    clients: int  # enough to keep it full


_SIMULATED = ("--simulate", "4", "--autopilot", "off")
SETUPS = {
    "simulated": Setup(DEFAULT_SOURCE, (*_SIMULATED, "--prefill", "3", "--decode", "1"), 1000, 48, 4.5, 0.105, 48),
    "simulated-long-answers": Setup(DEFAULT_SOURCE, (*_SIMULATED, "--mixed", "4"), 32, 128, 4.5, 0.105, 1024),
    "real": Setup(SMALL_MODEL, ("--prefill", "1", "--decode", "1"), 128, 32, 4.0, 0.2, 32),
}


@dataclass
class Run:
    good: int = 0
    late: int = 0
    failed: int = 0
    refused_after_s: list[float] = field(default_factory=list)


async def ask(session: aiohttp.ClientSession, setup: Setup, chance: random.Random, due_s: float, run: Run) -> None:
    prompt_tokens, tokens = (round(n * chance.uniform(0.5, 1.5)) for n in (setup.prompt_tokens, setup.output_tokens))
    body = {"model": "model", "prompt": chance.choices(range(128, 256), k=prompt_tokens), "max_tokens": tokens}
    async with session.post("/v1/completions", json=body | {"stream": True, "ignore_eos": True}) as response:
        ttft_s = time.monotonic() - due_s  # the headers wait for the first token
        answer = await response.read()
    inter_token_s = (time.monotonic() - due_s - ttft_s) / (tokens - 1)
    if response.status == 429:
        run.refused_after_s.append(ttft_s)
    elif response.status != 200 or b'"finish_reason":"length"' not in answer:
        run.failed += 1
    elif ttft_s <= setup.ttft_s and inter_token_s <= setup.inter_token_s:
        run.good += 1
    else:
        run.late += 1


async def capacity_per_s(session: aiohttp.ClientSession, setup: Setup, chance: random.Random, for_s: float) -> float:
    """By tokens, since long answers that began together end in waves."""
    run = Run()

    async def output_tokens() -> float:
        async with session.get("/metrics") as response:
            return float(re.findall(r'^stoker_output_tokens_total{model="model"} (.+)', await response.text(), re.M)[0])

    async def client() -> None:
        while True:
            await ask(session, setup, chance, time.monotonic(), run)

    clients = [asyncio.create_task(client()) for _ in range(setup.clients)]
    await asyncio.sleep(for_s / 2)
    warm_tokens = await output_tokens()
    await asyncio.sleep(for_s / 2)
    tokens = await output_tokens() - warm_tokens
    for each in clients:
        each.cancel()
    await asyncio.gather(*clients, return_exceptions=True)
    return tokens / setup.output_tokens / (for_s / 2)


async def offer(session: aiohttp.ClientSession, setup: Setup, chance: random.Random, per_s: float, for_s: float) -> Run:
    run, due_s = Run(), time.monotonic()
    ends_s = due_s + for_s
    async with asyncio.TaskGroup() as tasks:
        while (due_s := due_s + chance.expovariate(per_s)) < ends_s:
            await asyncio.sleep(due_s - time.monotonic())
            tasks.create_task(ask(session, setup, chance, due_s, run))
    return run


async def measure(url: str, setup: Setup, options: argparse.Namespace) -> bool:
    chance, goodputs = random.Random(options.seed), []
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        capacity = await capacity_per_s(session, setup, chance, options.seconds)
        print(f"Capacity: {capacity:.2f} requests a second\n")
        print("| Load | Goodput/s | Good | Late | Failed | 429 | Its median time | Within 1 s |\n" + "|---" * 8 + "|")
        for load in sorted(options.loads):
            await asyncio.sleep(6)  # until the last flood is forgotten
            run = await offer(session, setup, chance, load * capacity, options.seconds)
            goodputs.append(run.good / options.seconds)
            waits_s = run.refused_after_s or [0.0]
            prompt_share = sum(wait_s <= PROMPT_S for wait_s in waits_s) / len(waits_s)
            counts = f"{run.good} | {run.late} | {run.failed} | {len(run.refused_after_s)}"
            times = f"{1000 * statistics.median(waits_s):.0f} ms | {prompt_share:.0%}" if run.refused_after_s else " | "
            print(f"| {load:g} | {goodputs[-1]:.2f} | {counts} | {times} |", flush=True)
    of_peak = goodputs[-1] / max(goodputs) if any(goodputs) else 0
    print(f"\nAt {load:g} times capacity, goodput is {of_peak:.0%} of its peak.")
    return of_peak > GOODPUT_MARK and not run.failed and statistics.median(waits_s) <= PROMPT_S


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleet", choices=SETUPS)
    parser.add_argument("--seconds", type=float, default=90, help="for each load")
    parser.add_argument("--loads", type=float, nargs="+", default=LOADS, help="multiples of capacity")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    setup = SETUPS[options.fleet]
    targets = ("--ttft-ms", f"{1000 * setup.ttft_s:g}", "--inter-token-ms", f"{1000 * setup.inter_token_s:g}")
    with live_fleet(setup.model, *setup.flags, *targets) as fleet:
        return 0 if asyncio.run(measure(fleet.url, setup, options)) else 1


if __name__ == "__main__":
    sys.exit(main())
