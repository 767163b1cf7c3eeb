"""The real scheduler and router in virtual time, behind the autopilot's `Helm`."""

import heapq
import random
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from stoker_agent.lead.pilot import Pilot
from stoker_core.cache_report import KvReport
from stoker_core.cost import CostModel, StepRecorder, StepShape
from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.protocol import PROTOCOL_VERSION, Finish, Offer, Role, Submit, Ticket
from stoker_core.report import Capacity, WorkerReport
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.plan import Sampled
from stoker_core.scheduling.scheduler import Scheduler
from stoker_core.speculation.control import Speculation
from stoker_fleet.config import AutopilotEntry, FleetConfig, ModelEntry
from stoker_fleet.operation import AUTOPILOT, AutopilotMode, Operation, OperationState, Rebalance
from stoker_fleet.state import HostStatus, NodeStatus, State, WorkerStatus
from stoker_fleet.traffic import RequestShape, TrafficSample
from stoker_fleet.view import FleetView, NodeView, Targets
from stoker_gateway.routing.load import Demand, WorkerLoad, wants_to_leave
from stoker_gateway.routing.router import Router

MODEL = "model"
_KV = KvFormat("weights", "float32", 128, (CacheGroup("full", 1, 1, 1),))
_MAX_WAIT_S = 15.0
_FETCH_TOKEN_S = 1e-5
_LOAD_S = 20.0


@dataclass(frozen=True)
class Device:
    name: str
    cost: CostModel
    capacity: Capacity
    noise: float = 0.03
    draft_tokens: int | None = None
    acceptance: float = 0.8  # of each drafted token, if those before it were right


class _Blind:
    name = "ngram"

    def propose(self, asks):
        return [[1] * ask.count for ask in asks]


GPU = Device(
    "gpu",
    CostModel(0.017, 3.5e-4, 6.6e-9, 1.5e-3, 1.4e-7),
    Capacity(16, 2**16, {Role.PREFILL: 1024, Role.MIXED: 256, Role.DECODE: 128}),
)


@dataclass(frozen=True)
class Traffic:
    per_s: float
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    max_tokens: int | None = None  # by default, every answer runs to its limit


@dataclass(eq=False)
class Request:
    id: str
    shape: RequestShape
    tokens: list[int]
    length: int
    token_times: list[float] = field(default_factory=list)
    route: object = None
    leaving: bool = False

    def demand(self):
        left = self.shape.max_tokens - len(self.token_times)
        return Demand(MODEL, _KV.weights, len(self.tokens), left)

    def is_good(self, targets):
        times = self.token_times
        return (
            self.shape.finished
            and 1000 * (times[0] - self.shape.at) <= targets.ttft_ms
            and 1000 * (times[-1] - times[0]) <= targets.inter_token_ms * (len(times) - 1)
        )


class Worker:
    def __init__(self, worker_id, role, device, added_by=None):
        self.id, self.device, self.added_by = worker_id, device, added_by
        self.pin, self.state, self.stepping = None, State.LOADING, False
        self.cache = KvCache(_KV, device.capacity.kv_tokens // _KV.block_size)
        self.speculation = Speculation(_Blind(), device.draft_tokens, 2) if device.draft_tokens else None
        self.scheduler = Scheduler(self.cache, device.capacity.max_running, lambda *_: None, lookahead=self.speculation)
        self.recorder = StepRecorder()
        self.load = WorkerLoad(self._offer(role))

    @property
    def role(self):
        return self.load.offer.role

    @role.setter
    def role(self, role):
        self.load.offer = self._offer(role)

    def _offer(self, role):
        limits = self.device.capacity
        return Offer(
            protocol_version=PROTOCOL_VERSION,
            worker_id=self.id,
            model=MODEL,
            version=_KV.weights,
            role=role,
            kv_format=_KV,
            vocab_size=2**31,
            context_tokens=limits.kv_tokens,
            kv_tokens=limits.kv_tokens,
            max_running=limits.max_running,
            step_tokens=limits.step_tokens[role],
        )

    def status(self):
        report = WorkerReport(
            self.role,
            device_name=self.device.name,
            running=self.scheduler.running,
            kv=KvReport(held_blocks=self.cache.held_blocks),
            capacity=self.device.capacity,
            step_totals=self.recorder.totals(),
            speculation=self.speculation and self.speculation.report(),
        )
        report = report if self.state is State.READY else None
        return WorkerStatus(
            self.id, "node", MODEL, self.role, self.state, report=report, pin=self.pin, added_by=self.added_by
        )


class VirtualFleet:
    def __init__(self, prefill, decode, mixed=0, *, devices=(GPU,), targets=None, spare=0, seed=0, **settings):
        """`devices` repeat in turn, and `settings` are the fleet file's for the autopilot."""
        self.now, self.spare, self.ceiling = 0.0, spare, None
        self.workers, self.requests, self.history = {}, {}, []
        self.config = FleetConfig(
            version=1,
            targets=targets or Targets(),
            autopilot=AutopilotEntry(**{"mode": AutopilotMode.OFF} | settings),
            models=(ModelEntry(MODEL, MODEL),),
            nodes=(),
        )
        self.mode = self.config.autopilot.mode
        self.pilot = Pilot(self.config, self)
        self._arrivals, self._noise = random.Random(seed), random.Random(seed)
        self._events, self._order, self._waiting = [], count(), deque()
        self._router = Router(lambda: self.now)
        self._everyone = {}  # a retired worker finishes its streams
        for index, role in enumerate([Role.PREFILL] * prefill + [Role.DECODE] * decode + [Role.MIXED] * mixed):
            self._open(self._start(role, devices[index % len(devices)]))

    @property
    def split(self):
        return tuple(sum(worker.role is role for worker in self.workers.values()) for role in Role)

    async def run(self, traffic, duration_s):
        """The requests that arrived. With no traffic, time just passes."""
        first, at_s = len(self.requests), self.now
        while traffic and (at_s := at_s + self._arrivals.expovariate(traffic.per_s)) < self.now + duration_s:
            self._at(at_s, self._arrive, traffic)
        for second in range(int(self.now) + 1, int(self.now) + duration_s + 1):
            while self._events and self._events[0][0] <= second:
                self.now, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            self.now = second
            await self.pilot.look()
        return list(self.requests.values())[first:]

    def view(self):
        latest = next(reversed(self.requests.values()), None)
        traffic = [TrafficSample(int(latest.shape.at))] if latest else []
        workers = [worker.status() for worker in self.workers.values()]
        spare = [f"cuda:{index}" for index in range(self.spare)]
        host = HostStatus("host", 1, None, 0, 0)
        status = NodeStatus("node", 1, self.now, host, None, workers, traffic, [], spare_devices=spare)
        return FleetView(
            "fleet", self.now, self.config.targets, (NodeView("node", "", status, 0.0, None, tuple(workers)),)
        )

    async def shapes(self, model, since):
        return [replace(request.shape) for request in self.requests.values() if request.shape.at > since]

    def operations(self):
        return self.history

    def worker_ceiling(self, model):
        return self.ceiling

    async def begin(self, change, reason):
        operation = Operation(len(self.history) + 1, change, [MODEL], AUTOPILOT, change.kind, self.now, reason)
        if isinstance(change, Rebalance):
            for worker_id, role in self.pilot.choose_roles(change, by_autopilot=True).items():
                self.workers[worker_id].role = role
        else:
            self._scale(change)
        loading = any(worker.state is State.LOADING for worker in self.workers.values())
        self.history.append(operation)
        self._at(self.now + (_LOAD_S if loading else 0.1), self._end, operation)

    def _scale(self, change):
        own = [w for w in self.workers.values() if w.added_by == AUTOPILOT and not w.pin and w.role is change.role]
        while len(self.workers) > change.workers:
            self._router.workers.remove(self.workers.pop(own.pop().id).load)
            self.spare += 1
        roles = [worker.role for worker in self.workers.values()]
        while len(self.workers) < change.workers:
            assert self.spare > 0
            self.spare -= 1
            worker = self._start(change.role or self._noise.choice(roles), GPU, AUTOPILOT)
            self._at(self.now + _LOAD_S, self._open, worker)

    def _end(self, operation):
        operation.state, operation.ended_at = OperationState.DONE, self.now

    def _at(self, time_s, action, *arguments):
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def _start(self, role, device, added_by=None):
        worker = Worker(f"w{len(self._everyone)}", role, device, added_by)
        self.workers[worker.id] = self._everyone[worker.id] = worker
        return worker

    def _open(self, worker):
        worker.state = State.READY
        self._router.workers.append(worker.load)

    def _arrive(self, traffic):
        number = len(self.requests)
        prompt, length = (self._arrivals.randint(*bounds) for bounds in (traffic.prompt_tokens, traffic.output_tokens))
        shape = RequestShape(self.now, prompt, traffic.max_tokens or length)
        request = self.requests[str(number)] = Request(str(number), shape, [number] * prompt, length)
        self._waiting.append(request)
        self._admit()

    def _admit(self):
        while self._waiting:
            request = self._waiting[0]
            if self.now - request.shape.at <= _MAX_WAIT_S:
                if not (route := self._router.route(request.demand())):
                    return
                request.route, request.leaving = route, route.split
                self._submit(route.prefill, request, hand_off=route.split)
            self._waiting.popleft()

    def _submit(self, load, request, **options):
        worker = self._everyone[load.id]
        worker.scheduler.add(Submit(request.id, request.tokens, request.shape.prompt_tokens, request.length, **options))
        self._wake(worker)

    def _wake(self, worker):
        if worker.stepping:
            return
        plan = worker.scheduler.schedule(worker.load.offer.step_tokens)
        for fetch in worker.scheduler.take_fetches():
            fetch_s = fetch.ticket.token_count * _FETCH_TOKEN_S
            worker.recorder.add_fetch(fetch.ticket.token_count, fetch_s)
            self._at(self.now + fetch_s, self._fetched, worker, fetch)
        if plan:
            shape, worker.stepping = StepShape.of(plan), True
            if plan.drafting:
                plan.drafting.fill(plan)
            cost = worker.device.cost
            step_s = cost.step_s(shape) + cost.prompt_token_s * sum(work.drafted for work in plan.work)
            step_s *= self._noise.lognormvariate(0, worker.device.noise)
            worker.recorder.add_step(shape, step_s)
            self._at(self.now + step_s, self._stepped, worker, plan)

    def _fetched(self, worker, fetch):
        fetch.commit(fetch.missing_blocks)
        fetch.end()
        self._wake(worker)

    def _stepped(self, worker, plan):
        result = {work.slot: self._sampled(worker.device, work) for work in plan.work if work.samples}
        outputs = worker.scheduler.update(plan, result)
        if worker.speculation:
            worker.speculation.record(plan, result, 1.0)
        for output in outputs:
            self._deliver(worker, self.requests[output.request_id], output)
        worker.stepping = False
        self._wake(worker)
        if any(output.finish or self.requests[output.request_id].shape.output_tokens == 1 for output in outputs):
            self._admit()

    def _sampled(self, device, work):
        accepted = 0
        while accepted < work.drafted and self._noise.random() < device.acceptance:
            accepted += 1
        return Sampled([1] * (1 + accepted))

    def _deliver(self, worker, request, output):
        route, tokens = request.route, len(output.token_ids)
        wait_s = self.now - request.token_times[-1] if request.token_times else 0.0
        request.token_times += [self.now - wait_s * left / tokens for left in reversed(range(tokens))]
        request.tokens = request.tokens + output.token_ids  # a worker's `Submit` holds the old list
        request.shape.output_tokens += tokens
        route.advance(tokens)
        if output.finish is Finish.HANDED_OFF:
            route.handed_off()
            request.leaving = False
            self._submit(route.decode, request, ticket=Ticket("", 0, request.id, len(request.tokens) - 1))
        elif output.finish:
            request.shape.finished = True
            route.release()
        elif not request.leaving and wants_to_leave(route.decode):
            refuge = self._router.refuge(request.demand(), route.decode)
            if refuge:
                route.move_to(refuge)
                request.leaving = True
                worker.scheduler.hand_off(request.id)


def p90s(requests):
    """TTFT and inter-token latency, of those that finished."""
    done = [request for request in requests if request.shape.finished]
    ttfts = [request.token_times[0] - request.shape.at for request in done]
    gaps = [b - a for request in done for a, b in zip(request.token_times, request.token_times[1:], strict=False)]
    return tuple(sorted(values)[int(0.9 * len(values))] for values in (ttfts, gaps))
