"""The real dispatcher, router, workers, schedulers and transfers, over a toy model, a fake network and virtual time.

One seed decides every delay and fault, so a failure replays.
"""

import asyncio
import random
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field

import msgspec

from stoker_core.cache_report import TierBudget
from stoker_core.channel import HEARTBEAT_S
from stoker_core.protocol import Duty, FromWorker, Offer, Role, Sampling, Submit, ToWorker
from stoker_core.scheduling.cadence import ONE_AT_A_TIME
from stoker_core.scheduling.limits import Limits
from stoker_core.serving.peers import PeerSource
from stoker_core.serving.service import ServiceConfig, WorkerService
from stoker_core.serving.transfer import Chunk, TransferError
from stoker_core.tiers.hierarchy import LoopMemory, LowerTiers
from stoker_core.tiers.host import HostTier
from stoker_gateway.backend import RequestError
from stoker_gateway.dispatch.admission import SupersededError
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.routing.load import Place
from support.toy_model import KV_FORMAT, VOCAB_SIZE, ToyExecutor, expected_output
from support.virtual_time import run_in_virtual_time

CHUNK_BYTES = 3 * KV_FORMAT.block_bytes


def simulate(scenario, seed=0, **gateway):
    """Run `scenario(world)`, then make the checks that every fault test ends with."""

    async def main():
        world = World(seed, **gateway)
        await scenario(world)
        await world.check_all_is_well()
        return world

    return run_in_virtual_time(main())


def now_s():
    return asyncio.get_running_loop().time()


@dataclass
class Call:
    job: Job
    started_s: float
    task: asyncio.Task = None
    token_ids: list = field(default_factory=list)
    token_times_s: list = field(default_factory=list)
    last: object = None
    endings: list = field(default_factory=list)
    ended_s: float = None

    @property
    def outcome(self):
        """A finish reason, an HTTP status, "superseded" or "cancelled"."""
        (ending,) = self.endings
        return ending


class _Pipe:
    """In order, after a random delay, and only while the worker's process runs."""

    def __init__(self, worker, message_type, deliver):
        self._queue = asyncio.Queue()
        self.task = worker.world.spawn(self._run(worker, message_type, deliver))

    def send(self, message):
        self._queue.put_nowait(msgspec.msgpack.encode(message))

    async def _run(self, worker, message_type, deliver):
        while True:
            data = await self._queue.get()
            if self._queue.empty():
                await worker.world.latency()
            await worker.awake.wait()
            deliver(msgspec.msgpack.decode(data, type=message_type))


class _Lane:
    def __init__(self, world):
        self._world = world

    @asynccontextmanager
    async def connect(self, ticket):
        self._holder = self._world.workers[ticket.port]
        self._world.open_pulls += 1
        try:
            await self._reach_holder()
            yield self
        finally:
            self._world.open_pulls -= 1

    async def read(self, request):
        await self._reach_holder()
        data, checksum = await self._holder.service.stage(request, memoryview(bytearray(CHUNK_BYTES)))
        await self._reach_holder()
        chance = self._world.chance
        if data and chance.random() < self._world.flip_chance:
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        return Chunk(data, checksum)

    async def _reach_holder(self):
        await self._world.latency()
        await self._holder.awake.wait()
        await self._holder.serves_kv.wait()
        if not self._holder.alive:
            raise TransferError("connection reset")


class Worker:
    def __init__(
        self,
        world,
        role,
        kv_blocks=64,
        kv_format=None,
        max_running=8,
        max_queued=64,
        name=None,
        host_blocks=0,
        tiers=(),
        cadence=ONE_AT_A_TIME,
        speculation=None,
        zone="",
        reserved_for="",
    ):
        kv_format = kv_format or world.kv_format
        self.world = world
        self.id = name or f"{role}-{len(world.workers)}"
        self.alive = True
        self.submitted = []  # every request that it was sent
        world.places[self.id] = Place(zone, reserved_for)
        world.dispatcher.place(world.places)
        self.awake, self.serves_kv = asyncio.Event(), asyncio.Event()
        self.awake.set()
        self.serves_kv.set()
        self.executor = ToyExecutor(kv_blocks, self.awake, lambda plan: world.before_step(self, plan), world.kv_format)
        limits = Limits(VOCAB_SIZE, 512, max_running, {Role.PREFILL: 24, Role.MIXED: 12, Role.DECODE: 10}, max_queued)
        config = ServiceConfig(
            self.id,
            "toy",
            kv_format.weights,
            kv_format,
            kv_blocks,
            limits,
            ("sim", len(world.workers)),
            CHUNK_BYTES,
            cadence,
            speculation=speculation,
        )
        lower = LowerTiers([HostTier(LoopMemory(), kv_format.block_bytes, host_blocks * kv_format.block_bytes), *tiers])
        self.service = WorkerService(config, Duty(role), self.executor, PeerSource(lambda: _Lane(world)), lower)
        self.service.tiers.set_budget(TierBudget())
        self.loses = lambda message: False  # of what it sends
        self.rewrite = lambda message: message  # of what the gateway sends
        self._running = world.spawn(self.service.run())
        self._heartbeat = self.load = self._pipes = None
        self._connect()

    @property
    def report(self):
        return self.service.report()

    def kill(self):
        self.alive = False
        self.awake.set()
        self._running.cancel()
        self._disconnect()

    def freeze(self):
        self.awake.clear()
        self._heartbeat = self._heartbeat or asyncio.get_running_loop().call_later(1.5 * HEARTBEAT_S, self._disconnect)

    def thaw(self):
        self.awake.set()
        if self._heartbeat:
            self._heartbeat.cancel()
            self._heartbeat = None
        if self.alive and not self._pipes:
            self._connect()

    def _connect(self):
        def hang_up():
            asyncio.get_running_loop().call_soon(redial)

        def redial():
            if self._pipes == (up, down):
                self._disconnect()
                asyncio.get_running_loop().call_later(1, lambda: self.awake.is_set() and self.thaw())

        def at_gateway(message):
            if self.loses(message):
                return
            if not isinstance(message, Offer):
                self._link.receive(message)
            elif self.load:
                self.world.dispatcher.update(self.load, message)
            else:
                self.load, self._link = self.world.dispatcher.join(message, down.send, hang_up)
                self.world.loads.append(self.load)

        def at_worker(message):
            if isinstance(message, Submit):
                self.submitted.append(message)
            self.service.receive(up.send, self.rewrite(message))

        up = _Pipe(self, FromWorker, at_gateway)
        down = _Pipe(self, ToWorker, at_worker)
        self._pipes = (up, down)
        self.service.connect(up.send)

    def _disconnect(self):
        if self._pipes:
            for pipe in self._pipes:
                pipe.task.cancel()
            self.service.disconnect(self._pipes[0].send)
            if self.load:
                self.world.dispatcher.leave(self.load)
            self.load = self._pipes = None


class World:
    def __init__(self, seed, max_wait_s=15.0, max_waiting=1024, policy=None, kv_format=KV_FORMAT):
        self.kv_format = kv_format
        self.chance = random.Random(seed)
        self.dispatcher = Dispatcher(max_wait_s, max_waiting, policy)
        self.flip_chance = 0.0
        self.before_step = lambda worker, plan: None
        self.open_pulls = 0
        self.places = {}
        self.workers, self.calls, self.loads, self._tasks = [], [], [], []

    def spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]

    async def latency(self):
        await asyncio.sleep(self.chance.uniform(0.0005, 0.004))

    async def add(self, role, **settings):
        worker = Worker(self, role, **settings)
        self.workers.append(worker)
        await asyncio.sleep(0.01)
        return worker

    def prompt(self, length):
        return [self.chance.randrange(VOCAB_SIZE) for _ in range(length)]

    def send(self, prompt, max_tokens=8, stop_token_ids=(), session=None, open_ended=False, version="toy", **more):
        job_id, stops = f"call-{len(self.calls)}", frozenset(stop_token_ids)
        call = Call(
            Job(
                job_id,
                "toy",
                version,
                prompt,
                max_tokens,
                Sampling(),
                stops,
                session and session.encode(),
                open_ended,
                **more,
            ),
            now_s(),
        )
        call.task = self.spawn(self._consume(call))
        call.task.add_done_callback(lambda task: task.cancelled() and call.endings.append("cancelled"))
        self.calls.append(call)
        return call

    async def ask(self, *arguments, **options):
        call = self.send(*arguments, **options)
        await call.task
        return call

    async def finish(self):
        if self.calls:
            await asyncio.wait([call.task for call in self.calls], timeout=3600)

    def held(self):
        """Everything that should be zero when no request is in flight."""
        counts = {
            "active": self.dispatcher.active,
            "waiting": self.dispatcher.admission.waiting,
            "pulls": self.open_pulls,
        }
        for load in self.loads:
            counts[f"load on {load.id}"] = any(
                (
                    load.prefill_tokens,
                    load.backlog_tokens,
                    load.decode_tokens,
                    load.kv_tokens,
                    load.requests,
                    load.prompts,
                    load.pace.streams,
                    *vars(load.background).values(),
                )
            )
        for worker in self.workers:
            if worker.alive:
                report = worker.report
                counts[f"blocks on {worker.id}"] = report.kv.held_blocks
                counts[f"requests on {worker.id}"] = report.running + report.queued + report.kv.leases
        return {name: count for name, count in counts.items() if count}

    async def check_all_is_well(self):
        for worker in self.workers:
            worker.thaw()
            worker.serves_kv.set()
        await self.finish()
        await asyncio.sleep(1)  # far less than a lease: nothing may be left to expiry
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()
        assert self.held() == {}
        for worker in self.workers:
            if owner := self.places[worker.id].reserved_for:
                assert {request.tenant for request in worker.submitted} <= {owner}, worker.id
        for call in self.calls:
            job = call.job
            expected = expected_output(job.prompt, job.max_tokens, job.stop_token_ids, self.kv_format)
            finished = call.outcome in ("stop", "length")
            assert call.token_ids == (
                expected if finished and not job.open_ended else expected[: len(call.token_ids)]
            ), job.id

    async def _consume(self, call):
        try:
            async with aclosing(self.dispatcher.run(call.job)) as stream:
                async for tokens in stream:
                    call.last = tokens
                    call.token_ids += tokens.token_ids
                    call.token_times_s.append(now_s())
                    if tokens.finish:
                        call.endings.append(tokens.finish)
        except RequestError as error:
            call.endings.append(error.status)
        except SupersededError:
            call.endings.append("superseded")
        call.ended_s = now_s()
