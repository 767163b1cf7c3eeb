"""What a simulated fleet costs the real host: its share of one core, idle and with more load than it can take."""

import resource
import time
from collections.abc import Callable

import psutil

from live_fleet import LiveFleet, live_fleet

_IDLE_S = 15.0
_SETTLE_S = 5.0
_RATE_PER_S = 16
_DURATION_S = 60


def _cpu_s(fleet: LiveFleet) -> Callable[[], dict[str, float]]:
    status = fleet.status()
    pids = {"simulation": status["nodes"][0]["pid"], "gateway": status["gateways"][0]["pid"], "up": fleet.pid}

    def read() -> dict[str, float]:
        commands = resource.getrusage(resource.RUSAGE_CHILDREN)
        times = {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}
        return times | {"bench": commands.ru_utime + commands.ru_stime}

    return read


def _measure(title: str, fleet: LiveFleet, work: Callable[[], object]) -> None:
    read = _cpu_s(fleet)
    time.sleep(_SETTLE_S)
    before, started_s = read(), time.monotonic()
    work()
    shares = {name: (cpu_s - before[name]) / (time.monotonic() - started_s) for name, cpu_s in read().items()}
    parts = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
    resident_mib = psutil.Process(fleet.status()["nodes"][0]["pid"]).memory_info().rss / 2**20
    print(f"{title}: {sum(shares.values()):.0%} of a core ({parts})")
    print(f"  ready in {fleet.ready_s:.1f} s; the simulation holds {resident_mib:.0f} MiB")


def _saturate(fleet: LiveFleet) -> None:
    result = fleet.run("bench", "--profile", "shift", "--rate", _RATE_PER_S, "--duration", _DURATION_S, "--seed", 0)
    for phase in result["phases"]:
        print(f"  {phase['name']}: {phase['good']} of {phase['requests']} met the targets, errors {phase['errors']}")


def main() -> None:
    with live_fleet("simulated-70b", "--simulate", "16", "--autopilot", "off") as fleet:
        _measure(f"16 workers, shift at {_RATE_PER_S}/s", fleet, lambda: _saturate(fleet))
    for workers in (16, 64, 256):
        with live_fleet("simulated-70b", "--simulate", str(workers)) as fleet:
            _measure(f"{workers} workers, idle", fleet, lambda: time.sleep(_IDLE_S))


if __name__ == "__main__":
    main()
