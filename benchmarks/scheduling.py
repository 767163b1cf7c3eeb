"""The host's work for one decode step, by the number of running requests. No model runs.

It is the real scheduler and batch builder, overlapped and padded as on a GPU, with Llama 8B's cache. Contexts are of
all lengths, so a sixteenth of the streams begins a block at every step, and as many have one named and published.
"""

import argparse
import gc
import random
import statistics
import sys
import time
from collections import deque
from itertools import count

import torch

from live_fleet import spread
from stoker_core.garbage import collect_seldom
from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.parallel.kv_parts import KvPart
from stoker_core.protocol import Submit
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.cadence import Overlapped
from stoker_core.scheduling.plan import Plan, Sampled
from stoker_core.scheduling.scheduler import Scheduler
from stoker_engine.batch import BatchBuilder

KV_FORMAT = KvFormat("0" * 64, "bfloat16", 16, (CacheGroup("full", 32, 8, 128),))
SIZES = (256, 640, 1280, 2560)
LIMIT_MS = 1.0
CONTEXT_TOKENS = 4096
STEPS = 32  # a round
_STEP_TOKENS = 8192
_NOISE = 1.1  # allowed on top of linear growth


class Host:
    def __init__(self, streams: int) -> None:
        chance, self._streams = random.Random(0), streams
        cache = KvCache(KV_FORMAT, streams * KV_FORMAT.blocks_for(CONTEXT_TOKENS))
        self._scheduler = Scheduler(cache, streams, lambda *_: None, cadence=Overlapped())
        part = KvPart((range(32),), range(8), range(KV_FORMAT.block_size), False, KV_FORMAT)
        self._batches = BatchBuilder(KV_FORMAT, part, None, streams, CONTEXT_TOKENS, torch.device("cpu"))
        self._in_flight: deque[Plan] = deque()
        for index in range(streams):
            prompt = chance.choices(range(128_256), k=chance.randrange(100, 1000))
            self._scheduler.add(Submit(str(index), prompt, len(prompt), CONTEXT_TOKENS - len(prompt)))
        while not self._step():
            pass

    def round_ms(self) -> list[float]:
        """The means for scheduling, building and booking the result."""
        steps = [self._step() for _ in range(STEPS)]
        return [1000 * statistics.fmean(part) for part in zip(*steps, strict=True)]

    def lines_per_request(self) -> float:
        """Of Python, in a step. Unlike time, it does not change as the requests outgrow the processor's caches."""
        events = count()

        def trace(*_: object) -> object:
            next(events)
            return trace

        sys.settrace(trace)
        self.round_ms()
        sys.settrace(None)
        return next(events) / STEPS / self._streams

    @torch.inference_mode()
    def _step(self) -> tuple[float, float, float] | None:
        """None unless every request decoded."""
        began_s = time.perf_counter()
        plan = self._scheduler.schedule(_STEP_TOKENS)
        scheduled_s = time.perf_counter()
        decodes = len(plan.work) == self._streams and all(len(work.token_ids) == 1 for work in plan.work)
        self._batches.build(plan, self._streams if decodes else None)
        built_s = time.perf_counter()
        self._in_flight.append(plan)
        if len(self._in_flight) < Overlapped.depth:
            return None
        ended = self._in_flight.popleft()
        self._scheduler.update(ended, {work.slot: Sampled([7]) for work in ended.work if work.samples})
        return (scheduled_s - began_s, built_s - scheduled_s, time.perf_counter() - built_s) if decodes else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, choices=range(1, 51), default=15, metavar="1..50")
    rounds = parser.parse_args().rounds
    collect_seldom()  # as a worker does
    torch.set_num_threads(1)
    hosts = [Host(size) for size in SIZES]
    gc.freeze()
    by_size = list(zip(*([host.round_ms() for host in hosts] for _ in range(rounds)), strict=True))
    print(f"ms a step: median (range) of {rounds} rounds, the sizes turn about")
    met, firsts = [], [scheduling + building for scheduling, building, _ in by_size[0]]
    for size, host, times in zip(SIZES, hosts, by_size, strict=True):
        scheduling, building, booking = zip(*times, strict=True)
        totals = [a + b for a, b in zip(scheduling, building, strict=True)]
        growth = [total / first * SIZES[0] / size for total, first in zip(totals, firsts, strict=True)]
        print(
            f"{size:5} requests: {spread(totals, 2)} to schedule and build ({statistics.median(building):.2f} of it), "
            f"{spread(growth, 2)} of linear; {statistics.median(booking):.2f} more to book the tokens; "
            f"{host.lines_per_request():.0f} lines of Python a request"
        )
        met.append(statistics.median(growth) <= _NOISE)
    met.append(statistics.median(firsts) < LIMIT_MS)
    print("every mark is met" if all(met) else "a mark was missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
