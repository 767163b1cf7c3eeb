"""Made-up fleets with a tiered cache, whose figures come from counters, as an agent's do."""

import dataclasses
import math
import random

from msgspec.structs import replace

from stoker_core.cache_report import KvReport, LeaseReport, PeerReport, TierBudget, TierName, TierReport, Tiers
from stoker_core.protocol import Role
from stoker_fleet.action import Action, Verb
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.cache_history import CacheRecorder, sample_between
from stoker_fleet.incident import Incident, IncidentKind, Remedy, Severity
from stoker_fleet.routes import Bid, HotPrefix, Misses, Reason, RouteRecord, RoutingReport
from stoker_fleet.state import ClusterProcess, State
from stoker_fleet.tracing import TraceReport
from support import fleet_views as views
from support.fleet_views import GIB, MIB, NOW

# Capacity, share of prompt tokens, bytes written and read a second, and seconds that a block survives.
_TIERS = {
    TierName.DEVICE: (2 * GIB, 0.55, 60 * MIB, 3 * MIB, 14),
    TierName.HOST: (6 * GIB, 0.2, 40 * MIB, 18 * MIB, 95),
    TierName.DISK: (25 * GIB, 0.08, 30 * MIB, 7 * MIB, 0),
    TierName.CLUSTER: (512 * GIB, 0.02, 12 * MIB, MIB, 0),
}


def kv_at(age_s, tiers, phase=0):
    """Of a worker that began `age_s` ago. Its counters rise in waves."""

    def counter(per_s, period_s):
        return int(per_s * (age_s + 0.12 * period_s * math.sin(2 * math.pi * age_s / period_s + phase)))

    reports = {}
    for order, name in enumerate(tiers):
        capacity, share, written, read, survival_s = _TIERS[name]
        evicted = counter(9 - 3 * order, 29) if survival_s else 0
        reports[name] = TierReport(
            used_bytes=min(capacity * 97 // 100, written * age_s * (8 if name is TierName.CLUSTER else 1)),
            capacity_bytes=capacity,
            hit_tokens=int(1000 * share * age_s) + (counter(60, 53) - 60 * age_s) * (1, -1, 0, 0)[order],
            active_bytes=0 if order else int(capacity * (0.3 + 0.15 * math.sin(age_s / 7 + phase))),
            leased_bytes=0 if order else 100 * MIB,
            written_bytes=counter(written, 37),
            read_bytes=counter(read, 23),
            evicted_blocks=evicted,
            evicted_idle_s=evicted * survival_s,
            volume_free_bytes=310 * GIB if name is TierName.DISK else None,
        )
    return KvReport(
        1024,
        350,
        640,
        tiers=Tiers(**reports),
        peers=PeerReport(30 * age_s, counter(3 * MIB, 31)),
        prompt_tokens=1000 * age_s,
        token_bytes=128 * 1024,
        budget=TierBudget(6 * GIB, 25 * GIB, 100 * GIB),
        oldest_leases=[LeaseReport("req-31", 0.2, 50, expired=False, owner_gone=False)],
    )


def caching_worker(id, role, tiers, phase=0, age_s=400):
    recorder = CacheRecorder()
    for then_s in range(max(0, age_s - 140), age_s + 1, 2):
        recorder.hear(NOW - age_s + then_s, kv_at(then_s, tiers, phase))
    plain, kv = views.worker(id, role), kv_at(age_s, tiers, phase)
    now = sample_between(kv_at(age_s - 10, tiers, phase), kv, 10, 0)
    report = replace(plain.report, kv=kv, wire="rdma via mlx5_0, GPU memory")
    return replace(plain, report=report, rates=replace(plain.rates, cache=now, cache_history=recorder.samples))


def routing(names):
    tiers = list(TierName)
    prefixes = [
        HotPrefix(f"{0x9E3779B1 * (n + 1) % 2**32:08x}", views.MODEL, 900 + 640 * n, 400 // (n + 1), NOW - 3 * n, held)
        for n in range(10)
        for held in [{name: tiers[(at + n // 3) % 3] for at, name in enumerate(names[n % 2 : 4 - n // 4])}]
    ]
    misses = {name: Misses(30_000, 4_000 * at, 2_000, 300) for at, name in enumerate(names)}
    return RoutingReport("cache", 48_200, 1, {Reason.CACHE: 700, Reason.LOAD: 300}, misses, prefixes)


def route_records(names=("w-0", "w-1", "w-2", "w-3"), count=30):
    records = []
    for n in range(count):
        chance = random.Random(n)
        chosen, other = chance.sample(names, 2)
        prompt, reason = chance.randrange(800, 9000), chance.choice([Reason.CACHE, Reason.CACHE, Reason.LOAD])
        device, host = (prompt // 2, prompt // 3) if reason is Reason.CACHE else (prompt // 8, 0)
        left = prompt - device - host
        bids = Bid(chosen, left + 200, 200, device, host), Bid(other, prompt + 900, 900)
        at, misses = NOW - count + n, Misses(left - 64, 64)
        records.append(RouteRecord(f"req-{n}", at, views.MODEL, prompt, device + host, misses, reason, *bids, other))
    return records


def cached_fleet(size=8, tiers=tuple(TierName), *, simulated=False, age_s=400):
    """Four workers to a node."""
    kinds = [caching_worker("", Role.DECODE if n else Role.PREFILL, tiers, n / 3, age_s) for n in range(min(size, 4))]
    workers = [replace(kinds[n % 4], id=f"w-{n}") for n in range(size)]
    gateway = views.gateway()
    gateway = replace(gateway, report=replace(gateway.report, routing=routing([each.id for each in workers])))
    traffic = [
        replace(each, misses=Misses(missed * 7 // 10, missed // 5, missed // 14, missed // 35))
        for each in views.sparse_traffic(NOW - 600)
        for missed in [each.prompt_tokens - each.cached_tokens]
    ]
    nodes = []
    for first in range(0, size, 4):
        serving = {} if first else {"gateway": gateway, "traffic": traffic}
        machine = replace(views.host(f"gpu-{first // 4}"), simulated=simulated)
        node = views.node(f"node-{first // 4}", workers[first : first + 4], on=machine, **serving)
        store = ["cache-master", "cache-storage"][bool(first) :] if TierName.CLUSTER in tiers else []
        nodes.append(with_status(node, cluster_cache=[ClusterProcess(each, State.READY, 4300) for each in store]))
    return views.fleet(*nodes, name="staging")


def troubled_fleet():
    """A full disk, a dead worker, a dead master and a lost node."""
    first, second = cached_fleet(tiers=tuple(TierName)[:3]).nodes
    full, *others, _ = first.workers
    disk = replace(full.report.kv.tiers.disk, warning="/mnt/nvme0 is full", dropped_blocks=1200, failed_reads=3)
    kv = replace(full.report.kv, tiers=replace(full.report.kv.tiers, disk=disk))
    workers = [replace(full, report=replace(full.report, kv=kv)), *others, views.down_worker("w-3", Role.DECODE, "OOM")]
    master = ClusterProcess("cache-master", State.DOWN, error="exited with status 1")
    lost = dataclasses.replace(second, age_s=42.0, error="connection refused")
    return views.fleet(with_status(first, workers=workers, cluster_cache=[master]), lost, name="staging")


def paged_fleet():
    """w-1 and w-5 have leaked, and node-1's disk is full."""

    def changed(worker, name, figures, **kv_figures):
        kv, now = worker.report.kv, worker.rates.cache
        kv = replace(kv, tiers=replace(kv.tiers, **{name: replace(kv.tiers[name], **figures)}), **kv_figures)
        sizes = {key: value for key, value in figures.items() if key in now.tiers[name]._fields}
        now = replace(now, tiers=now.tiers | {name: now.tiers[name]._replace(**sizes)})
        return replace(worker, report=replace(worker.report, kv=kv), rates=replace(worker.rates, cache=now))

    def leaking(worker, age_s):
        figures = {"active_bytes": 0, "leased_bytes": 1800 * MIB, "leaked_bytes": 1800 * MIB}
        leases = [LeaseReport(f"req-{age_s + n}", age_s - n, 300, expired=True, owner_gone=True) for n in range(3)]
        return changed(worker, TierName.DEVICE, figures, leaked_blocks=900, oldest_leases=leases)

    def incident(id, kind, subject, summary, remedy):
        return Incident(id, kind, Severity.WARNING, subject, summary, NOW - 200, "made up", remedy)

    def reclaim(node, worker):
        remedy = Remedy(f"Reclaim the blocks of {worker}", action=Action(Verb.RECLAIM, node, worker))
        return incident(
            f"leak-{worker}", IncidentKind.LEAKED_LEASES, worker, f"{worker} has leaked 88% of its KV", remedy
        )

    first, second = cached_fleet().nodes
    full = {"full": True, "volume_free_bytes": 8192, "write_errors": 3, "checksum_failures": 1, "written_bytes": 0}
    ours, theirs = list(first.workers), [changed(worker, TierName.DISK, full) for worker in second.workers]
    ours[1], theirs[1] = leaking(ours[1], 540), leaking(theirs[1], 100)
    gateway, traces = first.status.gateway, TraceReport(computed_by_tenant={"key-1": 900, "key-2": 410_000})
    trim = Remedy("Trim the disk tier", cache_change=CacheChange(CacheVerb.TRIM, "node-1", TierName.DISK))
    incidents = [
        reclaim("node-0", "w-1"),
        reclaim("node-1", "w-5"),
        incident("disk", IncidentKind.FULL_DISK, "node-1", "The disk of node-1 is full", trim),
    ]
    gateway = replace(gateway, report=replace(gateway.report, traces=traces))
    first = with_status(first, workers=ours, gateway=gateway, incidents=incidents)
    return views.fleet(first, with_status(second, workers=theirs), name="staging")


def with_status(node, **changes):
    status = replace(node.status, **changes)
    return dataclasses.replace(node, status=status, workers=tuple(status.workers))
