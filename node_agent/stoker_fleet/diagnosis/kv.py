"""Rules for the device's KV pool: too little of it, and blocks that nobody will give back."""

from collections.abc import Iterator

from stoker_core.cache_report import KvReport
from stoker_core.protocol import Role
from stoker_core.words import counted, named
from stoker_fleet.action import Verb
from stoker_fleet.diagnosis import remedies
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.scene import RECENT_S, Scene
from stoker_fleet.diagnosis.words import duration
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.operation import Scale
from stoker_fleet.preview import command
from stoker_fleet.state import SERVING_STATES, WorkerStatus

_FULL_SHARE, _RELIEVED_SHARE = 0.85, 0.7
_PRESSURE_S = 20.0  # a burst is what the queue is for
_LEAK_S = 1.0  # a worker's count is an audit, not a guess
_GRAVE_LEAK_SHARE = 0.25


def held_share(workers: list[WorkerStatus]) -> float:
    """Queued work gives its blocks up at once, so they do not count."""
    reports = [worker.report for worker in workers if worker.report]
    held_blocks = sum(report.kv.held_blocks - report.background.held_blocks for report in reports)
    return held_blocks / max(1, sum(report.kv.total_blocks for report in reports))


def kv_pressure(scene: Scene) -> Iterator[Finding]:
    for model, pools in scene.native_pools.items():
        share, role = max((held_share(workers), role) for role, workers in pools.items())
        if share < (_RELIEVED_SHARE if scene.is_open(IncidentKind.KV_PRESSURE, model) else _FULL_SHARE):
            continue
        preemptions, rejected = scene.recent_work(model).preemptions, scene.recent.rejected
        waiting = sum(gateway.waiting for gateway in scene.gateways)
        if not (preemptions or rejected or waiting):
            continue
        of_model = f" of {model}" if scene.has_several_models else ""
        effect = "preempting" if preemptions else "turning requests away" if rejected else "requests wait"
        yield Finding(
            kind=IncidentKind.KV_PRESSURE,
            scope=model,
            severity=Severity.CRITICAL if rejected else Severity.WARNING,
            summary=f"{role.capitalize()} KV{of_model} is {share:.0%} full and {effect}",
            cause=f"The running requests need more KV than the {role} pool has",
            remedy=_more_room(scene, model, role),
            evidence=[
                _split([worker.report.kv for worker in pools[role] if worker.report]),
                f"{counted(preemptions, 'preemption')} in {RECENT_S:g} s; {waiting:,} waiting at the gateways",
            ],
            workers=[worker.id for worker in pools[role]],
            opens_after_s=_PRESSURE_S,
        )


def _more_room(scene: Scene, model: str, role: Role) -> Remedy:
    size = sum(worker.model == model and not worker.retiring for worker in scene.view.workers)
    advice = scene.advice(model)
    if advice and not (isinstance(advice.change, Scale) and advice.change.workers < size):
        return remedies.resize_pools(scene, f"Take the autopilot's advice: {advice.change.kind} {model}", advice.change)
    if any(node.spare_devices and not node.cordoned for node in scene.nodes.values()):
        return remedies.resize_pools(scene, f"Add a {role} worker on a spare GPU", Scale(model, size + 1, role))
    text = f"No GPU is spare: move a worker to the {role} pool, enlarge its device tier, or send less"
    return Remedy(text, command("rebalance", *(["--name", model] if scene.has_several_models else [])))


def leaked_leases(scene: Scene) -> Iterator[Finding]:
    leaking: dict[str, list[WorkerStatus]] = {}
    for worker in scene.workers.values():
        if worker.report and worker.report.kv.leaked_blocks and worker.state in SERVING_STATES:
            leaking.setdefault(worker.node, []).append(worker)
    for node_id, workers in leaking.items():
        pools = [worker.report.kv for worker in workers if worker.report]
        leaked = sum(kv.leaked_blocks for kv in pools)
        share = leaked / max(1, sum(kv.total_blocks for kv in pools))
        ids, evidence = [worker.id for worker in workers], [_split(pools)]
        cause = "Blocks are held by no request and no lease"
        if oldest := max((each for kv in pools for each in kv.oldest_leases), key=lambda e: e.age_s, default=None):
            peer = "its peer is dead" if oldest.owner_gone else "its peer is still connected"
            state = ", has expired," if oldest.expired else ""
            evidence.append(f"The oldest lease is {duration(oldest.age_s)} old{state} and {peer}")
            cause = "Leases outlived their requests and were not released" if oldest.expired else cause
        text = f"Reclaim the leaked blocks of {named(ids)}, with no restart"
        yield Finding(
            kind=IncidentKind.LEAKED_LEASES,
            scope=node_id,
            subject=node_id if workers[1:] else ids[0],
            severity=Severity.CRITICAL if share >= _GRAVE_LEAK_SHARE else Severity.WARNING,
            summary=f"{named(ids)} leaked {counted(leaked, 'KV block')}, {share:.0%} of the pool",
            cause=f"{cause}. That is a bug in Stoker, and worth a report",
            remedy=remedies.on_node(text, Verb.RECLAIM, node_id)
            if workers[1:]
            else remedies.on_process(text, Verb.RECLAIM, workers[0]),
            evidence=evidence,
            workers=ids,
            opens_after_s=_LEAK_S,
        )


def _split(pools: list[KvReport]) -> str:
    active = awaiting = 0
    for kv in pools:
        block_bytes = kv.tiers.device.capacity_bytes / max(1, kv.total_blocks)
        expired = sum(lease.blocks for lease in kv.oldest_leases if lease.expired)
        leased = round(kv.tiers.device.leased_bytes / block_bytes) if block_bytes else 0
        owned = max(0, kv.held_blocks - kv.leaked_blocks)
        awaiting += (waits := min(owned, max(0, leased - expired)))
        active += owned - waits
    reusable, ownerless = sum(kv.reusable_blocks for kv in pools), sum(kv.leaked_blocks for kv in pools)
    return (
        f"Of {sum(kv.total_blocks for kv in pools):,} blocks: {active:,} active, {reusable:,} reusable, "
        f"{awaiting:,} awaiting transfer, {ownerless:,} ownerless"
    )
