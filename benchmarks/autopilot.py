"""The autopilot against fixed splits of 16 SIMULATED workers, on the same `shift` traffic. Exits 1 if it falls short.

The agents, gateway, scheduler, router and load generator are the real ones; a step is a sleep. The fleet's times and
its default targets are multiplied by the slowdown and the rate is divided by it, but the autopilot keeps its own pace.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from live_fleet import live_fleet
from stoker_agent.simulation.sources import DEFAULT_SOURCE

WORKERS = 16
MARK = 0.9  # of the best fixed split in each phase


@dataclass(frozen=True)
class Entrant:
    prefill: int  # 0 makes every worker mixed
    piloted: bool = False

    @property
    def name(self) -> str:
        split = f"{self.prefill} prefill + {WORKERS - self.prefill} decode" if self.prefill else f"{WORKERS} mixed"
        return f"Autopilot, from {split}" if self.piloted else split

    @property
    def flags(self) -> list[object]:
        roles = (
            ["--prefill", self.prefill, "--decode", WORKERS - self.prefill] if self.prefill else ["--mixed", WORKERS]
        )
        return ["--simulate", WORKERS, *roles, "--autopilot", "act" if self.piloted else "off"]


@dataclass(frozen=True)
class Result:
    phases: list[dict]
    moves: list[str]

    @property
    def good(self) -> list[int]:
        return [phase["good"] for phase in self.phases]


def measure(entrant: Entrant, arguments: argparse.Namespace) -> Result:
    with live_fleet(DEFAULT_SOURCE, *map(str, [*entrant.flags, "--slowdown", arguments.slowdown])) as fleet:
        load = (
            "--rate",
            arguments.rate / arguments.slowdown,
            "--duration",
            2 * arguments.phase,
            "--seed",
            arguments.seed,
        )
        run = fleet.run("bench", "--profile", "shift", *load, "--max-in-flight", 2048, "--timeout", 300)
        moves = [operation["reason"] for operation in fleet.run("operations")["operations"]]
    print(f"{entrant.name}: done", file=sys.stderr)
    return Result(run["phases"], moves)


def report(results: dict[Entrant, Result], duration_s: float) -> bool:
    """Goodput is over the time in which requests arrived, so that a slow drain is not counted against a fleet twice."""
    print(
        "| SIMULATED fleet | Good in `summarize` | Good in `write` | Goodput/s | Client's lag, p99 |\n"
        + "|---" * 5
        + "|"
    )
    for entrant, result in results.items():
        phases = " | ".join(f"{phase['good']} of {phase['requests']}" for phase in result.phases)
        lag_ms = max(phase["send_lag_ms"]["p99"] for phase in result.phases)
        print(f"| {entrant.name} | {phases} | {sum(result.good) / duration_s:.2f} | {lag_ms:.0f} ms |")
    (piloted,) = [result for entrant, result in results.items() if entrant.piloted]
    fixed = [result.good for entrant, result in results.items() if not entrant.piloted]
    over_fixed = sum(piloted.good) / max(1, *map(sum, fixed))
    of_best = [good / max(1, *others) for good, *others in zip(piloted.good, *fixed, strict=True)]
    of_all = sum(piloted.good) / sum(phase["requests"] for phase in piloted.phases)
    print(f"\nThe autopilot's goodput is {over_fixed:.2f} times the best fixed split's.")
    print(f"It is {' and '.join(f'{share:.0%}' for share in of_best)} of the best split's in each phase.")
    print(f"It is {of_all:.0%} of the arrivals, which nothing can exceed.")
    print(*(f"- {move}" for move in piloted.moves), sep="\n")
    return over_fixed > 1 and min(of_best) >= MARK


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefill", type=int, nargs="+", default=[0, 8, 9, 10, 11, 12, 13], help="0 is all mixed")
    parser.add_argument("--rate", type=float, default=30, help="requests a second, at a slowdown of 1")
    parser.add_argument("--slowdown", type=float, default=6)
    parser.add_argument("--phase", type=float, default=90, help="seconds")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=4, help="fleets")
    arguments = parser.parse_args()
    entrants = [Entrant(WORKERS // 2, piloted=True), *map(Entrant, arguments.prefill)]
    with ThreadPoolExecutor(arguments.at_once) as pool:
        results = dict(zip(entrants, pool.map(lambda entrant: measure(entrant, arguments), entrants), strict=True))
    sys.exit(not report(results, 2 * arguments.phase))


if __name__ == "__main__":
    main()
