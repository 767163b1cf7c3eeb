"""One prefill and one decode worker against two mixed ones on the same cores, over a sweep of loads and chunk sizes.

Two open-loop loads run together: `write` gives the streams, `summarize` the long prompts. Every fleet gets the same
arrivals and prompts, and a higher load is the same sequence played faster.
"""

import argparse
import itertools
from concurrent.futures import ThreadPoolExecutor

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet

STREAMS_PER_S, PROMPTS_PER_S = 0.25, 0.15  # at a load of 1
SEED = 1
TARGETS = ("--ttft-ms", 8000, "--inter-token-ms", 60)
COLUMNS = ("Fleet", "Streams + long prompts", "Inter-token p90", "p99", "Long TTFT p90", "p99", "Good", "Goodput/s")


def measure(fleet: LiveFleet, load: float, duration_s: float) -> list[str]:
    def bench(profile: str, rate_per_s: float) -> dict:
        options = ("--profile", profile, "--rate", rate_per_s, "--duration", duration_s, "--seed", SEED)
        return fleet.run("bench", *options, *TARGETS)["total"]

    with ThreadPoolExecutor(2) as pool:
        streams, prompts = pool.map(bench, ("write", "summarize"), (load * STREAMS_PER_S, load * PROMPTS_PER_S))
    good, requests = (streams[key] + prompts[key] for key in ("good", "requests"))
    return [
        f"{streams['requests']} + {prompts['requests']}",
        *(f"{streams['inter_token_ms'][percentile]:.0f} ms" for percentile in ("p90", "p99")),
        *(f"{prompts['ttft_ms'][percentile] / 1000:.1f} s" for percentile in ("p90", "p99")),
        f"{good} of {requests}",
        f"{streams['goodput_per_s'] + prompts['goodput_per_s']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--loads", type=float, nargs="+", default=[2, 4])
    parser.add_argument("--chunks", type=int, nargs="+", default=[16, 64, 128], help="of the mixed workers")
    parser.add_argument("--duration", type=float, default=100)
    arguments = parser.parse_args()
    fleets = {"1 prefill + 1 decode": ("--prefill", "1", "--decode", "1")}
    fleets |= {f"2 mixed, chunk {size}": ("--mixed", "2", "--step-tokens", str(size)) for size in arguments.chunks}
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for load, (name, flags) in itertools.product(arguments.loads, fleets.items()):
        with live_fleet(arguments.model, *flags, "--max-wait", "60") as fleet:  # a new one, with nothing cached
            print(f"| {' | '.join([name, *measure(fleet, load, arguments.duration)])} |", flush=True)


if __name__ == "__main__":
    main()
