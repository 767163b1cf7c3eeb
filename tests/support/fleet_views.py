"""Builders of `FleetView`s, and a `FleetSource` that serves them. The same arguments give the same view."""

import random

from msgspec.structs import replace

from stoker_core.protocol import Role
from stoker_core.report import KvReport, Progress, TierReport, Tiers, WorkerReport
from stoker_fleet.histogram import Histogram
from stoker_fleet.state import (
    Event,
    GatewayReport,
    GatewayStatus,
    GpuStatus,
    HostStatus,
    NodeStatus,
    State,
    WorkerRates,
    WorkerStatus,
)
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


class FakeSource:
    """Serves `current`, records role changes, and refuses them with `refusal` if that is set."""

    def __init__(self, view):
        self.current = view
        self.role_changes = []
        self.actions = []
        self.refusal = None

    def view(self):
        return self.current

    async def act(self, action):
        self.actions.append(action)

    async def set_role(self, worker, role):
        self.role_changes.append((worker, role))
        if self.refusal:
            raise self.refusal
