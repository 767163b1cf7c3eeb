"""From process start to first token with the weights out of the page cache, beside the disk's raw rate. Linux only.

The rate is that of the loading phase. Memory that is faulted in while torch is imported counts under "starting",
so judge a change by the time to the first token too.
"""

import argparse
import mmap
import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from live_fleet import SMALL_MODEL, live_fleet, peak_resident_bytes, spread
from stoker_core.checkpoint.source import open_checkpoint

PIECE_BYTES = 16 * 2**20
START_LIMIT_S = 20
RATE_FLOOR = 0.8
MEMORY_LIMIT = 1.2  # times the weights, beyond the runtime


def evict(shards: list[Path]) -> None:
    for shard in shards:
        with shard.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def raw_bytes_per_s(shards: list[Path], readers: int) -> float:
    """Direct reads into buffers that are used again: nothing but the disk."""
    pieces = [(shard, offset) for shard in shards for offset in range(0, shard.stat().st_size, PIECE_BYTES)]

    def read(reader: int) -> int:
        total = 0
        with mmap.mmap(-1, PIECE_BYTES) as buffer:
            for shard, offset in pieces[reader::readers]:
                descriptor = os.open(shard, os.O_RDONLY | os.O_DIRECT)
                total += os.preadv(descriptor, [buffer], offset)
                os.close(descriptor)
        return total

    started_s = time.perf_counter()
    with ThreadPoolExecutor(readers) as pool:
        return sum(pool.map(read, range(readers))) / (time.perf_counter() - started_s)


def fresh_memory_bytes_per_s(size_bytes: int) -> float:
    """The other ceiling: how fast this machine hands out pages that nobody has touched, with no disk involved."""
    time.sleep(6)  # a virtual machine may give freed pages back to its host, and a starting worker finds them so
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    parts = np.array_split(np.frombuffer(memory, np.uint8), 8)
    started_s = time.perf_counter()
    with ThreadPoolExecutor(len(parts)) as pool:
        list(pool.map(lambda part: part[:: mmap.PAGESIZE].fill(1), parts))
    return size_bytes / (time.perf_counter() - started_s)


def start(source: str) -> tuple[float, dict, int]:
    """Seconds from running `stoker up` to the first token, the worker's status, and its peak resident bytes."""
    with live_fleet(source, "--mixed", "1") as fleet:
        first_token_s = fleet.ready_s + fleet.stream(list(range(100, 116)), 1).ttft_s
        (worker,) = fleet.status()["workers"]
        return first_token_s, worker, peak_resident_bytes(worker["pid"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    shards = sorted({tensor.file for tensor in open_checkpoint(arguments.model).tensors.values()})
    _, small, small_peak_bytes = start(SMALL_MODEL)
    runtime_bytes = small_peak_bytes - small["weight_bytes"]

    rounds = []
    for _ in range(arguments.rounds):
        evict(shards)
        memory_rate = fresh_memory_bytes_per_s(sum(shard.stat().st_size for shard in shards))
        raw_rate = max(raw_bytes_per_s(shards, readers) for readers in (1, 8))
        first_token_s, worker, peak_bytes = start(arguments.model)
        rate = worker["weight_bytes"] / worker["start_phases_s"]["loading"]
        rounds.append(
            {
                "first token, s": first_token_s,
                **{f"  {phase}, s": seconds for phase, seconds in worker["start_phases_s"].items()},
                "loading, GB/s": rate / 1e9,
                "raw disk, GB/s": raw_rate / 1e9,
                "fresh memory, GB/s": memory_rate / 1e9,
                "rate over raw": rate / raw_rate,
                "peak less runtime, over weights": (peak_bytes - runtime_bytes) / worker["weight_bytes"],
            }
        )
    print(f"{worker['weight_bytes'] / 1e9:.2f} GB of weights; the runtime takes {runtime_bytes / 1e9:.2f} GB")
    for name in rounds[-1]:
        print(f"{name}: {spread([each[name] for each in rounds], 2)}")
    middle = {name: statistics.median(each[name] for each in rounds) for name in rounds[-1]}
    met = (
        middle["first token, s"] < START_LIMIT_S
        and middle["rate over raw"] >= RATE_FLOOR
        and middle["peak less runtime, over weights"] < MEMORY_LIMIT
    )
    print("every mark is met" if met else "a mark was missed")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
