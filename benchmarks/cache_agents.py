"""The hit rate on `agent` traffic with real workers, when the working set is four times their device pools.

All conversations are open at once, and take their turns in a shuffled order, each with the model's real last answer.
The first fleet's one pool holds everything: its hit rate is the most that there is, and its fill the working set.
"""

import argparse
import json
import random
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet
from stoker_console.load.profiles import Profile, Scale, converse, next_turn
from stoker_console.load.schedule import Request

CLIENTS = 4
WORKERS = 2
MARK = 0.95


def chat(fleet: LiveFleet, request: Request, affinity: bool) -> dict:
    messages = [asdict(message) for message in request.messages]
    body = {"model": "model", "messages": messages, "max_tokens": request.max_tokens, "temperature": 0}
    headers = {"x-session-affinity": request.session} if affinity else {}
    post = urllib.request.Request(f"{fleet.url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(post, timeout=300) as response:
        return json.load(response)


def hit_rate(fleet: LiveFleet, conversations: int, affinity: bool) -> float:
    talks = [converse(Profile.AGENT, random.Random(seed), Scale()) for seed in range(conversations)]
    turns, order, prompt_tokens, cached_tokens = [(talk, next_turn(talk)) for talk in talks], random.Random(0), 0, 0
    with ThreadPoolExecutor(CLIENTS) as pool:
        while turns:
            order.shuffle(turns)
            replies = list(pool.map(lambda turn: chat(fleet, turn[1], affinity), turns))
            prompt_tokens += sum(reply["usage"]["prompt_tokens"] for reply in replies)
            cached_tokens += sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
            answers = [reply["choices"][0]["message"]["content"] for reply in replies]
            following = [(talk, next_turn(talk, answer)) for (talk, _), answer in zip(turns, answers, strict=True)]
            turns = [(talk, request) for talk, request in following if request]
    return cached_tokens / prompt_tokens


def sources(fleet: LiveFleet) -> list[float]:
    """The share of prompt tokens from the device, host, disk and peers."""
    reports = [worker["kv"] for worker in fleet.status()["workers"]]
    tiers = [sum(kv["tiers"][tier]["hit_tokens"] for kv in reports) for tier in ("device", "host", "disk")]
    total = sum(kv["prompt_tokens"] for kv in reports)
    return [tokens / total for tokens in (*tiers, sum(kv["peers"]["hit_tokens"] for kv in reports))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--conversations", type=int, default=32)
    arguments = parser.parse_args()
    with live_fleet(arguments.model, "--mixed", "1", "--kv-device", "3GiB", "--kv-host", "0") as fleet:
        most = hit_rate(fleet, arguments.conversations, affinity=False)
        device = fleet.status()["workers"][0]["kv"]["tiers"]["device"]
    if device["evicted_blocks"]:
        sys.exit("the working set does not fit the pool that stands for an unlimited one")
    pool_bytes = device["used_bytes"] // 4 // WORKERS
    print(
        f"Unlimited: {most:.1%}. Working set {device['used_bytes'] / 2**20:.0f} MiB, pools {pool_bytes / 2**20:.0f} MiB"
    )
    tiered = ("--kv-device", str(pool_bytes), "--kv-host", str(2 * pool_bytes), "--kv-disk", "2GiB")
    mixed = ("--mixed", str(WORKERS))
    fleets = {
        "2 mixed, with the header": (True, *mixed, *tiered),
        "2 mixed, no header": (False, *mixed, *tiered),
        "1 prefill + 1 decode, no header": (False, *tiered),
        "2 mixed, round-robin": (False, *mixed, *tiered, "--routing", "round_robin"),
        "2 mixed, device only": (False, *mixed, "--kv-device", str(pool_bytes), "--kv-host", "0"),
    }
    print("| Fleet | Hit rate | Of unlimited | Device | Host | Disk | Peers |\n" + "|---" * 7 + "|")
    shares = []
    for name, (affinity, *flags) in fleets.items():
        with live_fleet(arguments.model, *flags) as fleet:
            rate = hit_rate(fleet, arguments.conversations, affinity)
            shares.append(rate / most)
            print(f"| {name} |", *(f"{share:.1%} |" for share in (rate, rate / most, *sources(fleet))), flush=True)
    sys.exit(min(shares[:3]) < MARK)


if __name__ == "__main__":
    main()
