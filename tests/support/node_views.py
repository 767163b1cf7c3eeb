"""Views of hosts with GPUs, well and unwell."""

import dataclasses
import math

from msgspec.structs import replace

from stoker_agent.xids import xid_of
from stoker_core.cache_report import TierReport, Tiers
from stoker_core.protocol import Role
from stoker_fleet.event import Event
from stoker_fleet.gpu import GPU_GUARD, GpuProcess, GpuStatus, Recovery
from stoker_fleet.state import TREND_SAMPLES, HostStatus, HostTrend
from support import fleet_views as views
from support.fleet_views import GIB, NOW

HALT = "restarts halted: GPU 3: Xid 79, fallen off the bus; restart the host"


def gpu_worker(number):
    role = Role.DECODE if number % 4 else Role.PREFILL
    worker = views.worker(f"{role}-{number}", role, busy=(40 + number * 37 % 60) / 100, pid=5000 + number)
    tiers = Tiers(TierReport(capacity_bytes=(30 + number % 3 * 6) * GIB), TierReport((9 + number * 7 % 20) * GIB))
    device = f"cuda:{number % 8}"
    report = replace(worker.report, device=device, weight_bytes=30 * GIB, kv=replace(worker.report.kv, tiers=tiers))
    return replace(worker, device=device, report=report, memory_bytes=tiers.host.used_bytes + 3 * GIB)


def gpu(number, worker=None):
    used_bytes = worker.report.kv.tiers.device.capacity_bytes + 34 * GIB if worker else GIB // 2
    busy = round(100 * worker.rates.busy_share) if worker else 0
    load = (used_bytes, 80 * GIB, busy, 70.0 + 6 * busy, 700.0, 32 + busy * 2 // 5)
    return GpuStatus(
        *(number % 8, f"GPU-{number:08x}-7c1e-4b7a", "NVIDIA H100 80GB HBM3", *load),
        workers=[worker.id] if worker else [],
        throttled_by=["power cap"] if busy > 94 else [],
        ecc_corrected=12 * (number == 5),
        ecc_uncorrected=0,
        remap_pending=False,
        nvlinks=18,
        nvlinks_up=18,
        nvlink_errors=0,
        processes=[GpuProcess(worker.pid, used_bytes)] if worker else [],
    )


def with_trend(host):
    """Ending at its figures of now, with a gap."""

    def series(latest, swing):
        ages = reversed(range(TREND_SAMPLES))
        return [None if 20 <= age < 23 else round(latest + swing * math.sin(age / 4)) for age in ages]

    ram_percent = 100 * host.memory_used_bytes / host.memory_total_bytes
    gpu_percent = series(68, 25) if host.gpus else []
    return replace(host, trend=HostTrend(series(host.cpu_percent, 10), series(ram_percent, 1), gpu_percent))


def workstation():
    """What `make demo` shows."""
    view = views.busy_fleet()
    return dataclasses.replace(
        view, nodes=tuple(changed(each, host=with_trend(each.status.host)) for each in view.nodes)
    )


def gpu_node(index, worker_count=8, **options):
    workers = [gpu_worker(8 * index + slot) for slot in range(worker_count)]
    gpus = [gpu(8 * index + slot, workers[slot] if slot < worker_count else None) for slot in range(8)]
    host = HostStatus(
        f"gpu-{index}.rack-1", 64, 14.0 + index * 7 % 30, (200 + index * 90 % 700) * GIB, 1024 * GIB, gpus
    )
    return views.node(f"node-{index}", workers, on=with_trend(host), **options)


def changed(node, **changes):
    status = replace(node.status, **changes)
    return dataclasses.replace(node, status=status, workers=tuple(status.workers))


def broken_node(index=0):
    """One GPU has fallen off the bus, one is hot, and one has lost a link."""
    node = gpu_node(index, 7, gateway=views.gateway())
    gpus, workers = list(node.status.host.gpus), list(node.workers)
    gone = GpuStatus(3, gpus[3].uuid, gpus[3].name, error="GPU is lost", lost=True, workers=gpus[3].workers)
    gpus[3] = replace(
        gone, xids=[xid_of(79, NOW - 95)], recovery=Recovery.RESTART_HOST, fault="Xid 79, fallen off the bus"
    )
    gpus[5] = replace(gpus[5], temperature_c=91, slowed=True, throttled_by=["thermal"])
    gpus[6] = replace(gpus[6], nvlinks_up=17, xids=[xid_of(9999, NOW - 7200)])
    halted = views.down_worker(workers[3].id, Role.DECODE, HALT)
    workers[3] = replace(halted, node=node.id, halted=True, cordoned=True, device="cuda:3")
    events = [
        Event(1, NOW - 600, workers[3].id, "ready as decode"),
        Event(2, NOW - 95, node.id, "GPU 3 reports Xid 79, fallen off the bus"),
        Event(3, NOW - 95, workers[3].id, f"cordoned, and its restarts halted by {GPU_GUARD}", GPU_GUARD),
    ]
    host = replace(node.status.host, gpus=gpus)
    return changed(node, host=host, workers=workers, events=events, spare_devices=["cuda:7"])


def rack(size=6):
    odd = [broken_node(), gpu_node(1), changed(gpu_node(2), cordoned=True)]
    odd += [gpu_node(3, age_s=42.0, error="connection refused")]
    return views.fleet(*odd, *map(gpu_node, range(len(odd), size)), name="rack-1")


def hostile_rack(nasty):
    view = views.hostile_fleet(nasty)
    first, worker = view.nodes[0], view.nodes[0].workers[0]
    card = GpuStatus(0, nasty, nasty, error=nasty, workers=[worker.id], throttled_by=[nasty], pci_address=nasty)
    host = replace(first.status.host, gpus=[card, replace(card, recovery=Recovery.UNKNOWN, fault=nasty)], xid_gap=nasty)
    workers = [replace(each, device=nasty, stacks_file=nasty) for each in first.workers]
    return dataclasses.replace(view, nodes=(changed(first, host=host, workers=workers), *view.nodes[1:]))
