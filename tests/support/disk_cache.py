"""Drives a disk tier with blocks whose bytes follow from their names. Run as a program, it is one worker."""

import asyncio
import hashlib
import itertools
import os
import sys
from contextlib import asynccontextmanager, suppress

from stoker_core.cache_report import TierBudget
from stoker_core.tiers.tier import Link, each_block
from stoker_engine.disk.tier import DiskTier

KIB, MIB = 1 << 10, 1 << 20
BLOCK_BYTES = 4 * KIB


def budget(disk_bytes, node_disk_bytes=None, bytes_per_s=0):
    node_disk_bytes = disk_bytes if node_disk_bytes is None else node_disk_bytes
    return TierBudget(disk_bytes=disk_bytes, node_disk_bytes=node_disk_bytes, disk_write_bytes_per_s=bytes_per_s)


def chain(label, blocks, after=()):
    names = list(after)
    for _ in range(blocks):
        names.append(hashlib.sha256(f"{label}".encode() + b"".join(names[-1:])).digest()[:16])
    return names


def content(name, block_bytes):
    return (name * (block_bytes // len(name) + 1))[:block_bytes]


def bytes_on_disk(directory):
    """By length or by blocks, whichever is more, with the folders."""
    total = 0
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                status = entry.stat()
                total += max(status.st_size, status.st_blocks * 512) + (bytes_on_disk(entry) if entry.is_dir() else 0)
    return total


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.002)


class Driver:
    def __init__(self, tier, block_bytes):
        self.tier = tier
        self.block_bytes = block_bytes
        self.announced = set()  # what a gateway would believe

    def on_change(self, name):
        (self.announced.add if name in self.tier else self.announced.discard)(name)

    @property
    def warning(self):
        return self.tier.report().warning or ""

    async def write(self, links):
        async def fill(pieces):
            for link, block in zip(links, each_block(pieces, self.block_bytes), strict=False):
                block[:] = content(link.name, self.block_bytes)

        await self.tier.write(links, fill)

    async def put(self, names):
        self.tier.touch(names)
        links = [Link(name, parent) for parent, name in itertools.pairwise([None, *names]) if name not in self.tier]
        while links:
            count = await asyncio.wait_for(self.tier.room(), 60)
            await self.write(links[:count])
            links = links[count:]

    async def get(self, names):
        """How many blocks came back. Each must be right."""
        got = 0
        while got < len(names):
            async with self.tier.read(names[got:]) as pieces:
                for block in each_block(pieces, self.block_bytes):
                    assert bytes(block) == content(names[got], self.block_bytes)
                    got += 1
                if not pieces:
                    break
        return got

    async def flushed(self):
        await until(lambda: not self.tier._index.buffered)


@asynccontextmanager
async def running(dirs, limits, worker_id="w0", block_bytes=BLOCK_BYTES, ready=True, **options):
    dirs = dirs if isinstance(dirs, list) else [dirs]
    driver = Driver(DiskTier([str(path) for path in dirs], worker_id, block_bytes, limits, **options), block_bytes)
    task = asyncio.create_task(driver.tier.run(driver.on_change))
    try:
        if ready:
            await until(lambda: driver.tier.usable or task.done())
        yield driver
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def _work(directory, worker_id, share_bytes, cap_bytes, prompts):
    """Write prompts of 16 blocks, say so, then wait to be killed, or for the test to end."""
    async with running(directory, budget(int(share_bytes), int(cap_bytes)), worker_id, ready=False) as driver:

        async def write_prompts():
            for number in range(int(prompts)):
                await driver.put(chain((worker_id, number), 16))
            print("written", flush=True)

        writing = asyncio.create_task(write_prompts())
        await asyncio.to_thread(sys.stdin.read)
        writing.cancel()


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:]))
