"""Which findings are one incident."""

from collections.abc import Iterable
from dataclasses import replace

from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.incident import Incident, Severity
from stoker_fleet.incident import IncidentKind as Kind

MANY = "*"  # the scope of several findings of one kind, taken together
_FOLD_FROM = 3
_MOST_LISTED = 6
_PLURALS = {
    Kind.STALLED_WORKER: "workers are STALLED",
    Kind.CRASH_LOOP: "workers are in a restart loop",
    Kind.SERVER_DOWN: "servers are down",
    Kind.LOST_NODE: "nodes do not answer",
    Kind.GATEWAY_DOWN: "gateways are down",
    Kind.LEAKED_LEASES: "nodes have leaked KV blocks",
    Kind.FULL_DISK: "disk tiers are full and bypassed",
    Kind.SLOW_TRANSFER: "places have slow or failing KV transfers",
    Kind.GPU_FAULT: "nodes have GPU faults",
}
_LOST_CAPACITY = (Kind.LOST_NODE, Kind.GPU_FAULT, Kind.CRASH_LOOP, Kind.STALLED_WORKER, Kind.SERVER_DOWN)
# For each symptom, what may cause it, the likeliest first. No kind is among the causes of its own causes.
_ON_THE_SAME_WORKERS = {
    Kind.CRASH_LOOP: (Kind.LOST_NODE, Kind.GPU_FAULT, Kind.BAD_CANARY),
    Kind.STALLED_WORKER: (Kind.LOST_NODE, Kind.GPU_FAULT, Kind.BAD_CANARY, Kind.CRASH_LOOP, Kind.SERVER_DOWN),
    Kind.SERVER_DOWN: (Kind.LOST_NODE, Kind.GPU_FAULT, Kind.BAD_CANARY, Kind.CRASH_LOOP),
    Kind.SLOW_TRANSFER: _LOST_CAPACITY,
}
_ANYWHERE_IN_THE_MODEL = {
    Kind.KV_PRESSURE: (Kind.LEAKED_LEASES, *_LOST_CAPACITY, Kind.TRAFFIC_SHIFT, Kind.SLOW_TRANSFER),
    Kind.TRAFFIC_SHIFT: _LOST_CAPACITY,
    Kind.LONG_QUEUE: (*_LOST_CAPACITY, Kind.KV_PRESSURE),
    Kind.MISSED_TARGET: (*_LOST_CAPACITY, Kind.KV_PRESSURE, Kind.LONG_QUEUE),
    Kind.QUEUE_BACKLOG: (Kind.GATEWAY_DOWN, *_LOST_CAPACITY),
    Kind.HIT_RATE_COLLAPSE: (
        Kind.FULL_DISK,
        *_LOST_CAPACITY,
        Kind.LEAKED_LEASES,
        Kind.TRAFFIC_SHIFT,
        Kind.KV_PRESSURE,
    ),
}


def explains(scene: Scene, cause: Finding | Incident, symptom: Finding | Incident) -> bool:
    if cause.kind in _ON_THE_SAME_WORKERS.get(symptom.kind, ()):
        return bool(symptom.workers) and set(symptom.workers) <= set(cause.workers)
    if cause.kind not in _ANYWHERE_IN_THE_MODEL.get(symptom.kind, ()):
        return False
    if cause.kind is Kind.LOST_NODE and cause.severity is Severity.WARNING:  # only its agent is gone
        return False
    if symptom.kind is Kind.QUEUE_BACKLOG:  # some workers or gateways are enough to move it
        return not scene.gateways if cause.kind is Kind.GATEWAY_DOWN else scene.is_unserved(symptom.scope)
    hit = set(cause.workers)
    models = {worker.model for worker in scene.view.workers if worker.id in hit}
    return bool(models) if symptom.kind in (Kind.HIT_RATE_COLLAPSE, Kind.MISSED_TARGET) else symptom.scope in models


def causes_first(kind: Kind) -> int:
    """A sort key."""
    causes = (*_ON_THE_SAME_WORKERS.get(kind, ()), *_ANYWHERE_IN_THE_MODEL.get(kind, ()))
    return 1 + max(map(causes_first, causes), default=0)


def fold(scene: Scene, kind: Kind, findings: list[Finding]) -> list[Finding]:
    """Many of a kind are one incident. It stays that one as they get fewer, and offers their remedies in turn."""
    if kind not in _PLURALS or len(findings) < (1 if scene.is_open(kind, MANY) else _FOLD_FROM):
        return findings
    first = min(findings, key=lambda each: (not each.remedy.has_fix, each.severity is not Severity.CRITICAL))
    if len(findings) == 1:
        return [replace(first, scope=MANY)]
    nodes = {scene.node_of.get(each.subject or "") for each in findings}
    evidence = [each.summary for each in findings[:_MOST_LISTED]]
    evidence += [f"And {len(findings) - _MOST_LISTED} more"] if findings[_MOST_LISTED:] else []
    return [
        replace(
            first,
            scope=MANY,
            subject=nodes.pop() if len(nodes) == 1 else None,
            severity=gravest(each.severity for each in findings),
            summary=f"{len(findings)} {_PLURALS[kind]}",
            evidence=[*evidence, *(f"{first.subject}: {line}" for line in first.evidence)],
            workers=[worker_id for each in findings for worker_id in each.workers],
        )
    ]


def gravest(severities: Iterable[Severity]) -> Severity:
    return Severity.CRITICAL if Severity.CRITICAL in severities else Severity.WARNING
