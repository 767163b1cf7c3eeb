"""What a deep backlog does to synchronous requests, and how busy it keeps the fleet.

The same schedule of requests runs with the queue paused and with it working, in turns, on one fleet. Every prompt is
new, so nothing is cached.
"""

import argparse
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from live_fleet import SMALL_MODEL, LiveFleet, Stream, live_fleet
from queue_client import Agents, run_model

MOST_RISE, LEAST_BUSY = 0.2, 0.9
BACKLOG_ITEMS, ITEM_WORDS, ITEM_OUTPUT_TOKENS = 5000, 48, 32
WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "that",
    "it",
    "was",
    "for",
    "on",
    "are",
    "as",
    "with",
    "his",
    "they",
    "at",
    "be",
    "this",
    "from",
    "have",
    "or",
    "by",
    "one",
    "had",
]


@dataclass
class Side:
    streams: list[Stream] = field(default_factory=list)
    seconds: float = 0.0
    busy_s: float = 0.0  # of a worker, on average
    queued_tokens: int = 0

    def ttft_ms(self, percentile: int) -> float:
        ttfts_s = [stream.ttft_s for stream in self.streams]
        return 1000 * statistics.quantiles(ttfts_s, n=100, method="inclusive")[percentile - 1]


def counters(agents: Agents) -> tuple[float, float, int, int]:
    """The time; the mean of the workers' time in steps; queued work's tokens; and its requests now."""
    reports = [worker["report"] for worker in agents.workers()]
    parts = [report["background"] for report in reports]
    tokens = sum(part.get("prompt_tokens", 0) + part.get("generated_tokens", 0) for part in parts)
    held = sum(part.get("running", 0) + part.get("queued", 0) for part in parts)
    return time.perf_counter(), statistics.fmean(report["busy_s"] for report in reports), tokens, held


def set_queue(agents: Agents, working: bool) -> None:
    agents.ask_lead("/v1/queue/change", {"verb": "resume" if working else "pause"})
    deadline_s = time.monotonic() + 300
    while bool(counters(agents)[3]) != working or (not working and running_items(agents)):
        if time.monotonic() > deadline_s:
            raise RuntimeError(f"the queue did not {'start' if working else 'stop'}")
        time.sleep(0.25)


def running_items(agents: Agents) -> int:
    return sum(batch["running"] for batch in agents.ask_lead("/v1/read/queue/batches", {}))


def measure(fleet: LiveFleet, side: Side, arguments: argparse.Namespace, seed: int) -> None:
    """Poisson arrivals, given their number."""
    agents, schedule, text = Agents(fleet), random.Random(seed), random.Random()
    times_s = sorted(schedule.uniform(0, arguments.duration) for _ in range(round(arguments.rate * arguments.duration)))
    started_s, busy_before_s, tokens_before, _ = counters(agents)
    with ThreadPoolExecutor(len(times_s)) as pool:
        sent = []
        for at_s in times_s:
            time.sleep(max(0.0, started_s + at_s - time.perf_counter()))
            prompt = text.choices(range(100, 40_000), k=arguments.prompt_tokens)
            sent.append(pool.submit(fleet.stream, prompt, arguments.output_tokens))
        side.streams += [future.result() for future in sent]
    time.sleep(max(0.0, started_s + arguments.duration - time.perf_counter()))
    ended_s, busy_after_s, tokens_after, _ = counters(agents)
    side.seconds += ended_s - started_s
    side.busy_s += busy_after_s - busy_before_s
    side.queued_tokens += tokens_after - tokens_before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--fleet", default="--mixed 2", help="flags of `stoker up`")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--duration", type=float, default=30, help="of each side in each round")
    parser.add_argument("--rate", type=float, default=0.7, help="synchronous requests a second")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=16)
    arguments = parser.parse_args()
    alone, beside, chance = Side(), Side(), random.Random(0)
    with live_fleet(arguments.model, *arguments.fleet.split()) as fleet:
        agents = Agents(fleet)
        fleet.tokens_per_s([chance.choices(range(100, 40_000), k=64) for _ in range(4)], 4)  # a warm-up
        set_queue(agents, False)
        settings = {"raw": True, "max_tokens": ITEM_OUTPUT_TOKENS, "ignore_eos": True}
        items = [{"prompt": " ".join(chance.choices(WORDS, k=ITEM_WORDS)), **settings} for _ in range(BACKLOG_ITEMS)]
        run_model(fleet, {"requests": items}, queued=True)
        for seed in range(arguments.rounds):  # the order alternates, so that drift falls on both sides
            for side in (alone, beside) if seed % 2 == 0 else (beside, alone):
                set_queue(agents, side is beside)
                measure(fleet, side, arguments, seed)
    print("| Queue | Requests | TTFT p50 | p90 | Their tokens/s | Busy | Queued tokens/s |\n" + "|---" * 7 + "|")
    for name, side in (("Paused", alone), ("Deep backlog", beside)):
        speed = statistics.median(stream.decode_tokens_per_s for stream in side.streams)
        latencies = f"{side.ttft_ms(50):.0f} ms | {side.ttft_ms(90):.0f} ms | {speed:.0f}"
        load = f"{side.busy_s / side.seconds:.0%} | {side.queued_tokens / side.seconds:.0f}"
        print(f"| {name} | {len(side.streams)} | {latencies} | {load} |")
    rise, busy = beside.ttft_ms(90) / alone.ttft_ms(90) - 1, beside.busy_s / beside.seconds
    print(f"p90 TTFT {rise:+.0%} (mark: under {MOST_RISE:+.0%}); {busy:.0%} busy (mark: over {LEAST_BUSY:.0%})")
    sys.exit(not (rise < MOST_RISE and busy > LEAST_BUSY))


if __name__ == "__main__":
    main()
