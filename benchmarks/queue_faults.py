"""Queued items under repeated SIGKILL of gateway, lead and workers: none lost, one result each, billed once.

The processes are real, and so is the engine, on a tiny random model. The kills are spread over the items' progress.
"""

import argparse
import http.client
import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from live_fleet import LiveFleet, live_fleet
from queue_client import Agents, run_model

BATCHES = 10
SHAPES = 97  # prompt lengths, so that a result stored under another item shows
TARGETS = ("gateway", "lead", "worker")
PATIENCE_S = 180


def item(number: int) -> dict[str, object]:
    prompt, max_tokens = f"{number:07}" + "x" * (number % SHAPES), 2 + number % 5
    settings = {"raw": True, "temperature": 0, "ignore_eos": True}
    return {"prompt": prompt, "max_tokens": max_tokens, "external_reference": f"item-{number}", **settings}


def patiently(probe: Callable[[], Any], what: str) -> Any:
    deadline_s = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline_s:
        with suppress(OSError, http.client.HTTPException):
            if result := probe():
                return result
        time.sleep(0.1)
    raise RuntimeError(f"gave up waiting for {what}")


def kill(agents: Agents, target: str, chance: random.Random, dead: set[int]) -> bool:
    """False while there is no such process to kill."""
    lead = agents.ask_lead("/v1/status")
    members = {"lead": [lead | {"state": "ready"}], "gateway": [lead["gateway"]], "worker": agents.workers()}[target]
    pids = [each["pid"] for each in members if each["state"] == "ready" and each["pid"] not in dead]
    if pids:
        dead.add(pid := chance.choice(pids))
        os.kill(pid, signal.SIGKILL)
    return bool(pids)


def disturb(agents: Agents, items: int, rounds: int) -> Counter[str]:
    """Counts only the kills that left items to be done."""
    chance, dead, kills, count = random.Random(0), set[int](), Counter[str](), rounds * len(TARGETS)

    def done() -> int:
        return agents.ask_lead("/v1/status")["queue"].get("succeeded", 0) + 1

    def has_queue() -> bool:
        return bool(agents.ask_lead("/v1/status")["queue"])

    for turn, target in zip(range(count), itertools.cycle(TARGETS)):
        patiently(lambda turn=turn: has_queue() and done() > 0.7 * items * turn / count, "progress")
        patiently(lambda target=target: kill(agents, target, chance, dead), f"a {target} to kill")
        left = patiently(lambda: [agents.ask_lead("/v1/read/queue/batches", {})], "the lead")[0]
        kills[target] += any(batch["ended_at"] is None for batch in left)
    return kills


def run(fleet: LiveFleet, items: int, rounds: int, throttle: int | None) -> dict[str, bool]:
    agents, parts = Agents(fleet), [range(first, items, BATCHES) for first in range(BATCHES)]
    agents.ask_lead("/v1/queue/change", {"verb": "throttle", "throttle": throttle})
    started_s = time.perf_counter()
    ids = [run_model(fleet, {"requests": [item(n) for n in part]}, queued=True)["request_id"] for part in parts]
    kills = disturb(agents, items, rounds)
    agents.ask_lead("/v1/queue/change", {"verb": "throttle"})

    def results(request_id: str) -> Any:
        return patiently(lambda: run_model(fleet, {"request_id": request_id}).get("responses"), "a batch's end")

    batches = [results(request_id) for request_id in ids]
    took_s = time.perf_counter() - started_s

    def settled() -> bool:
        queue = agents.ask_lead("/v1/status")["queue"] or {}
        return queue.get("succeeded", 0) + queue.get("failed", 0) >= items and not queue.get("unbilled_items")

    patiently(settled, "the bill")
    bill, responses = agents.ask_lead("/v1/read/usage", {})["total"], [each for batch in batches for each in batch]
    numbers = [number for part in parts for number in part]
    asked = [(len(str(item(n)["prompt"])), item(n)["max_tokens"]) for n in numbers]  # a token is a byte
    usages = [each["result"]["usage"] for each in responses if each["success"]]
    print(f"{items:,} items in {took_s:.0f} s; SIGKILL of " + ", ".join(f"{t} x{kills[t]}" for t in TARGETS))
    print(
        f"{len(responses):,} results, {len(usages):,} successes; billed: {bill['queued_requests']:,} requests,", end=" "
    )
    print(f"{bill['input_tokens']:,} input and {bill['output_tokens']:,} output tokens")
    return {
        "every kill fell before the end": all(kills[target] == rounds for target in TARGETS),
        "none lost, one result each": [r["external_reference"] for r in responses] == [f"item-{n}" for n in numbers],
        "each succeeded with its own answer": [(u["prompt_tokens"], u["completion_tokens"]) for u in usages] == asked,
        "results stay the same": batches == [results(request_id) for request_id in ids],
        "billed once": [bill[name] for name in ("requests", "queued_requests", "input_tokens", "output_tokens")]
        == [items, items, *map(sum, zip(*asked, strict=True))],
    }


def tiny_model(folder: Path) -> Path:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.checkpoints import write_tiny_checkpoint

    return write_tiny_checkpoint(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5, help="each kills the gateway, the lead and a worker")
    parser.add_argument("--throttle", type=int, help="items at once until the last kill, so that a small run lasts")
    parser.add_argument("--model", type=Path, help="a checkpoint whose tokens are bytes; by default, one is written")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or tiny_model(Path(folder))
        with live_fleet(str(model), "--mixed", "2") as fleet:
            checks = run(fleet, arguments.items, arguments.rounds, arguments.throttle)
    for name, held in checks.items():
        print(f"{'ok  ' if held else 'FAIL'} {name}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
