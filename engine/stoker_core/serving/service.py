"""A serving worker: takes requests from gateways, runs steps, and hands KV on."""

import asyncio
import logging
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass

from stoker_core.cache_report import KvReport, Reclaimed, TierName, Tiers, Trim
from stoker_core.cost import StepRecorder, StepShape
from stoker_core.grammar.compiler import Compiler
from stoker_core.kv_format import KvFormat
from stoker_core.protocol import (
    PROTOCOL_VERSION,
    Availability,
    Client,
    Duty,
    Finish,
    Move,
    Offer,
    Output,
    Outputs,
    Pull,
    Refusal,
    Refused,
    Resync,
    Submit,
    Ticket,
    ToWorker,
    TrialBegins,
    Welcome,
)
from stoker_core.report import BackgroundLoad, Capacity, WorkerReport
from stoker_core.scheduling.audit import count_held_only_by, count_leaked, take_back
from stoker_core.scheduling.cache import Hold, KvCache
from stoker_core.scheduling.cadence import ONE_AT_A_TIME, Cadence
from stoker_core.scheduling.fetch import Fetch
from stoker_core.scheduling.hashing import fingerprint
from stoker_core.scheduling.leases import Leases
from stoker_core.scheduling.limits import Limits
from stoker_core.scheduling.plan import Plan
from stoker_core.scheduling.scheduler import Scheduler
from stoker_core.scheduling.sequence import Sequence
from stoker_core.serving.executor import Executor
from stoker_core.serving.fetches import Fetches
from stoker_core.serving.grammars import Grammars
from stoker_core.serving.transfer import CHUNK_BYTES, BlockMover, Chunk, ChunkRequest, KvSource, staging_bytes
from stoker_core.serving.watchdog import Watchdog
from stoker_core.speculation.control import Speculation
from stoker_core.tiers.device import device_report
from stoker_core.tiers.hierarchy import Hierarchy, LowerTiers

log = logging.getLogger(__name__)

_NOTICE_S = 0.02  # for a message to get out before a step that may kill the process


@dataclass(frozen=True)
class ServiceConfig:
    worker_id: str
    model: str
    version: str
    kv_format: KvFormat
    kv_blocks: int
    limits: Limits
    kv_address: tuple[str, int]  # where peers pull from
    chunk_bytes: int = CHUNK_BYTES
    cadence: Cadence = ONE_AT_A_TIME
    compiler: Compiler | None = None  # without one, a request with a grammar is refused
    speculation: Speculation | None = None


class WorkerService:
    """All state is touched on the event loop only; the executor does its work elsewhere."""

    byte_scale = 1  # how many bytes each one here stands for, in a simulation

    def __init__(
        self, config: ServiceConfig, duty: Duty, executor: Executor, source: KvSource, lower: LowerTiers | None = None
    ) -> None:
        self._config = config
        self._duty = duty
        self._executor = executor
        self.watchdog = Watchdog(lambda: executor.progress, self._on_stall_change)
        self._cache = KvCache(config.kv_format, config.kv_blocks)
        self._leases = Leases()
        self._wake = asyncio.Event()
        chunk_blocks = staging_bytes(config.kv_format, config.chunk_bytes) // config.kv_format.block_bytes
        self.mover = BlockMover(executor, self._leases, config.kv_format, chunk_blocks, self._wake.set)
        self.tiers = Hierarchy(self._cache, lower or LowerTiers(), executor, source, chunk_blocks, self._on_unguard)
        self.speculation = config.speculation
        self._scheduler = Scheduler(
            self._cache, config.limits.max_running, self._on_finish, self.tiers.restorer, config.cadence,
            lookahead=config.speculation,
        )  # fmt: skip
        self._grammars = Grammars(config.compiler, self._enqueue, self._refuse)
        self._clients: set[Client] = set()
        self._welcoming: set[Client] = set()
        self._owners: dict[str, Client] = {}  # of each request and lease
        self._now_s = asyncio.get_running_loop().time
        self._busy_s = self._background_busy_s = 0.0
        self._busy_since_s = self._step_ended_s = 0.0
        self._in_flight: deque[StepShape] = deque()
        self._recorder = StepRecorder()
        self._fetches = Fetches(
            config.kv_format, self.mover, source, self.tiers.restorer, self._recorder, self._on_pull, self._wake.set
        )

    def connect(self, client: Client) -> None:
        self._clients.add(client)
        client(self._offer())

    def disconnect(self, client: Client) -> None:
        """Nobody is left to read a lost gateway's answers, or to release its leases."""
        self._clients.discard(client)
        self._welcoming.discard(client)
        self.tiers.feed.unfollow(client)
        for request_id in [request_id for request_id, owner in self._owners.items() if owner == client]:
            self._release(request_id, "its gateway disconnected")

    def receive(self, client: Client, message: ToWorker) -> None:
        if isinstance(message, Welcome | Resync):
            self._welcoming.add(client)
            self.tiers.feed.follow(client)
        elif not isinstance(message, Submit):
            if self._owners.get(message.request_id) != client:
                return
            if isinstance(message, Move):
                self._grammars.hand_off(message.request_id)
                self._scheduler.hand_off(message.request_id)
            else:
                self._release(message.request_id, "the gateway released it")
        elif refusal := self._check(message):
            log.warning("refused %s: %s", message.request_id, refusal.message)
            client(refusal)
        else:
            self._owners[message.request_id] = client
            (self._grammars.compile if message.grammar else self._enqueue)(message)

    async def stage(self, request: ChunkRequest, staging: memoryview) -> Chunk:
        """Answer another worker's pull."""
        if request.names:
            return await self.tiers.stage(request.names, staging)
        return await self.mover.stage(request, staging)

    async def trim(self, trim: Trim) -> None:
        self._cache.set_time(self._now_s())
        await self.tiers.trim(trim)

    def reclaim(self) -> Reclaimed:
        """Take back leaked blocks, once nothing that comes late can read or write them."""
        now_s, cache = self._now_s(), self._cache
        self._expire_leases(now_s)
        held_blocks, revoked = cache.held_blocks, self._leases.revoke_overdue(now_s)
        for lease_id in revoked:
            self._owners.pop(lease_id, None)
        self._fetches.cancel_all_but(self._scheduler)
        cache.set_time(now_s)
        take_back(cache, self._rightful_holds(now_s))
        self._wake.set()
        reclaimed = Reclaimed(held_blocks - cache.held_blocks, len(revoked))
        if reclaimed.blocks or revoked:
            log.error("reclaimed %d leaked blocks; overdue leases: %s", reclaimed.blocks, revoked[:8] or "none")
        return reclaimed

    def set_duty(self, duty: Duty) -> None:
        if duty != self._duty:
            log.info("now %s and %s", duty.role, duty.availability)
            self._duty = duty
            self._announce()
        self.tiers.set_retiring(duty.availability is Availability.RETIRING)

    async def run(self) -> None:
        """Step until cancelled. A failed step ends the worker, since its device may be in any state."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.watchdog.run())
            tasks.create_task(self.tiers.run())
            for _ in range(1, self._config.cadence.depth):
                tasks.create_task(self._keep_stepping(tasks))
            await self._keep_stepping(tasks)

    async def _keep_stepping(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            began_s = self._now_s()
            self._cache.set_time(began_s)
            self._expire_leases(began_s)
            self._wake.clear()
            plan = self._scheduler.schedule(self._config.limits.step_tokens[self._duty.role])
            for fetch in self._scheduler.take_fetches():
                self._fetches.start(fetch, tasks)
            if plan is None:
                await self._sleep_until_needed(began_s)
                continue
            self._grammars.guide(plan)
            self._wake.set()  # there may be work for a further plan
            if plan.trial_of:
                self._owners[plan.trial_of](TrialBegins(plan.trial_of))
                await asyncio.sleep(_NOTICE_S)
            await self._step(plan, began_s)

    async def _step(self, plan: Plan, began_s: float) -> None:
        if not self._in_flight:
            self._busy_since_s = self._now_s()
        cadence = self._config.cadence
        shape = cadence.timed_shape(own_shape := StepShape.of(plan), self._in_flight)
        self._in_flight.append(own_shape)
        with self.watchdog.step():
            result = await self._executor.execute(plan)
        self._in_flight.popleft()
        ended_s = self._now_s()
        busy_s, self._busy_since_s = ended_s - self._busy_since_s, ended_s
        self._busy_s += busy_s
        if plan.background_rows:
            tokens = sum(len(work.token_ids) - work.drafted for work in plan.work[-plan.background_rows :])
            self._background_busy_s += busy_s * tokens / (own_shape.prompt_tokens + own_shape.streams)
        self._cache.set_time(self._now_s())
        self._grammars.refuse_failed(plan)
        self._deliver(self._scheduler.update(plan, result))
        began_s, self._step_ended_s = cadence.timed_from_s(began_s, self._step_ended_s), self._now_s()
        if not plan.trial_of:  # from scheduling to delivery, since a stream waits for all of it
            step_s = self._step_ended_s - began_s
            self._recorder.add_step(shape, step_s)
            self.tiers.restorer.compute.add_step(shape.prompt_tokens, step_s)
            if self.speculation:
                self.speculation.record(plan, result, step_s)

    def report(self) -> WorkerReport:
        cache, counters, limits = self._cache, self._scheduler.counters, self._config.limits
        kv = self._kv_report()
        warnings = [*(kv.tiers[name].warning for name in TierName), self.tiers.restorer.peers.warning]
        speculation = self.speculation.report(idle=not self._scheduler.running) if self.speculation else None
        if speculation and speculation.failed:
            warnings.append(f"speculation is off: {speculation.off_reason}")
        current_step_s = self._now_s() - self._busy_since_s if self._in_flight else 0.0
        return WorkerReport(
            role=self._duty.role,
            availability=self._duty.availability,
            stalled_s=self.watchdog.stalled_s,
            version=self._config.version,
            gateways=len(self._welcoming),
            running=self._scheduler.running,
            queued=self._queued(background=False) + self._queued(background=True),
            steps=counters.steps,
            busy_s=self._busy_s + current_step_s,
            prefilled_tokens=counters.prefilled_tokens,
            generated_tokens=counters.generated_tokens,
            preemptions=counters.preemptions,
            kv=kv,
            capacity=Capacity(limits.max_running, cache.capacity_tokens, dict(limits.step_tokens)),
            step_totals=self._recorder.totals(),
            warnings=[warning for warning in warnings if warning],
            background=self._background_load(),
            speculation=speculation,
        )

    def _background_load(self) -> BackgroundLoad:
        lane = self._scheduler.background
        return BackgroundLoad(
            running=len(lane.running),
            queued=self._queued(background=True),
            held_blocks=count_held_only_by(self._cache, [each.table for each in lane.running.values()]),
            prompt_tokens=lane.counters.prompt_tokens,
            generated_tokens=lane.counters.generated_tokens,
            preemptions=lane.counters.preemptions,
            busy_s=self._background_busy_s,
        )

    def _kv_report(self) -> KvReport:
        cache, counters, peers = self._cache, self._scheduler.counters, self.tiers.peer_report()
        now_s = self._now_s()
        self._expire_leases(now_s)  # first, or one that fell due during a long step would pass for a leak
        leaked_blocks = count_leaked(cache, self._rightful_holds(now_s))
        device = device_report(cache, self._leases.pins(now_s), leaked_blocks, counters.hit_tokens)
        lower = self.tiers.tier_reports(takes_prompts=counters.prompt_tokens > 0)
        return KvReport(
            total_blocks=cache.block_count,
            held_blocks=cache.held_blocks,
            reusable_blocks=cache.reusable_blocks,
            leases=len(self._leases),
            expired_leases=self._leases.expired,
            received_bytes=self.mover.received_bytes + peers.read_bytes,
            sent_bytes=self.mover.sent_bytes + self.tiers.sent_bytes,
            failed_transfers=self._fetches.failed_transfers,
            tiers=Tiers(device, **{name.value: report for name, report in lower.items()}),
            peers=peers,
            prompt_tokens=counters.prompt_tokens,
            token_bytes=cache.format.block_bytes // cache.format.block_size,
            budget=self.tiers.budget,
            oldest_leases=self._leases.oldest(now_s, lambda lease_id: self._owners.get(lease_id) in self._clients),
            leaked_blocks=leaked_blocks,
        )

    def _rightful_holds(self, now_s: float) -> list[Hold]:
        return [*self._scheduler.tables(), *self._leases.pins(now_s), *self._cache.copying]

    def _expire_leases(self, now_s: float) -> None:
        for lease_id in self._leases.expire(now_s):
            log.warning("the lease of %s expired", lease_id)
            self._owners.pop(lease_id, None)
            self._wake.set()

    def _on_unguard(self) -> None:
        if self._scheduler.queued or self._scheduler.running:
            self._wake.set()

    def _on_stall_change(self) -> None:
        log.warning("the step has stalled" if self.watchdog.stalled_s else "the step is moving again")
        self._announce()

    def _announce(self) -> None:
        for client in self._clients:
            client(self._offer())

    def _offer(self) -> Offer:
        config, limits = self._config, self._config.limits
        return Offer(
            protocol_version=PROTOCOL_VERSION,
            worker_id=config.worker_id,
            model=config.model,
            version=config.version,
            role=self._duty.role,
            kv_format=config.kv_format,
            vocab_size=limits.vocab_size,
            context_tokens=limits.context_tokens,
            kv_tokens=self._cache.capacity_tokens,
            max_running=limits.max_running,
            step_tokens=limits.step_tokens[self._duty.role],
            availability=self._duty.availability,
            stalled=self.watchdog.stalled_s is not None,
            kv_address=config.kv_address,
            patching=limits.patching,
        )

    def _check(self, request: Submit) -> Refused | None:
        if request.request_id in self._owners or request.request_id in self._fetches:
            return Refused(request.request_id, Refusal.INVALID, "that request id is in use")
        queued = self._queued(background=request.background)
        return self._config.limits.check(request, self._cache.capacity_tokens, queued)

    def _queued(self, *, background: bool) -> int:
        lane = self._scheduler.background if background else self._scheduler.foreground
        return len(lane.waiting) + self._grammars.compiling(background=background)

    def _enqueue(self, request: Submit) -> None:
        self._cache.set_time(self._now_s())
        self._scheduler.add(request)
        self._wake.set()

    def _refuse(self, refusal: Refused) -> None:
        """A request that had been taken."""
        log.warning("refused %s: %s", refusal.request_id, refusal.message)
        self._owners[refusal.request_id](refusal)
        self._release(refusal.request_id, "its grammar failed")

    def _release(self, request_id: str, reason: str) -> None:
        if request_id in self._scheduler:
            log.info("stopped %s: %s", request_id, reason)
        del self._owners[request_id]
        self._cache.set_time(self._now_s())
        self._scheduler.abort(request_id)
        self._grammars.forget(request_id)
        self._leases.release(request_id)
        self._fetches.cancel(request_id)
        self._wake.set()

    def _on_finish(self, sequence: Sequence, output: Output) -> None:
        if sequence.request.grammar:
            self._grammars.forget(sequence.id)
        if output.finish is Finish.HANDED_OFF:
            kv_format, token_count = self._cache.format, len(sequence.token_ids) - 1
            pin = sequence.table.pin(0, kv_format.blocks_for(token_count))
            request = sequence.request
            content = fingerprint(kv_format, request.tenant, sequence.token_ids[:token_count], request.images)
            self._leases.grant(sequence.id, pin, content, self._now_s())
            output.ticket = Ticket(*self._config.kv_address, sequence.id, token_count)

    def _deliver(self, outputs: list[Output]) -> None:
        if any(output.finish for output in outputs):  # first, so that the next turn is routed by this one's blocks
            self.tiers.feed.flush()
        batches: dict[Client, list[Output]] = defaultdict(list)
        for output in outputs:
            batches[self._owners[output.request_id]].append(output)
            if output.finish and not output.ticket:
                del self._owners[output.request_id]
        for client, batch in batches.items():
            client(Outputs(batch))

    def _on_pull(self, fetch: Fetch, pull: Pull) -> None:
        fetch.record(pull := Pull(pull.seconds, pull.moved_bytes * self.byte_scale, pull.error))
        if owner := self._owners.get(fetch.request_id):
            owner(Outputs([], {fetch.request_id: pull}))

    async def _sleep_until_needed(self, swept_s: float) -> None:
        expiry_s = self._leases.next_expiry_s(swept_s)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(expiry_s):
                await self._wake.wait()
