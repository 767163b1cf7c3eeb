"""What long prompts do to running streams: one prefill and one decode worker against two mixed ones on the same cores.

Two clients send long prompts back to back, so some are always being computed. The streams are `stoker bench`'s `write`.
"""

import argparse
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet

PROMPT_CLIENTS = 2
PROMPT_TOKENS = 1000
STREAMS_PER_S = 0.3
MARK = 3.0  # against mixed workers as they come


def measure(fleet: LiveFleet, duration_s: float) -> tuple[dict, float]:
    """The streams' figures, and the long prompts' tokens a second."""
    stop = threading.Event()

    def send_prompts(seed: int) -> int:
        chance, tokens = random.Random(seed), 0
        while not stop.is_set():
            fleet.stream(chance.choices(range(100, 40_000), k=PROMPT_TOKENS), 1)
            tokens += PROMPT_TOKENS
        return tokens

    started_s = time.perf_counter()
    with ThreadPoolExecutor(PROMPT_CLIENTS) as pool:
        clients = [pool.submit(send_prompts, seed) for seed in range(PROMPT_CLIENTS)]
        try:
            run = fleet.run(
                "bench", "--profile", "write", "--rate", STREAMS_PER_S, "--duration", duration_s, "--seed", 1
            )
        finally:
            stop.set()
        tokens = sum(client.result() for client in clients)
    return run["total"], tokens / (time.perf_counter() - started_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument(
        "--chunks", type=int, nargs="+", default=[64, 16], help="of the mixed workers, besides the default"
    )
    parser.add_argument("--duration", type=float, default=40)
    arguments = parser.parse_args()
    fleets = {"1 prefill + 1 decode": ("--prefill", "1", "--decode", "1"), "2 mixed": ("--mixed", "2")}
    fleets |= {f"2 mixed, chunk {size}": ("--mixed", "2", "--step-tokens", str(size)) for size in arguments.chunks}
    print("| Fleet | Streams | Inter-token p90 | Ratio | p99 | Long prompts, tokens/s |\n" + "|---" * 6 + "|")
    p90s_ms = []
    for name, flags in fleets.items():
        with live_fleet(arguments.model, *flags) as fleet:
            streams, prompt_tokens_per_s = measure(fleet, arguments.duration)
        gaps_ms = streams["inter_token_ms"]
        p90s_ms.append(gaps_ms["p90"])
        latencies = f"{gaps_ms['p90']:.0f} ms | {gaps_ms['p90'] / p90s_ms[0]:.1f} | {gaps_ms['p99']:.0f} ms"
        print(f"| {name} | {streams['completed']} | {latencies} | {prompt_tokens_per_s:.0f} |", flush=True)
    sys.exit(p90s_ms[1] < MARK * p90s_ms[0])


if __name__ == "__main__":
    main()
