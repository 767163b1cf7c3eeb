"""What the rebalance preview predicts for another split of two real workers, and what that split then does.

One fleet goes from 2 mixed workers to 1 prefill + 1 decode and back. A preview is of the recent traffic, so each round
repeats its arrivals and lengths, with prompts that begin differently so that none is cached. Exits 1 if it is far off.
"""

import argparse
import asyncio
import sys
from dataclasses import replace

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet
from stoker_console.load.arrivals import poisson_schedule
from stoker_console.load.bench import Server, run_bench
from stoker_console.load.profiles import Profile, Scale
from stoker_console.load.schedule import Arrival, Message
from stoker_console.load.summary import Goals, Summary, summarize_run

MARK = 0.3
SPLITS = {"1 prefill + 1 decode": (1, 1), "2 mixed": (0, 0)}


def send(fleet: LiveFleet, number: int, arguments: argparse.Namespace) -> Summary:
    def tagged(arrival: Arrival) -> Arrival:
        messages = tuple(Message(each.role, f"{number} {each.content}") for each in arrival.request.messages)
        return replace(arrival, request=replace(arrival.request, messages=messages))

    seed = arguments.seed + number * arguments.new_arrivals
    scale = Scale(arguments.input_scale, arguments.output_scale)
    schedule = poisson_schedule(Profile(arguments.profile), arguments.rate, arguments.duration, seed, scale)
    run = asyncio.run(run_bench(Server(fleet.url), replace(schedule, arrivals=map(tagged, schedule.arrivals))))
    total, _ = summarize_run(run, Goals(0, 0))
    if total.errors:
        raise RuntimeError(f"requests failed: {total.errors}")
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--profile", choices=["summarize", "write"], default="summarize")
    parser.add_argument("--rate", type=float, default=0.6)
    parser.add_argument("--input-scale", type=float, default=0.25)
    parser.add_argument("--output-scale", type=float, default=1.5)
    parser.add_argument("--duration", type=float, default=70, help="seconds, of each of three rounds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--new-arrivals", action="store_true", help="draw each round anew, which adds their chance")
    arguments = parser.parse_args()
    errors = []
    print("| Split | Requests | p90 | Predicted | Then measured | Error |\n" + "|---" * 6 + "|")
    with live_fleet(arguments.model, "--mixed", "2", "--autopilot", "off") as fleet:
        send(fleet, 0, arguments)
        for number, (name, (prefill, decode)) in enumerate(SPLITS.items(), 1):
            forecast = fleet.run("rebalance", "--prefill", prefill, "--decode", decode, "--yes")["preview"]["forecast"]
            if not forecast["splits"]:
                sys.exit(forecast["caveat"])
            (row,) = [row for row in forecast["splits"] if (row["prefill"], row["decode"]) == (prefill, decode)]
            total = send(fleet, number, arguments)
            for label, predicted_s, measured_ms in (
                ("TTFT", row["ttft_p90_s"], total.ttft_ms.p90),
                ("Inter-token", row["inter_token_p90_s"], total.inter_token_ms.p90),
            ):
                errors.append(1000 * predicted_s / measured_ms - 1)
                figures = f"{1000 * predicted_s:.0f} ms | {measured_ms:.0f} ms | {errors[-1]:+.0%}"
                print(f"| {name} | {total.requests} | {label} | {figures} |", flush=True)
    sys.exit(max(map(abs, errors)) > MARK)


if __name__ == "__main__":
    main()
