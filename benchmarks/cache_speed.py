"""What the tiers save a long prompt, and what copying blocks down costs running streams. One real worker."""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet, spread

PROMPT_TOKENS = 4000
TIER_SIZE = "1GiB"
TTFT_MARK, DECODE_MARK = 10.0, 0.95
_FLUSHED_S = 1.0

chance = random.Random(0)


def new_prompt(tokens: int) -> list[int]:
    return chance.choices(range(100, 40_000), k=tokens)


def tiers_of(fleet: LiveFleet) -> dict:
    return fleet.status()["workers"][0]["kv"]["tiers"]


def first_tokens_s(fleet: LiveFleet) -> dict[str, float]:
    prompt = new_prompt(PROMPT_TOKENS)
    seconds = {"computed": fleet.stream(prompt, 1).ttft_s}
    time.sleep(_FLUSHED_S)
    for tier, above in (("device", ()), ("host", ("device",)), ("disk", ("device", "host"))):
        for each in above:
            fleet.run("cache", "flush", "--tier", each, "--yes")
        before = tiers_of(fleet)[tier]["hit_tokens"]
        seconds[tier] = fleet.stream(prompt, 1).ttft_s
        if tiers_of(fleet)[tier]["hit_tokens"] - before < PROMPT_TOKENS - 16:
            sys.exit(f"the prompt did not come from the {tier} tier")
    return seconds


def tokens_per_s(fleet: LiveFleet, streams: int) -> float:
    """Short prompts, so that nearly all of the time is decoding."""
    tokens, started_s = 96 if streams > 1 else 192, time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(lambda prompt: fleet.stream(prompt, tokens), [new_prompt(8) for _ in range(streams)]))
    return streams * tokens / (time.perf_counter() - started_s)


def decode_ratios(fleet: LiveFleet, round_number: int) -> dict[int, float]:
    """The same process with its tiers on and off, in an order that alternates."""
    rates = {}
    for size in (TIER_SIZE, "0")[:: 1 if round_number % 2 else -1]:
        for tier in ("host", "disk"):
            fleet.run("cache", "resize", "--tier", tier, "--size", size, "--yes")
        rates[size] = {streams: tokens_per_s(fleet, streams) for streams in (1, 16)}
    return {streams: rate / rates["0"][streams] for streams, rate in rates[TIER_SIZE].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="of first tokens; decoding takes three times as many")
    arguments = parser.parse_args()
    sizes = ("--kv-device", "256MiB", "--kv-host", TIER_SIZE, "--kv-disk", TIER_SIZE)
    with live_fleet(arguments.model, "--mixed", "1", *sizes) as fleet:
        firsts = [first_tokens_s(fleet) for _ in range(arguments.rounds)]
        print(f"| {PROMPT_TOKENS:,} tokens | TTFT, ms | Times lower |\n|---|---|---|")
        for source in firsts[0]:
            gains = [each["computed"] / each[source] for each in firsts]
            print(f"| {source} | {spread([1000 * each[source] for each in firsts])} | {spread(gains, 1)} |", flush=True)
        ratios = [decode_ratios(fleet, number) for number in range(3 * arguments.rounds)]
    for streams in ratios[0]:
        print(f"{streams} streams, with tiers over without: {spread([each[streams] for each in ratios], 3)}")
    slowest = min(statistics.median(each[streams] for each in ratios) for streams in ratios[0])
    sys.exit(statistics.median(gains) < TTFT_MARK or slowest < DECODE_MARK)


if __name__ == "__main__":
    main()
