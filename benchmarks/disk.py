"""The disk tier's rate for one prompt, beside plain direct reads of the same files, and the time its index takes."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path

from stoker_core.cache_report import TierBudget
from stoker_core.tiers.tier import Link, Pieces
from stoker_engine.disk.files import aligned_memory, opened
from stoker_engine.disk.tier import DiskTier

BLOCK_BYTES = 737_280  # 16 tokens of SmolLM2-135M
PROMPT_BLOCKS = 250
CALL_BYTES = 8 << 20
BUDGET = TierBudget(disk_bytes=64 << 30, node_disk_bytes=64 << 30)
NOISE = memoryview(os.urandom(CALL_BYTES))


@asynccontextmanager
async def running(directory: str, block_bytes: int) -> AsyncIterator[DiskTier]:
    tier = DiskTier([directory], f"blocks-of-{block_bytes}", block_bytes, BUDGET)
    task = asyncio.create_task(tier.run(lambda name: None))
    try:
        while not tier.usable:
            if warning := tier.report().warning:
                raise SystemExit(warning)
            await asyncio.sleep(0.001)
        yield tier
    finally:
        task.cancel()
        await asyncio.wait([task])


async def write_prompt(tier: DiskTier, blocks: int, block_bytes: int) -> list[bytes]:
    async def fill(pieces: Pieces) -> None:
        for piece in pieces:
            piece[:] = NOISE[: len(piece)]

    names = [os.urandom(16) for _ in range(blocks)]
    links = [Link(name, parent) for parent, name in pairwise([None, *names])]
    while links:
        count = min(await tier.room(), CALL_BYTES // block_bytes)
        await tier.write(links[:count], fill)
        links = links[count:]
    return names


async def read_prompt(tier: DiskTier, names: list[bytes]) -> None:
    while names:
        async with tier.read(names[: CALL_BYTES // BLOCK_BYTES]) as pieces:
            if not pieces:
                raise SystemExit(f"a block did not come back: {tier.report().warning}")
            names = names[sum(map(len, pieces)) // BLOCK_BYTES :]


async def read_plainly(directory: str) -> None:
    memory = aligned_memory(CALL_BYTES)
    for path in Path(directory).rglob("*.blocks"):
        with opened(path, os.O_RDONLY | os.O_DIRECT) as descriptor:
            while os.readv(descriptor, [memory]):
                pass


async def measure(directory: str, index_blocks: int) -> None:
    async with running(directory, BLOCK_BYTES) as tier:
        names = await write_prompt(tier, PROMPT_BLOCKS, BLOCK_BYTES)
    async with running(directory, BLOCK_BYTES) as tier:
        for label, read in (("tier", lambda: read_prompt(tier, names)), ("plain", lambda: read_plainly(directory))):
            times_s = []
            for _ in range(7):
                began_s, began_cpu_s = time.perf_counter(), time.process_time()
                await read()
                times_s.append((time.perf_counter() - began_s, time.process_time() - began_cpu_s))
            wall_s, cpu_s = map(statistics.median, zip(*times_s, strict=True))
            rate = PROMPT_BLOCKS * BLOCK_BYTES / wall_s / 1e6
            print(f"{label}: 4,000 tokens in {wall_s * 1e3:.0f} ms, {rate:,.0f} MB/s, {cpu_s * 1e3:.0f} ms of CPU")
    async with running(directory, 16) as tier:  # loading reads no block, so their size does not matter
        for _ in range(index_blocks // PROMPT_BLOCKS):
            await write_prompt(tier, PROMPT_BLOCKS, 16)
    began_s = time.perf_counter()
    async with running(directory, 16) as tier:
        print(f"index: {len(tier.names()):,} blocks in {time.perf_counter() - began_s:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, help="a directory on the volume to measure")
    parser.add_argument("--index-blocks", type=int, default=340_000, help="the default is 250 GB of SmolLM2-135M")
    arguments = parser.parse_args()
    if arguments.dir and not arguments.dir.is_dir():
        parser.error(f"{arguments.dir} is not a directory")
    with tempfile.TemporaryDirectory(dir=arguments.dir) as directory:
        asyncio.run(measure(directory, arguments.index_blocks))


if __name__ == "__main__":
    main()
