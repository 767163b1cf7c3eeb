"""A seek in 48 hours of history, from Enter to the painted screen: `history.py [--help]`.

A minute of a simulated fleet under traffic is written over and over, by the real recorder in virtual time. The real
console then seeks in it through the lead's agent: first with that agent's node alone, as on a host of its own, and then
with the whole simulation, where the lead shares its event loop with every other agent and worker.
"""

import argparse
import asyncio
import itertools
import math
import random
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from live_fleet import busy_simulation
from stoker_agent.recorder.tape import Take, Tape
from stoker_agent.recorder.thinning import frame_interval_s
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import HistoryEntry
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.history.frames import pack_view
from stoker_fleet.history.past import HISTORY_FILE
from stoker_fleet.history.times import iso_time
from stoker_fleet.history.traffic_rows import row_of
from stoker_fleet.timeline import EntryKind, TimelineEntry
from stoker_fleet.view import FleetView
from terminal import console_on

_LIMIT_MS = 300
_ONE_NODE = 8  # workers
_WARM_UP_S, _VIEWS = 30, 15
_ALERT_EVERY_S, _EVENT_EVERY_S = 4 * 3600, 60  # an alert keeps full detail around it
_PATIENCE_S = 60.0


async def _watch(fleet_file: Path) -> list[FleetView]:
    async with connect(load_fleet(fleet_file)) as client, client.following():
        await asyncio.sleep(_WARM_UP_S)
        views = []
        for _ in range(_VIEWS):
            await asyncio.sleep(2)
            views.append(client.view())
        return views


def _record(path: Path, views: list[FleetView], since: int, until: int) -> None:
    for old in path.parent.glob(f"{path.name}*"):
        old.unlink()
    frames, samples = itertools.cycle(map(pack_view, views)), itertools.cycle(views[-1].traffic)
    tape, step_s = Tape(path, HistoryEntry()), int(frame_interval_s(len(views[0].workers)))
    for at in range(since, until, step_s):
        rows = [row_of("node-0", replace(next(samples), second=second)) for second in range(at - step_s, at)]
        entries = [
            TimelineEntry(at, kind, "worker-1", "for the benchmark", node="node-0", key=f"{kind}-{at}")
            for kind, every_s in ((EntryKind.ALERT, _ALERT_EVERY_S), (EntryKind.EVENT, _EVENT_EVERY_S))
            if (at - since) % every_s == 0
        ]
        first_at = tape.write(Take(at, step_s, *next(frames), rows, entries))
    tape.close()
    print(f"  {(until - (first_at or until)) / 3600:.1f} hours kept, in {path.stat().st_size / 2**20:,.0f} MiB")


def _seek_times_ms(fleet_file: Path, since: int, until: int, seeks: int) -> list[float]:
    times_ms = []
    with console_on(fleet_file, 200, 50) as terminal:

        def shows(words: str) -> bool:
            return any(words in line for line in terminal.text().values())

        terminal.until(lambda: shows("ready"), _PATIENCE_S)
        terminal.watch(5)
        for at in random.Random(0).sample(range(since, until - 600, 601), seeks):
            when = iso_time(at)
            terminal.type(f":replay {when}")
            terminal.watch(0.5)
            taken_s = terminal.press("\r", lambda: terminal.text()[1].partition(" UTC")[0].partition("REPLAY")[2], 10)
            if taken_s is None or shows(" GAP ") or not shows("Workers · "):
                raise RuntimeError(f"{when} was not shown:\n" + "\n".join(terminal.text().values()))
            times_ms.append(1000 * taken_s)
    return sorted(times_ms)


def _report(what: str, times_ms: list[float]) -> float:
    """Returns the p95."""
    median_ms, p95_ms = times_ms[len(times_ms) // 2], times_ms[math.ceil(0.95 * len(times_ms)) - 1]
    print(f"  {what}: median {median_ms:.0f} ms, p95 {p95_ms:.0f}, most {times_ms[-1]:.0f}; limit {_LIMIT_MS}")
    return p95_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="*", default=[100, 1000], help="simulated fleets' sizes")
    parser.add_argument("--hours", type=float, default=48)
    parser.add_argument("--seeks", type=int, default=40)
    options = parser.parse_args()
    worst_ms = 0.0
    for workers in options.workers:
        print(f"{options.hours:g} hours of {workers:,} SIMULATED workers")
        with tempfile.TemporaryDirectory() as state:
            with busy_simulation(workers, state) as fleet:
                views = asyncio.run(_watch(fleet.file))
            until = int(time.time()) // 60 * 60 - 120
            since = until - int(options.hours * 3600)
            _record(Path(state, "nodes/node-0", HISTORY_FILE), views, since, until)
            with busy_simulation(_ONE_NODE, state) as fleet:
                times_ms = _seek_times_ms(fleet.file, since + 3600, until, options.seeks)
            worst_ms = max(worst_ms, _report("from a lead with a process of its own", times_ms))
            with busy_simulation(workers, state) as fleet:
                times_ms = _seek_times_ms(fleet.file, since + 3600, until, options.seeks)
            _report("from a lead inside the whole simulation", times_ms)
    sys.exit(worst_ms >= _LIMIT_MS)


if __name__ == "__main__":
    main()
