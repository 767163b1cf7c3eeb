"""What the real `stoker console` costs in a terminal, and what an idle agent costs: `console.py [--help]`.

The console runs in a pseudo-terminal, on a simulated fleet under traffic. Times are taken on the terminal's side.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import psutil

from live_fleet import SMALL_MODEL, LiveFleet, busy_simulation, live_fleet
from terminal import Terminal, console_on

_SCREENS = ("Fleet", "Pools", "Models", "Operations", "Cache", "Incidents", "Nodes", "Requests", "Transfers", "Logs")
_PATIENCE_S = 60.0
_NO_EFFECT_S = 2.0
_SETTLE_S = 5.0
_WARM_UP_S = 30.0


def _report(what: str, value: float, limit: float, unit: str, note: str = "") -> bool:
    print(
        f"  {what:<34}{value:7.1f} {unit:<4} limit {limit:<4g}{'ok' if value < limit else 'OVER':<6}{note}", flush=True
    )
    return value < limit


def _cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _cpu_percent(terminal: Terminal, seconds: float) -> float:
    before_s = _cpu_s(terminal.process)
    terminal.watch(seconds)
    return 100 * (_cpu_s(terminal.process) - before_s) / seconds


def _first_paint(terminal: Terminal, started_s: float, workers: int) -> bool:
    def has_every_worker() -> bool:
        return any(f"Workers · {workers:,} ready" in line for line in terminal.text().values())

    if (painted_s := terminal.until(has_every_worker, _PATIENCE_S)) is None:
        raise RuntimeError("the console never showed every worker ready:\n" + "\n".join(terminal.text().values()))
    note = f"{_cpu_s(terminal.process):.1f} s of CPU"
    return _report("first paint, with every worker", painted_s - started_s, 2, "s", note)


def _keys(terminal: Terminal, number: int, presses: int) -> list[float]:
    """Opening the screen, and moving in its list if it has one. Ends on that screen."""
    key, away = str(number % 10), "3" if number != 3 else "4"

    def reopen() -> float:
        terminal.press(away, terminal.tabs, _NO_EFFECT_S)
        return terminal.press(key, terminal.tabs, _PATIENCE_S) or _PATIENCE_S

    times_s = [reopen() for _ in range(max(1, presses // 4))]
    has_list = True
    while len(times_s) < presses:
        moved_s = terminal.press("jk"[len(times_s) % 2], terminal.cursor, _NO_EFFECT_S) if has_list else None
        has_list = moved_s is not None
        times_s.append(moved_s or reopen())
    return sorted(times_s)


def _measure_console(fleet_file: Path, workers: int, options: argparse.Namespace) -> list[bool]:
    started_s = time.perf_counter()
    with console_on(fleet_file, options.columns, options.rows) as terminal:
        passed = [_first_paint(terminal, started_s, workers)]
        terminal.watch(_SETTLE_S)
        for number, name in enumerate(_SCREENS, 1):
            times_s = _keys(terminal, number, options.keys)
            p95_ms = 1000 * times_s[math.ceil(0.95 * len(times_s)) - 1]
            note = f"median {1000 * times_s[len(times_s) // 2]:.0f} ms, most {1000 * times_s[-1]:.0f}"
            passed.append(_report(f"{name}: key to paint, p95", p95_ms, 100, "ms", note))
            passed.append(_report(f"{name}: CPU", _cpu_percent(terminal, options.seconds), 10, "%"))
        if options.soak:
            passed.append(_memory(terminal, options.soak))
    return passed


def _memory(terminal: Terminal, seconds: float) -> bool:
    """Judged over the second half, since the agents' five minutes of history fill up in the first."""
    terminal.press("1", terminal.tabs, _PATIENCE_S)
    sizes_mib = []
    for wait_s in (0, seconds / 2, seconds / 2):
        terminal.watch(wait_s)
        sizes_mib.append(terminal.process.memory_info().rss / 2**20)
    note = f"{' → '.join(f'{size:.0f}' for size in sizes_mib)} MiB over {seconds:g} s"
    return _report("memory growth in the second half", 100 * (sizes_mib[2] / sizes_mib[1] - 1), 2, "%", note)


def _measure_agents(fleet: LiveFleet, seconds: float) -> list[bool]:
    agents = {node["id"]: psutil.Process(node["pid"]) for node in fleet.status()["nodes"]}
    time.sleep(_SETTLE_S)
    before_s = {name: _cpu_s(process) for name, process in agents.items()}
    time.sleep(seconds)
    percents = {name: 100 * (_cpu_s(process) - before_s[name]) / seconds for name, process in agents.items()}
    jobs = ["lead and gateway", *["a worker only"] * len(percents)]
    return [_report(f"{name} ({job}): CPU", percents[name], 2, "%") for name, job in zip(percents, jobs, strict=False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[100, 1000], help="simulated fleets' sizes")
    parser.add_argument("--columns", type=int, default=200)
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--keys", type=int, default=40, help="on each screen")
    parser.add_argument("--seconds", type=float, default=10, help="of each screen's CPU")
    parser.add_argument("--soak", type=float, default=300, help="seconds to watch the memory for; 0 skips it")
    parser.add_argument("--agent-seconds", type=float, default=60, help="of idle real agents; 0 skips them")
    parser.add_argument("--model", default=SMALL_MODEL, help="for the real agents' workers")
    options = parser.parse_args()
    passed = []
    for workers in options.workers:
        with busy_simulation(workers) as fleet:
            print(f"The console at {options.columns}x{options.rows}, on {workers:,} SIMULATED workers under traffic")
            time.sleep(_WARM_UP_S)
            passed += _measure_console(fleet.file, workers, options)
    if options.agent_seconds:
        with live_fleet(options.model) as fleet:
            print("Idle real agents, with the recorder and the incident rules on")
            passed += _measure_agents(fleet, options.agent_seconds)
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
