"""How long a role change takes, and how long a stream pauses when its worker is drained or killed."""

import asyncio
import itertools
import os
import random
import signal
import sys
import time
from collections.abc import Awaitable, Callable

import aiohttp

from live_fleet import SMALL_MODEL, LiveFleet, live_fleet, spread
from stoker_core.protocol import Role
from stoker_fleet.action import Action, Verb
from stoker_fleet.client.fleet_client import FleetClient, connect
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.state import State, WorkerStatus

ROUNDS = 5
PROMPT_TOKENS = 256
DISTURB_AT_TOKEN = 32
ROLE_LIMIT_S = 1.0
CRASH_LIMIT_S = 2.0  # beyond the recompute
CHANCE = random.Random(0)


class Bench:
    def __init__(self, fleet: LiveFleet, client: FleetClient, session: aiohttp.ClientSession) -> None:
        self.fleet, self.client, self.session = fleet, client, session

    async def stream(self, disturb: Callable[[WorkerStatus], Awaitable[None]]) -> float:
        """The longest gap between a stream's tokens from the disturbance on."""
        workers = await self.settled()
        prompt = CHANCE.choices(range(100, 40_000), k=PROMPT_TOKENS)
        # Log-probabilities make every token a chunk, even one that completes no character.
        body = {"model": "model", "prompt": prompt, "max_tokens": 96, "ignore_eos": True, "stream": True, "logprobs": 0}
        times_s = []
        async with self.session.post("/v1/completions", json=body) as response, asyncio.TaskGroup() as tasks:
            async for line in response.content:
                if line.startswith(b'data: {"id"'):
                    times_s.append(time.perf_counter())
                    if len(times_s) == DISTURB_AT_TOKEN:
                        tasks.create_task(disturb(workers[response.headers["x-stoker-decode"]]))
        assert len(times_s) >= 96, "the stream was cut"
        return max(later - earlier for earlier, later in itertools.pairwise(times_s[DISTURB_AT_TOKEN - 1 :]))

    async def settled(self) -> dict[str, WorkerStatus]:
        while True:
            view = await self.client.refresh()
            routed = view.gateways[0].report.workers
            if all(worker.state is State.READY and worker.id in routed for worker in view.workers):
                return {worker.id: worker for worker in view.workers}
            await asyncio.sleep(0.1)

    async def role_change_s(self) -> float:
        """On a busy worker, from asking the agent until the gateway routes by the new role."""
        taken_s = []

        async def change(worker: WorkerStatus) -> None:
            started_s = time.perf_counter()
            await self.client.set_role(worker, Role.DECODE)
            while f'role="decode",worker="{worker.id}"' not in await (await self.session.get("/metrics")).text():
                await asyncio.sleep(0.002)
            taken_s.append(time.perf_counter() - started_s)
            await self.client.set_role(worker, Role.MIXED)

        await self.stream(change)
        return taken_s[0]

    async def drain_pause_s(self) -> float:
        pause_s = await self.stream(lambda worker: self.client.act(Action(Verb.DRAIN, worker.node)))
        for node in self.client.config.nodes:
            await self.client.act(Action(Verb.UNCORDON, node.id))
        return pause_s

    async def crash_pause_s(self) -> float:
        async def kill(worker: WorkerStatus) -> None:
            os.kill(worker.pid, signal.SIGKILL)

        return await self.stream(kill)

    async def recompute_s(self) -> float:
        await self.settled()
        return self.fleet.stream(CHANCE.choices(range(100, 40_000), k=PROMPT_TOKENS + DISTURB_AT_TOKEN), 1).ttft_s


async def measure(fleet: LiveFleet) -> bool:
    async with connect(load_fleet(fleet.file)) as client, aiohttp.ClientSession(fleet.url) as session:
        bench = Bench(fleet, client, session)
        parts = {
            "role change": bench.role_change_s,
            "longest gap, undisturbed": lambda: bench.stream(lambda _: asyncio.sleep(0)),
            "pause for a drain": bench.drain_pause_s,
            "pause for SIGKILL": bench.crash_pause_s,
            "recomputing that context": bench.recompute_s,
        }
        results = {name: [await part() for _ in range(ROUNDS)] for name, part in parts.items()}
    for name, values_s in results.items():
        print(f"{name}: {spread([1000 * each for each in values_s])} ms")
    beyond_recompute_s = max(results["pause for SIGKILL"]) - min(results["recomputing that context"])
    return max(results["role change"]) < ROLE_LIMIT_S and beyond_recompute_s < CRASH_LIMIT_S


if __name__ == "__main__":
    with live_fleet(SMALL_MODEL, "--mixed", "2") as running:
        met = asyncio.run(measure(running))
    print("every mark is met" if met else "a mark was missed")
    sys.exit(0 if met else 1)
