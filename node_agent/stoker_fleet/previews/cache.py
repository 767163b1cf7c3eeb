"""What a resize, a trim or a flush of the KV cache would do, from the workers' last reports."""

import shlex
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from stoker_core.cache_report import KvReport, TierName
from stoker_core.errors import StokerError
from stoker_core.launch import each_device
from stoker_core.memory_plan import GPU_USABLE_SHARE
from stoker_core.report import WorkerReport
from stoker_core.words import named, noun_for
from stoker_fleet.cache_change import CacheChange, CacheVerb, pool_has_size
from stoker_fleet.preview import Preview
from stoker_fleet.previews.direct import RESTART_DRAIN_S
from stoker_fleet.sizes import about_size, spell_size
from stoker_fleet.state import SERVING_STATES, HostStatus, State, WorkerStatus
from stoker_fleet.view import FleetView, NodeView

_names = partial(named, most=6)


@dataclass(frozen=True)
class _Serving:
    """A worker that has figures."""

    status: WorkerStatus
    report: WorkerReport
    host: HostStatus
    neighbours: int  # the workers of its node, itself included

    @property
    def kv(self) -> KvReport:
        return self.report.kv


def preview_cache_change(view: FleetView, change: CacheChange) -> Preview:
    """Raises `StokerError` to refuse it."""
    change.check()
    nodes = nodes_touched(view, change)
    if not nodes:
        raise StokerError(f"there is no worker or node {change.target!r}")
    if all(node.error or node.status is None for node in nodes):
        raise StokerError(f"cannot reach {nodes[0].id} at {nodes[0].url}: {nodes[0].error or 'it has not answered'}")
    covered = [worker for node in nodes for worker in node.workers if change.covers(node.id, worker.id)]
    if covered and all(worker.external for worker in covered):
        raise StokerError(f"the cache of {_names([each.id for each in covered])} is another engine's to change")
    workers = [each for each in _serving(nodes) if change.covers(each.status.node, each.status.id)]
    known = {each.status.id for each in workers}
    silent = [w.id for n in nodes if not n.error for w in _own(n) if change.covers(n.id, w.id) and w.id not in known]
    unreachable = [node.id for node in nodes if node.error]
    warnings = [f"Left out, because the agent cannot be reached: {_names(unreachable)}"] if unreachable else []

    if change.verb is CacheVerb.RESIZE:
        if change.restarts and silent:
            raise StokerError(f"a device tier is resized only while its worker serves; not serving: {_names(silent)}")
        summary, effects = _resize(view, change, workers)
        warnings += _restart_warnings(view, workers) if change.restarts else []
        effects += [f"Given the new size once serving: {_names(silent)}"] if silent else []
    else:
        summary, effects = _trim(change, workers)
        warnings += [f"Left out, because not serving: {_names(silent)}"] if silent else []
    return Preview(summary, effects, ". ".join(warnings) or None, _command(change))


def nodes_touched(view: FleetView, change: CacheChange) -> list[NodeView]:
    return [n for n in view.nodes if change.covers(n.id) or any(change.covers(n.id, w.id) for w in n.workers)]


def sizes_after(view: FleetView, change: CacheChange) -> dict[str, int]:
    """Of a resized host or disk tier, by worker or by node. It leaves out those unknown, or left to a worker."""
    if change.verb is not CacheVerb.RESIZE or change.restarts:
        return {}
    budgets = [(each.status, each.kv.budget) for each in _serving(list(view.nodes))]
    nodes, size = [node for node in nodes_touched(view, change) if not node.error], change.size_bytes or 0
    if change.tier is TierName.DISK:
        return {worker.node: budget.node_disk_bytes for worker, budget in budgets} | {node.id: size for node in nodes}
    sizes = {worker.id: budget.host_bytes for worker, budget in budgets if budget.host_bytes is not None}
    return sizes | {worker.id: size for node in nodes for worker in _own(node) if change.covers(node.id, worker.id)}


def _own(node: NodeView) -> list[WorkerStatus]:
    return [worker for worker in node.workers if not worker.external]


def _serving(nodes: list[NodeView]) -> list[_Serving]:
    return [
        _Serving(worker, worker.report, node.status.host, len(_own(node)))
        for node in nodes
        for worker in _own(node)
        if node.status and not node.error and worker.report and worker.state in SERVING_STATES
    ]


def _trim(change: CacheChange, workers: list[_Serving]) -> tuple[str, list[str]]:
    subject = change.target or "the fleet"
    if not workers:
        raise StokerError(f"{subject} has no serving worker, so nothing can be dropped")
    tiers = [tier for tier in change.tiers if any(_is_on(each.kv, tier) for each in workers)]
    if not tiers:
        raise StokerError(f"the {change.tier or 'KV'} tier of {subject} is off")
    effects = []
    for tier in tiers:
        keep = [change.kept_bytes(each.kv.tiers[tier].used_bytes) for each in workers]
        effects.append(_loss(tier, workers, keep))
    effects += [_hit_loss(change, tiers, workers), _what_stays(tiers, workers)]
    if TierName.DISK in tiers and any(each.kv.tiers.disk.full for each in workers):
        effects.append("The full disk tier rejoins over a minute, and then keeps within its volume's free space")
    what = f"the {' and '.join(tiers) if len(tiers) < 3 else 'device, host and disk'} {noun_for(len(tiers), 'tier')}"
    if change.verb is CacheVerb.FLUSH:
        return f"Flush {what} of {subject}", effects
    return f"Trim {what} of {subject} to the most recently used {change.keep_share * 100:g}%", effects


def _resize(view: FleetView, change: CacheChange, workers: list[_Serving]) -> tuple[str, list[str]]:
    tier, size, subject = change.tier, change.size_bytes, change.target or "the fleet"
    assert tier is not None and size is not None
    nodes = [node for node in nodes_touched(view, change) if not node.error]
    if tier is TierName.DISK:
        if not change.covers(nodes[0].id) and len(_own(nodes[0])) > 1:
            raise StokerError(f"the disk tier has one cap for all workers of a node: name {nodes[0].id}, not {subject}")
        before = [each.kv.budget.node_disk_bytes for each in workers]
        count, unit = len(nodes), "node"
        keep = [size // each.neighbours for each in workers]
    else:
        before = [each.kv.tiers[tier].capacity_bytes for each in workers]
        count, unit = sum(change.covers(node.id, worker.id) for node in nodes for worker in _own(node)), "worker"
        keep = [0 if change.restarts else size] * len(workers)
    if not count:
        raise StokerError(f"{subject} has no worker")

    effects = [f"{f'Each {unit}' if count > 1 else 'Size'}: {_span(before)} → {_span([size])}"]
    if size and count > 1:
        effects[0] += f", {about_size(size * count)} for all {count}"
    if size and tier is TierName.DISK and any(each.neighbours > 1 for each in workers):
        effects.append(f"Each worker's share: {_span(keep)}")
    if tier is TierName.HOST:
        _check_host_fit(view, change)
    if change.restarts:
        _check_device_fit(size, workers)
        effects += _restart_effects(size, [each for each in workers if not pool_has_size(each.kv, size)])
    else:
        effects.append(_loss(tier, workers, keep))
        if any(kept < each.kv.tiers[tier].used_bytes for each, kept in zip(workers, keep, strict=True)):
            effects.append(_what_stays([tier], workers))
        effects.append("No worker restarts")
    effects.append(f"It holds until the fleet file's kv_{tier} changes")
    if size == 0:
        return f"Turn off the {tier} tier of {subject}", effects
    return f"Resize the {tier} tier of {subject} to {about_size(size)}{f' a {unit}' if count > 1 else ''}", effects


def _loss(tier: TierName, workers: list[_Serving], keep_bytes: list[int]) -> str:
    rows = [(each.kv.tiers[tier], each.kv.token_bytes, keep) for each, keep in zip(workers, keep_bytes, strict=True)]
    if tier is TierName.CLUSTER:  # each worker reports the whole store
        rows = [max(rows, key=lambda row: row[0].used_bytes)]
    used = held = going = tokens = 0
    for report, token_bytes, keep in rows:
        in_use = report.active_bytes + report.leased_bytes
        goes = max(0, report.used_bytes - max(keep, in_use))
        used, going, tokens = used + report.used_bytes, going + goes, tokens + goes // max(1, token_bytes)
        held += in_use if in_use > keep else 0
    line = f"{tier.capitalize()}: "
    line += f"{about_size(going)} of {about_size(used)} goes ({tokens:,} tokens)" if going else "nothing goes"
    return line + (f"; requests hold {about_size(held)}, which stays" if held else "")


def _hit_loss(change: CacheChange, tiers: list[TierName], workers: list[_Serving]) -> str:
    """The estimate takes cold blocks to be hit as often as hot ones, so it errs on the high side."""
    prompt_tokens = sum(each.kv.prompt_tokens for each in workers)
    share = sum(each.kv.tiers[tier].hit_tokens for each in workers for tier in tiers) / max(prompt_tokens, 1)
    source = "this tier has" if len(tiers) == 1 else "these tiers have"
    if not share:
        return f"Expected loss of hits: none, since {source} served no prompt so far"
    if change.verb is CacheVerb.FLUSH:
        return f"Expected loss of hits: up to the {share:.1%} of prompt tokens that {source} served so far"
    return (
        f"Expected loss of hits: about {share * (1 - change.keep_share):.1%} of prompt tokens, "
        f"of the {share:.1%} that {source} served so far; the hottest prefixes stay"
    )


def _what_stays(emptied: list[TierName], workers: list[_Serving]) -> str:
    kept = {}
    for tier in TierName:
        used = [each.kv.tiers[tier].used_bytes for each in workers]
        kept[tier] = max(used, default=0) if tier is TierName.CLUSTER else sum(used)
    listed = [f"{about_size(size)} in the {tier} tier" for tier, size in kept.items() if size and tier not in emptied]
    if not listed:
        return "No other tier keeps a copy: what goes is pulled from a peer that has it, or computed again"
    return f"Still cached: {', '.join(listed)}"


def _restart_effects(size: int, workers: list[_Serving]) -> list[str]:
    if not workers:
        return ["No worker restarts: that is its size already"]
    tokens = min(size // max(1, each.kv.token_bytes) for each in workers)
    lost = [tier for tier in (TierName.DEVICE, TierName.HOST) if any(_is_on(each.kv, tier) for each in workers)]
    who = f"{len(workers)} workers restart, one at a time" if len(workers) > 1 else f"{workers[0].status.id} restarts"
    return [
        f"A worker then holds {tokens:,} tokens, and no request can be longer",
        f"{who}; running requests get {RESTART_DRAIN_S:g} s to move or finish",
        *(_loss(tier, workers, [0] * len(workers)).partition(";")[0] for tier in lost),
        _what_stays(lost, workers),
        "A worker that cannot start with the new size goes back to its old one, and no more are restarted",
    ]


def _restart_warnings(view: FleetView, workers: list[_Serving]) -> list[str]:
    ready = [worker.model for worker in view.workers if worker.state is State.READY]
    alone = [w.status.model for w in workers if w.status.state is State.READY and ready.count(w.status.model) == 1]
    return [f"No other worker serves {model}, so its requests will wait" for model in alone]


def _check_device_fit(size: int, workers: list[_Serving]) -> None:
    sharers: dict[tuple[str, str | None], list[_Serving]] = defaultdict(list)
    for each in workers:
        sharers[each.host.hostname, each.report.device].append(each)
        block_bytes = each.kv.tiers.device.capacity_bytes // max(1, each.kv.total_blocks)
        if size < block_bytes:
            raise StokerError(f"{size:,} bytes is too small: one block of {each.status.id} takes {block_bytes:,}")
        if each.status.retiring or (each.status.replacement and not each.status.replacement.error):
            raise StokerError(f"{each.status.id} is being replaced or retired; wait for that operation to end")
    for (hostname, device), group in sharers.items():
        free = [each.report.device_free_bytes for each in group if each.report.device_free_bytes is not None]
        totals = [gpu.memory_total_bytes or 0 for gpu in group[0].host.gpus if gpu.device in each_device(device)]
        spare = max(0, min(free, default=0) - int(sum(totals) * (1 - GPU_USABLE_SHARE)))
        room = (spare + sum(each.kv.tiers.device.capacity_bytes for each in group)) // len(group)
        if free and size > room:
            who = _names([each.status.id for each in group])
            raise StokerError(
                f"{about_size(size)} does not fit: {device} of {hostname} has room for {about_size(room)} "
                f"for {'each of ' if len(group) > 1 else ''}{who}"
            )


def _check_host_fit(view: FleetView, change: CacheChange) -> None:
    """Shrinking is never refused."""
    sizes = sizes_after(view, change)
    now = {each.status.id: each.kv.tiers.host.capacity_bytes for each in _serving(list(view.nodes))}
    hosts = {node.status.host.hostname: node.status.host for node in nodes_touched(view, change) if node.status}
    for hostname, host in hosts.items():
        ids = [w.id for n in view.nodes if n.status and n.status.host.hostname == hostname for w in _own(n)]
        total = sum(sizes.get(each, 0) for each in ids)
        if not host.simulated and total > max(host.memory_total_bytes, sum(now.get(each, 0) for each in ids)):
            raise StokerError(
                f"the host tiers on {hostname} would take {about_size(total)} together, "
                f"and it has {about_size(host.memory_total_bytes)} of RAM"
            )


def _is_on(kv: KvReport, tier: TierName) -> bool:
    report = kv.tiers[tier]
    return bool(report.capacity_bytes or report.used_bytes or report.warning)


def _span(sizes: list[int]) -> str:
    ends = [min(sizes), max(sizes)] if sizes else []
    return " to ".join(dict.fromkeys(about_size(end) if any(ends) else "off" for end in ends)) or "unknown"


def _command(change: CacheChange) -> str:
    words = ["stoker", "cache", change.verb.value, *([change.target] if change.target else [])]
    words += ["--tier", change.tier.value] if change.tier else []
    if change.verb is CacheVerb.RESIZE:
        words += ["--size", spell_size(change.size_bytes or 0)]
    elif change.verb is CacheVerb.TRIM:
        words += ["--keep", f"{change.keep_share * 100:g}%"]
    return shlex.join(words)
