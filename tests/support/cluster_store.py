"""A real Mooncake Store on loopback, run by the code that agents run it with, and tiers that use it."""

import asyncio
import os
import random
import signal
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import aiohttp

from stoker_agent.cluster_cache.parts import SSD_FOLDER, cluster_parts
from stoker_agent.host.real_machine import start_process
from stoker_agent.host.supervisor import NodeContext
from stoker_agent.node import stop_leftovers
from stoker_agent.store import open_store
from stoker_core.auth import bearer
from stoker_core.tiers.tier import Link
from stoker_engine.cluster.tier import ClusterTier
from stoker_fleet.config import ClusterCacheEntry, FleetConfig, NodeEntry
from stoker_fleet.state import State

MIB = 2**20
BLOCK_BYTES = 64 * 1024
_TOKEN = "token"


async def until(probe):
    async with asyncio.timeout(60):
        while not (result := await answer if asyncio.iscoroutine(answer := probe()) else answer):
            await asyncio.sleep(0.05)
    return result


def chain(tag, blocks):
    return [random.Random(f"{tag}/{index}").randbytes(16) for index in range(blocks)]


def content(name):
    return random.Random(name).randbytes(256) * (BLOCK_BYTES // 256)


async def write(tier, names):
    """Returns once the tier has sent them, or given up."""

    def settled_blocks():
        report = tier.report()
        return report.written_bytes // BLOCK_BYTES + report.dropped_blocks

    links, settled = list(map(Link, names, [None, *names])), settled_blocks()
    while links and (room := await tier.room()):
        batch, links = links[:room], links[room:]

        async def fill(pieces, batch=batch):
            for piece, link in zip(pieces, batch, strict=True):
                piece[:] = content(link.name)

        await tier.write(batch, fill)
    await until(lambda: not tier.usable or settled_blocks() >= settled + len(names) - len(links))


async def read(tier, names):
    """How many leading blocks come back. Each must be right."""
    count = 0
    while count < len(names):
        async with tier.read(names[count:]) as pieces:
            assert all(piece == content(name) for piece, name in zip(pieces, names[count:], strict=False))
            if not pieces:
                break
            count += len(pieces)
    return count


async def gives_all(tier, names):
    return await read(tier, names) == len(names)


async def round_trip(tier, names):
    await until(lambda: tier.usable)
    await write(tier, names)
    return await gives_all(tier, names)


class Part:
    """One process. Nothing restarts it unless it is `supervised`."""

    def __init__(self, managed, spawn):
        self.managed, self._spawn, self._tasks = managed, spawn, []

    @property
    def pid(self):
        return self.managed.supervisor.process.pid

    def status(self):
        return self.managed.status()

    def supervise(self):
        self._tasks = [self._spawn(self.managed.supervisor.run()), self._spawn(self.managed.watch())]

    async def start(self):
        self.supervise()
        await until(lambda: self.status().state is State.READY)

    def abandon(self):
        for task in self._tasks:
            task.cancel()

    async def kill(self):
        self.abandon()
        os.kill(self.pid, signal.SIGKILL)
        await self.managed.supervisor.process.wait(0.02)
        self.managed.supervisor.process = None

    def freeze(self):
        self.abandon()
        os.kill(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)
        self.supervise()


class Store:
    def __init__(self, stack, session, directory, memory, ssd, nodes):
        self._stack = stack
        placeholder = stack.enter_context(socket.socket())  # keeps the port ours while the master is down
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{placeholder.getsockname()[1]}"
        entries = tuple(NodeEntry(f"node-{index}", f"http://127.0.0.1:{index + 1}") for index in range(nodes))
        cluster = ClusterCacheEntry(self.address, "node-0", memory, ssd)
        fleet = FleetConfig(version=1, models=(), nodes=entries, cluster_cache=cluster)
        parts = []
        for entry in entries:
            records = stack.enter_context(open_store(directory / entry.id))
            stack.push_async_callback(stop_leftovers, records)
            machine = SimpleNamespace(start=start_process)
            context = NodeContext(directory / entry.id, records, _TOKEN, lambda: None, machine)
            parts += cluster_parts(fleet, entry, context, session)
        self.master, *self.owners = (Part(part, self._spawn) for part in parts)
        self.ssd_folder = directory / "node-0" / SSD_FOLDER

    async def start(self):
        await asyncio.gather(self.master.start(), self.owners[0].start())

    def new_tier(self):
        tier = ClusterTier(self.address, "127.0.0.1", BLOCK_BYTES, "auto")
        self._spawn(tier.run(lambda name: None))
        return tier

    async def tier(self):
        tier = self.new_tier()
        await until(lambda: tier.usable)
        return tier

    async def metric(self, name):
        url = f"{self.master.managed.supervisor.record.url}/metrics"
        async with aiohttp.request("GET", url) as reply:
            lines = (await reply.text()).splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{"))]

    def _spawn(self, work):
        task = asyncio.create_task(work)
        self._stack.push_async_callback(_end, task)
        return task


async def _end(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


@asynccontextmanager
async def cluster_store(directory, memory=32 * MIB, ssd=0, nodes=1):
    """Nothing runs until it is started."""
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession(headers=bearer(_TOKEN)))
        yield Store(stack, session, directory, memory, ssd, nodes)
