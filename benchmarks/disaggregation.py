"""One prefill and one decode worker against two mixed ones on the same cores, with long prompts arriving throughout.

Two open-loop loads run together: `write` gives the streams, `summarize` the long prompts. Every fleet gets the same
arrivals and prompts.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet

TARGETS = ("--ttft-ms", 8000, "--inter-token-ms", 60)
COLUMNS = ("Fleet", "Long prompts/s", "Inter-token p90", "p99", "Long TTFT p90", "p99", "Good", "Goodput/s")


def measure(fleet: LiveFleet, prompts_per_s: float, streams_per_s: float, duration_s: float, seed: int) -> list[str]:
    def bench(profile: str, rate_per_s: float) -> dict:
        options = ("--profile", profile, "--rate", rate_per_s, "--duration", duration_s, "--seed", seed)
        return fleet.run("bench", *options, *TARGETS)["total"]

    with ThreadPoolExecutor(2) as pool:
        streams, prompts = pool.map(bench, ("write", "summarize"), (streams_per_s, prompts_per_s))
    good, requests = (streams[key] + prompts[key] for key in ("good", "requests"))
    return [
        f"{prompts['requests'] / duration_s:.2f}",
        *(f"{streams['inter_token_ms'][percentile]:.0f} ms" for percentile in ("p90", "p99")),
        *(f"{prompts['ttft_ms'][percentile] / 1000:.1f} s" for percentile in ("p90", "p99")),
        f"{good} of {requests}",
        f"{streams['goodput_per_s'] + prompts['goodput_per_s']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--prompt-rates", type=float, nargs="+", default=[0.15, 0.3])
    parser.add_argument("--stream-rate", type=float, default=0.3)
    parser.add_argument("--chunks", type=int, nargs="+", default=[16, 64, 128], help="of the mixed workers")
    parser.add_argument("--duration", type=float, default=50)
    arguments = parser.parse_args()
    fleets = {"1 prefill + 1 decode": ("--prefill", "1", "--decode", "1")}
    fleets |= {f"2 mixed, chunk {size}": ("--mixed", "2", "--step-tokens", str(size)) for size in arguments.chunks}
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name, flags in fleets.items():
        with live_fleet(arguments.model, *flags, "--max-wait", "60") as fleet:
            for seed, rate_per_s in enumerate(arguments.prompt_rates):
                row = measure(fleet, rate_per_s, arguments.stream_rate, arguments.duration, seed)
                print(f"| {' | '.join([name, *row])} |", flush=True)


if __name__ == "__main__":
    main()
