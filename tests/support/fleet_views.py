"""Builders of `FleetView`s, and a `FleetSource` that serves them. The same arguments give the same view."""

import asyncio
import dataclasses
import random

from msgspec import Struct
from msgspec.structs import asdict, replace

from stoker_core.cache_report import KvReport, TierReport, Tiers
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_core.report import Progress, WorkerReport
from stoker_fleet.action import Action, Verb
from stoker_fleet.event import Event
from stoker_fleet.forecast import Forecast, SplitForecast
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.histogram import Histogram
from stoker_fleet.incident import Incident, IncidentKind, Remedy, Severity
from stoker_fleet.logs import LogPage
from stoker_fleet.operation import (
    Advice,
    AutopilotMode,
    CanarySide,
    LeadStatus,
    ModelStatus,
    Operation,
    OperationState,
    Rebalance,
    Reload,
    Scale,
    Step,
    StepState,
)
from stoker_fleet.preview import Preview
from stoker_fleet.state import (
    GatewayReport,
    GatewayStatus,
    HostStatus,
    NodeStatus,
    Pin,
    Replacement,
    State,
    WorkerRates,
    WorkerStatus,
)
from stoker_fleet.stored import Pull, StoredVersion, StoreStatus, Version
from stoker_fleet.traffic import HISTORY_S, TrafficSample
from stoker_fleet.view import FleetView, NodeView, Targets

NOW = 1_800_000_000
MODEL = "SmolLM2-135M-Instruct"
MIB, GIB = 2**20, 2**30


def worker(id="decode-0", role=Role.DECODE, *, held=96, reusable=380, busy=0.62, queued=0, warnings=(), **changes):
    prefills = role is Role.PREFILL
    kv = KvReport(
        total_blocks=1024,
        held_blocks=held,
        reusable_blocks=reusable,
        received_bytes=0 if prefills else 310 * MIB,
        sent_bytes=310 * MIB if prefills else 0,
        tiers=Tiers(device=TierReport(capacity_bytes=360 * MIB, hit_tokens=41_200)),
    )
    report = WorkerReport(
        role,
        device="cpu",
        kernels="avx2",
        threads=1,
        transport="tcp",
        weight_bytes=257 * MIB,
        running=1 if prefills else 2,
        queued=queued,
        steps=5_120,
        prefilled_tokens=14_100 if prefills else 0,
        generated_tokens=96 if prefills else 9_800,
        kv=kv,
        warnings=list(warnings),
    )
    rates = WorkerRates(busy, 140, 0, 1.5 * MIB, 0) if prefills else WorkerRates(busy, 0, 58, 0, 1.5 * MIB)
    status = WorkerStatus(
        id, "node-0", MODEL, role, State.READY, "http://127.0.0.1:41001", 4242, 1, 0, None, 780 * MIB, report, rates
    )
    return replace(status, **changes)


def loading_worker(id, role, progress):
    return worker(id, role, state=State.LOADING, rates=None, report=WorkerReport(role, loading=progress))


def down_worker(id, role, error):
    return worker(
        id, role, state=State.DOWN, error=error, restarts=3, pid=None, memory_bytes=None, report=None, rates=None
    )


def host(hostname="workstation", gpus=0):
    cards = [
        GpuStatus(index, f"GPU-{index}", "NVIDIA H100", 71 * GIB, 80 * GIB, 55 + 5 * index, 412.0, 700.0, 61)
        for index in range(gpus)
    ]
    return HostStatus(hostname, 2, 71.0, 3 * GIB, 8 * GIB, cards, None if gpus else "no NVIDIA driver")


def gateway(started_at=NOW - 600, *, active=2, waiting=0, warnings=(), **changes):
    report = GatewayReport(active, waiting, warnings=list(warnings))
    return replace(GatewayStatus("http://127.0.0.1:8000", State.READY, 4200, started_at, None, report), **changes)


def sample(second, *, ttft_s=(), inter_token_s=(), **counts):
    histograms = Histogram(), Histogram()
    for histogram, latencies_s in zip(histograms, (ttft_s, inter_token_s), strict=True):
        for latency_s in latencies_s:
            histogram.add(latency_s)
    return TrafficSample(second, ttft=histograms[0], inter_token=histograms[1], **counts)


def sparse_traffic(started_at, until=NOW):
    """As on a CPU: a request every two or three seconds."""
    samples = []
    for second in range(max(int(started_at), int(until) - HISTORY_S), int(until)):
        draw = random.Random(second).random
        if draw() < 0.4:
            prompt_tokens = 300 + int(400 * draw())
            first = {"prompt_tokens": prompt_tokens, "cached_tokens": int(prompt_tokens * (0.55 + 0.4 * draw()))}
            first |= {"ttft_s": [0.3 + 0.5 * draw() ** 2], "completed": 1}
        elif draw() < 0.15:
            continue
        else:
            first = {}
        tokens, pace_s = 45 + int(45 * draw()), 0.018 + 0.012 * draw()
        gaps_s = [pace_s * (1 + 0.5 * draw() ** 4) for _ in range(12)]
        samples.append(sample(second, inter_token_s=gaps_s, output_tokens=tokens, **first))
    return samples


def node(id="node-0", workers=(), *, at=NOW, age_s=0.0, error=None, gateway=None, traffic=(), events=(), on=None):
    workers = [replace(each, node=id) for each in workers]
    status = NodeStatus(id, 4000, at - age_s, on or host(), gateway, workers, list(traffic), list(events))
    return NodeView(id, "http://127.0.0.1:41000", status, age_s, error, tuple(workers))


def unheard_node(id="node-0", error=None):
    down = WorkerStatus("decode-0", id, MODEL, Role.DECODE, State.DOWN)
    return NodeView(id, "http://127.0.0.1:41000", None, None, error, (down,))


def fleet(*nodes, at=NOW, name="local", targets=None):
    return FleetView(name, at, targets or Targets(), nodes)


def busy_fleet(at=NOW, started_at=NOW - 600, targets=None, age_s=0.0):
    """What `make demo` shows: one worker in each pool."""
    events = [
        Event(1, started_at - 9, "prefill-0", "started, pid 4242"),
        Event(2, started_at - 1, "prefill-0", "ready after 8 s"),
        Event(3, started_at, "gateway", "listening on port 8000"),
    ]
    prefill = worker("prefill-0", Role.PREFILL, held=40, reusable=610, busy=0.34)
    traffic = sparse_traffic(started_at, at - age_s)
    first = node("node-0", [prefill], at=at, age_s=age_s, gateway=gateway(started_at), traffic=traffic, events=events)
    return fleet(first, node("node-1", [worker()], at=at, age_s=age_s), at=at, targets=targets)


def loading_fleet():
    prefill = loading_worker("prefill-0", Role.PREFILL, Progress("downloading", 110 * MIB, 257 * MIB))
    decode = loading_worker("decode-0", Role.DECODE, Progress("starting"))
    starting = gateway(None, state=State.LOADING, report=None)
    return fleet(node("node-0", [prefill], gateway=starting), node("node-1", [decode]))


def degraded_fleet():
    """A dead worker, a crowded one, a lost node, rejections and a missed target."""
    traffic = sparse_traffic(NOW - 600)
    traffic += [sample(NOW - age_s, ttft_s=[2.4], rejected=2, failed=age_s % 2) for age_s in (3, 6, 9, 14)]
    workers = [
        down_worker("prefill-0", Role.PREFILL, "killed by signal 9 (out of memory)"),
        worker("decode-0", held=960, reusable=20, busy=0.99, queued=7),
        worker("mixed-0", Role.MIXED, warnings=["no C compiler, so matmuls use PyTorch"]),
    ]
    events = [Event(1, NOW - 20, "prefill-0", "exited with signal 9; restarting in 8 s")]
    return fleet(
        node("node-0", workers, gateway=gateway(waiting=5), traffic=traffic, events=events),
        node("node-1", [worker("decode-1")], age_s=42.0, error="connection refused"),
        targets=Targets(ttft_ms=1000, inter_token_ms=50),
    )


def large_fleet(size=1000):
    """Eight workers and eight GPUs to a host."""
    nodes = []
    for first in range(0, size, 8):
        workers = [
            worker(f"w-{n}", Role.DECODE if n % 4 else Role.PREFILL, held=n * 97 % 640, busy=n * 37 % 100 / 100)
            for n in range(first, min(first + 8, size))
        ]
        serving = {} if first else {"gateway": gateway(), "traffic": sparse_traffic(NOW - 600)}
        nodes.append(node(f"node-{first // 8}", workers, on=host(f"gpu-{first // 8}", gpus=8), **serving))
    return fleet(*nodes, name="production")


def hostile_fleet(nasty):
    """With `nasty` in every string that comes from outside."""
    loud = worker(nasty, model=nasty, url=nasty, warnings=[nasty])
    loud = replace(loud, report=replace(loud.report, device=nasty, kernels=nasty, transport=nasty))
    workers = [
        loud,
        down_worker(f"1{nasty}", Role.PREFILL, nasty),
        loading_worker(f"2{nasty}", Role.MIXED, Progress(nasty, 1, 2)),
    ]
    machine = replace(host(nasty), no_gpu_reason=nasty)
    serving = gateway(url=nasty, warnings=[nasty])
    first = node(nasty, workers, gateway=serving, events=[Event(1, NOW, nasty, nasty)], on=machine)
    return fleet(first, unheard_node(f"3{nasty}", error=nasty), name=nasty)


def version(id, source):
    return Version(id * 4, source, 15 * GIB)


OLDER, OLD = version("0c41d9e2", "acme/chat-8b-v1"), version("7f3a9b10", "acme/chat-8b-v2")
NEW = version("e52b77c4", "/mnt/checkpoints/chat-8b-v3")
ADVICE = Advice(Rebalance("chat", 1, 5), "input:output fell to 1:2, and p90 inter-token latency is 71 ms against 50 ms")


def operations():
    """Oldest first: one of each outcome, then a reload in its canary."""
    loaded = {"starting": 1.2, "loading": 6.4, "warming up": 0.8}
    moved = [Step("w-2", "prefill → decode", StepState.DONE)]
    broken = [
        Step("node-0", "fetch the weights", StepState.DONE, phases_s={"downloading": 41.0, "verifying": 3.1}),
        Step("w-0", "load beside the old weights", StepState.FAILED, note="its probe produced NaN", phases_s=loaded),
        Step("w-1", "load beside the old weights", StepState.SKIPPED),
    ]
    rolling = [
        Step("node-0", "fetch the weights", StepState.DONE, phases_s={"copying": 9.0, "verifying": 3.1}),
        Step("w-0", "load beside the old weights", StepState.DONE, phases_s=loaded),
        Step("chat", "canary at 10% for 60 s", StepState.DONE),
        Step("w-1", "load beside the old weights", StepState.RUNNING, Progress("loading", 6 * GIB, 15 * GIB)),
        *(Step(f"w-{n}", "load beside the old weights") for n in range(2, 6)),
    ]
    canary = [
        CanarySide(OLD.id, 1840, 0, 0.41, 0.031, 212.0, 0.02),
        CanarySide(NEW.id, 198, 1, 0.44, 0.03, 240.0, 0.05),
    ]

    def record(id, change, actor, summary, age_s, took_s, state, **more):
        ended_at = took_s and NOW - age_s + took_s
        return Operation(id, change, ["chat"], actor, summary, NOW - age_s, state=state, ended_at=ended_at, **more)

    done, failed, cancelled = OperationState.DONE, OperationState.FAILED, OperationState.CANCELLED
    why, cause = "p90 inter-token latency was 64 ms against 50 ms", "w-0: its probe produced NaN"
    return [
        record(
            1,
            Rebalance("chat", 2, 4),
            "autopilot",
            "Rebalance chat to 2P + 4D",
            9e4,
            0.4,
            done,
            reason=why,
            steps=moved,
        ),
        record(
            2,
            Scale("chat", 8),
            "ana@ops",
            "Scale chat to 8",
            3000,
            7,
            cancelled,
            cancelled_by="bo@ops",
            cause="cancelled by bo@ops",
        ),
        record(
            3,
            Reload("chat", "acme/bad"),
            "ana@ops",
            "Reload chat from acme/bad",
            900,
            54,
            failed,
            cause=cause,
            steps=broken,
        ),
        record(
            4,
            Reload("chat", NEW.source, 0.1),
            "ana@ops",
            f"Reload chat from {NEW.source}",
            95,
            None,
            OperationState.RUNNING,
            steps=rolling,
            canary=canary,
        ),
    ]


def forecast():
    figures = [(1, 0.62, 0.034, False), (2, 0.31, 0.071, False), (3, 0.24, 0.12, False), (4, 0.22, 0.3, True)]
    splits = [SplitForecast(n, 6 - n, 0, ttft_s, gap_s, over, n == 1) for n, ttft_s, gap_s, over in figures]
    splits.append(SplitForecast(0, 0, 6, 0.45, 0.088, False, False))
    return Forecast(12.5, 0.5, {Role.PREFILL: 0.21, Role.DECODE: 0.97}, splits, splits[0], current=splits[1])


def led_fleet(*, reloading=False, history=None, simulated=False, lead_error=None):
    """Two models on one node of eight GPUs, and a lead that has advice, or else a reload under way."""
    workers = [
        worker(f"w-{n}", Role.PREFILL if n < 2 else Role.DECODE, model="chat", version=OLD.id, held=70 * n + 30)
        for n in range(6)
    ]
    workers[3] = replace(workers[3], pin=Pin.PINNED)
    workers.append(worker("w-6", Role.MIXED, model="code", version=OLDER.id))
    chat, pulls = ModelStatus("chat", OLD, OLDER, advice=ADVICE), []
    if reloading:
        chat = ModelStatus("chat", OLD, OLDER, NEW)
        incoming = Replacement("4", "chat", NEW.id, Progress("loading", 6 * GIB, 15 * GIB))
        workers[:2] = replace(workers[0], version=NEW.id, leaving=1), replace(workers[1], replacement=incoming)
        workers.insert(2, worker("w-7", model="chat", version=OLD.id, retiring=True, state=State.DRAINING))
        pulls = [Pull("pull", "acme/code-8b", Progress("downloading", 3 * GIB, 15 * GIB))]
    history = operations()[: 4 if reloading else 3] if history is None else history
    lead = LeadStatus(AutopilotMode.ADVISE, [chat, ModelStatus("code", OLDER)], history)
    stored = [StoredVersion(each, 15 * GIB, NOW, True) for each in (OLDER, OLD, NEW)[: 2 + reloading]]
    machine = replace(host("gpu-0", gpus=8), simulated=simulated)
    first = node(workers=workers, gateway=gateway(), traffic=sparse_traffic(NOW - 600), on=machine, error=lead_error)
    status = replace(first.status, lead=lead, store=StoreStatus(stored, pulls, 900 * GIB), spare_devices=["cuda:7"])
    first = dataclasses.replace(first, status=status)
    return FleetView("staging", NOW, Targets(ttft_ms=1000, inter_token_ms=50), (first,), first.id)


def incident(id="i-1", remedy=None, summary="decode-0 has stalled", **changes):
    remedy = remedy or Remedy("restart decode-0", action=Action(Verb.RESTART, "node-1", "decode-0", 1))
    made = Incident(id, IncidentKind.STALLED_WORKER, Severity.CRITICAL, "decode-0", summary, NOW - 30, "a hang", remedy)
    return replace(made, **changes)


def with_incidents(view, *incidents):
    first = dataclasses.replace(view.nodes[0], status=replace(view.nodes[0].status, incidents=list(incidents)))
    return dataclasses.replace(view, nodes=(first, *view.nodes[1:]))


def with_every_text(value, nasty):
    """A copy of a struct in which each string is `nasty`."""
    if isinstance(value, Struct):
        return replace(value, **{name: with_every_text(each, nasty) for name, each in asdict(value).items()})
    if isinstance(value, list):
        return [with_every_text(each, nasty) for each in value]
    return nasty if type(value) is str else value


class NothingYet:
    """Logs, incidents, history and usage, for a test that only passes through their screens."""

    async def usage(self, query):
        raise StokerError("no lead")

    async def read(self, query):
        return LogPage([], {}, [])

    async def find(self, query):
        return []

    async def timeline(self, since, until):
        return []


class FakeSource:
    """Serves `current` and records what is asked. Raises `refusal` if that is set, and answers once `open` is."""

    def __init__(self, view):
        from support.request_views import FakeRequests  # which imports this module

        self.current = view
        self.requests = FakeRequests()
        self.logs = self.incidents = self.past = self.accounts = NothingYet()
        self.role_changes, self.actions, self.submitted, self.cancelled, self.modes = [], [], [], [], []
        self.cache_changes, self.records, self.promoted = [], [], []
        self.refusal = None
        self.unreachable = set()
        self.name_to_type = None
        self.outlook = forecast()
        self.older = []
        self.open = asyncio.Event()
        self.open.set()

    def view(self):
        return self.current

    async def act(self, action):
        self.actions.append(action)
        if action.node in self.unreachable:
            raise StokerError(f"cannot reach {action.node}")

    async def set_role(self, worker, role):
        self.role_changes.append((worker, role))
        await self._answer()

    async def forecast(self, model):
        await self._answer()
        return self.outlook

    async def preview(self, change):
        await self._answer()
        summary, outlook = f"Would {change.kind} {change.model}", self.outlook if change.kind == "rebalance" else None
        return Preview(summary, ["An effect"], None, "stoker …", self.name_to_type, outlook)

    async def submit(self, change, confirm=None):
        await self._answer()
        self.submitted.append((change, confirm))
        return Operation(9, change, [change.model], "me@here", f"Doing a {change.kind}", NOW)

    async def cancel(self, operation_id):
        self.cancelled.append(operation_id)

    async def promote(self, node_id):
        self.promoted.append(node_id)

    async def set_autopilot(self, mode):
        self.modes.append(mode)

    async def change_cache(self, change):
        await self._answer()
        self.cache_changes.append(change)

    async def routes(self, query):
        await self._answer()
        return self.records[-query.count :]

    async def history(self, count, before_id=None):
        await self._answer()
        return self.older

    async def _answer(self):
        await self.open.wait()
        if self.refusal:
            raise self.refusal
