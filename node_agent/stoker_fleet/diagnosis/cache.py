"""Rules for the prefix cache: a disk with no room, and hits that have gone."""

from collections import Counter
from collections.abc import Iterator

from stoker_core.cache_report import TierName
from stoker_core.words import counted, named
from stoker_fleet.cache_change import CacheChange, CacheVerb
from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.memory import Baseline
from stoker_fleet.diagnosis.scene import RECENT_S, Scene
from stoker_fleet.diagnosis.words import size
from stoker_fleet.incident import IncidentKind, Remedy, Severity
from stoker_fleet.preview import command
from stoker_fleet.routes import Misses
from stoker_fleet.state import WorkerStatus
from stoker_fleet.traffic import HISTORY_S

FLEET = "fleet"
_FULL_DISK_S = 2.0
_KEEP_SHARE = 0.5
_LEAST_USUAL_RATE = 0.3
_COLLAPSED, _RECOVERED = 0.5, 0.75  # of the usual rate
_LEAST_RECENT, _LEAST_EARLIER = 8, 20  # requests
_COLLAPSE_S = 20.0
_REFILL_S = 180.0  # after something emptied a cache on purpose
_NEW_NORMAL_S = 3600.0
_CAUSES = {
    "evicted": "The prefixes in use no longer fit: they are evicted before they come back",
    "routed_away": "Requests go to other workers than those that hold their prefixes",
    "unread": "A tier holds the prefixes, but its reads fail or are slower than computing",
}


def full_disks(scene: Scene) -> Iterator[Finding]:
    hosts: dict[str, list[WorkerStatus]] = {}  # agents that share a host share its volumes
    for worker in scene.workers.values():
        if worker.report and worker.report.kv.tiers.disk.full:
            hosts.setdefault(scene.nodes[worker.node].host.hostname, []).append(worker)
    for hostname, workers in hosts.items():
        tiers = [worker.report.kv.tiers.disk for worker in workers if worker.report]
        nodes = list(dict.fromkeys(worker.node for worker in workers))
        free = [tier.volume_free_bytes for tier in tiers if tier.volume_free_bytes is not None]
        used_bytes, capacity_bytes = sum(t.used_bytes for t in tiers), sum(t.capacity_bytes for t in tiers)
        errors, damaged = sum(t.write_errors for t in tiers), sum(t.checksum_failures for t in tiers)
        evidence = [
            f"Its volume has {size(min(free)) if free else 'n/a'} free; the tier holds {size(used_bytes)} "
            f"of its {size(capacity_bytes)}",
            f"{counted(errors, 'write error')} and {counted(damaged, 'checksum failure')}",
        ]
        tenants = sum((Counter(gateway.traces.computed_by_tenant) for gateway in scene.gateways), Counter[str]())
        evidence += [
            f"The tenant writing most is {name}, with {counted(tokens, 'new token')} in the last minute"
            for name, tokens in tenants.most_common(1)
        ]
        yield Finding(
            kind=IncidentKind.FULL_DISK,
            scope=hostname,
            subject=nodes[0],
            severity=Severity.WARNING,
            summary=f"The disk tier of {named(nodes)} is full and bypassed",
            cause="Its volume filled up before the tier reached its size, so new blocks are not written",
            remedy=_make_room(scene, workers),
            evidence=evidence,
            workers=[worker.id for worker in workers],
            opens_after_s=_FULL_DISK_S,
        )


def _make_room(scene: Scene, workers: list[WorkerStatus]) -> Remedy:
    def stored(among: list[WorkerStatus]) -> Counter[str]:
        used = Counter[str]()
        for worker in among:
            used[worker.node] += worker.report.kv.tiers.disk.used_bytes if worker.report else 0
        return +used

    full = stored(workers)
    if not full:
        return Remedy(f"The tier holds nothing to trim: remove other files from the volume on {workers[0].node}")
    everywhere = len(full) > 1 and full.keys() == stored(list(scene.workers.values())).keys()
    targets = [] if everywhere else [full.most_common(1)[0][0]]
    return Remedy(
        f"Trim the coldest {1 - _KEEP_SHARE:.0%} of the disk tier of {named(targets or list(full))}",
        command("cache", "trim", *targets, "--tier", "disk", "--keep", f"{_KEEP_SHARE:.0%}"),
        cache_change=CacheChange(CacheVerb.TRIM, next(iter(targets), None), TierName.DISK, keep_share=_KEEP_SHARE),
    )


def hit_rate_collapse(scene: Scene) -> Iterator[Finding]:
    """Prompts that are simply new are no fault of the cache, so only the other misses count."""
    recent, memory = scene.recent, scene.memory
    if memory.hit_rate and scene.now - memory.hit_rate.changed_at > _NEW_NORMAL_S:
        memory.hit_rate = None
    if recent.ttft.total < _LEAST_RECENT or not recent.prompt_tokens:
        return
    rate, is_open = recent.cached_tokens / recent.prompt_tokens, scene.is_open(IncidentKind.HIT_RATE_COLLAPSE, FLEET)
    lost = {cause: getattr(recent.misses, cause) / recent.prompt_tokens for cause in _CAUSES}
    usual = memory.hit_rate.value if memory.hit_rate else _usual_rate(scene) if any(lost.values()) else 0.0
    collapsed = usual >= _LEAST_USUAL_RATE and rate < usual * (_RECOVERED if is_open else _COLLAPSED)
    if not collapsed or sum(lost.values()) < (usual - rate) / 2 or (not is_open and _is_refilling(scene)):
        memory.hit_rate = memory.hit_rate if is_open else None
        return
    memory.hit_rate = memory.hit_rate or Baseline(usual, scene.now)
    cause = max(lost, key=lost.__getitem__)
    queued = sum(w.report.queued - w.report.background.queued for w in scene.workers.values() if w.report)
    yield Finding(
        kind=IncidentKind.HIT_RATE_COLLAPSE,
        scope=FLEET,
        severity=Severity.WARNING,
        summary=f"The cache's hit rate fell from {usual:.0%} to {rate:.0%}",
        cause=_CAUSES[cause],
        remedy=_restore_hits(cause),
        evidence=[_describe_misses(recent.misses, recent.prompt_tokens), f"{queued:,} queued at the workers"],
        opens_after_s=_COLLAPSE_S,
    )


def _usual_rate(scene: Scene) -> float:
    earlier = scene.samples(RECENT_S, HISTORY_S)
    if sum(sample.completed for sample in earlier) < _LEAST_EARLIER:
        return 0.0
    return sum(sample.cached_tokens for sample in earlier) / max(1, sum(sample.prompt_tokens for sample in earlier))


def _is_refilling(scene: Scene) -> bool:
    since = scene.now - _REFILL_S
    operations = scene.lead.operations if scene.lead else []
    events = (event for node in scene.nodes.values() for event in node.events if event.at > node.at - _REFILL_S)
    return (
        any(operation.ended_at is None or operation.ended_at > since for operation in operations)
        or any(scene.disturbed_within(worker_id, _REFILL_S) for worker_id in scene.workers)
        or any(verb in event.text for event in events for verb in CacheVerb)
    )


def _describe_misses(misses: Misses, prompt_tokens: int) -> str:
    causes = Misses.__struct_fields__
    shares = (f"{getattr(misses, cause) / prompt_tokens:.0%} {cause.replace('_', ' ')}" for cause in causes)
    return f"Of the prompt tokens in {RECENT_S:g} s: {', '.join(shares)}"


def _restore_hits(cause: str) -> Remedy:
    """None of these has one right answer, so none has a key."""
    if cause == "routed_away":
        return Remedy("See why requests were routed as they were; the holders may be overloaded", command("routes"))
    if cause == "unread":
        return Remedy("Find the tier with failed or declined reads, and check its disk or network", command("cache"))
    return Remedy("See how long blocks survive in each tier, and enlarge the lowest one", command("cache"))
