"""What `stoker cache` reports. Counts run from each worker's start, and misses from each gateway's."""

import shlex
from collections import Counter
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.formatting import UNKNOWN, duration, percent, size
from stoker_console.route_words import BRIEFLY, describe_misses
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures import cache_health
from stoker_console.ui.figures.cache import CacheFigures
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.lead import is_simulated
from stoker_console.ui.figures.workers import Worker, list_workers
from stoker_core.cache_report import KvReport, PeerReport, TierName, TierReport
from stoker_core.words import counted
from stoker_fleet.routes import MAX_HOT_PREFIXES, HotPrefix, Misses, Reason, RoutingReport
from stoker_fleet.state import State, WorkerStatus
from stoker_fleet.view import FleetView

_OF_THE_WHOLE_STORE = ("used_bytes", "capacity_bytes", "evicted_blocks")
_NOT_SUMS = ("warning", "full", "rejoining", "volume_free_bytes")
_MOST_HOLDERS = 4
_MOST_LEASES = 6


class TierFigures(TierReport):
    reusable_bytes: int = 0
    hit_rate: float | None = None  # of prompt tokens
    mean_survival_s: float | None = None  # from a block's last use to its eviction


class Totals(Struct):
    prompt_tokens: int
    hit_rate: float | None
    tiers: dict[TierName, TierFigures]
    peers: PeerReport
    misses: Misses


class WorkerFigures(Totals):
    id: str
    node: str
    state: State


class Routing(Struct):
    policies: list[str]
    reasons: dict[Reason, int]
    indexed_blocks: int  # at the gateway that knows of most
    resyncs: int


class CacheSummary(Struct):
    target: str | None
    total: Totals | None  # None if every worker is another engine's
    workers: list[WorkerFigures]
    hot_prefixes: list[HotPrefix]
    routing: Routing
    simulated: bool
    warnings: list[str]
    ownership: cache_health.Ownership | None
    oldest_leases: list[cache_health.WorkerLease]
    disks: list[cache_health.NodeDisk]
    top_writer: cache_health.TopWriter | None


def summarize(view: FleetView, target: str | None) -> CacheSummary:
    workers = [worker for worker in view.workers if target in (None, worker.node, worker.id)]
    gateways = [gateway.report.routing for gateway in view.gateways if gateway.report]
    reasons: Counter[Reason] = sum((Counter(gateway.reasons) for gateway in gateways), Counter())
    routing = Routing(
        sorted({gateway.policy for gateway in gateways}),
        dict(reasons.most_common()),
        max((gateway.indexed_blocks for gateway in gateways), default=0),
        sum(gateway.resyncs for gateway in gateways),
    )
    listed = [each for each in list_workers(view) if target in (None, each.node.id, each.status.id)]
    ours = [worker for worker in workers if not worker.external]
    return CacheSummary(
        target,
        None if workers and not ours else _totals(ours, gateways),
        [WorkerFigures(**asdict(_totals([w], gateways)), id=w.id, node=w.node, state=w.state) for w in ours],
        _hot_prefixes(view, {worker.id for worker in workers} if target else None),
        routing,
        is_simulated(view),
        _warnings(view, workers) + [_leak(each) for each in listed if cache_health.leaked_blocks(each)],
        cache_health.ownership(listed),
        cache_health.oldest_leases(listed, _MOST_LEASES),
        cache_health.node_disks(listed),
        cache_health.top_writer(view),
    )


def _cluster_cache_problems(view: FleetView) -> list[str]:
    processes = [(node.id, each) for node in view.nodes if node.status for each in node.status.cluster_cache]
    return [f"{each.id} on {node_id}: {each.error}" for node_id, each in processes if each.error]


def _totals(workers: list[WorkerStatus], gateways: list[RoutingReport]) -> Totals:
    reports = [worker.report.kv for worker in workers if worker.report]
    prompt_tokens = sum(kv.prompt_tokens for kv in reports)
    tiers = {name: _tier(name, reports, prompt_tokens) for name in TierName}
    peers = PeerReport(*(sum(getattr(kv.peers, key) for kv in reports) for key in PeerReport.__struct_fields__))
    misses = Misses()
    for gateway in gateways:
        for worker in workers:
            misses.add(gateway.misses.get(worker.id, Misses()))
    hit_tokens = peers.hit_tokens + sum(tier.hit_tokens for tier in tiers.values())
    return Totals(prompt_tokens, _ratio(hit_tokens, prompt_tokens), tiers, peers, misses)


def _tier(name: TierName, reports: list[KvReport], prompt_tokens: int) -> TierFigures:
    tiers = [kv.tiers[name] for kv in reports]
    figures = {
        key: sum(getattr(tier, key) for tier in tiers) for key in TierReport.__struct_fields__ if key not in _NOT_SUMS
    }
    if name is TierName.CLUSTER:
        figures |= {key: max((getattr(tier, key) for tier in tiers), default=0) for key in _OF_THE_WHOLE_STORE}
    total = msgspec.convert(figures, TierFigures)
    return replace(
        total,
        warning=next((tier.warning for tier in tiers if tier.warning), None),
        full=any(tier.full for tier in tiers),
        rejoining=any(tier.rejoining for tier in tiers),
        volume_free_bytes=min((t.volume_free_bytes for t in tiers if t.volume_free_bytes is not None), default=None),
        reusable_bytes=max(0, total.used_bytes - total.active_bytes - total.leased_bytes),
        hit_rate=_ratio(total.hit_tokens, prompt_tokens),
        mean_survival_s=_ratio(total.evicted_idle_s, total.evicted_blocks) or None,  # the store does not say
    )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _hot_prefixes(view: FleetView, holders: set[str] | None) -> list[HotPrefix]:
    prefixes = CacheFigures(FleetFigures(view)).hot_prefixes
    return [prefix for prefix in prefixes if holders is None or holders & prefix.holders.keys()][:MAX_HOT_PREFIXES]


def _warnings(view: FleetView, workers: list[WorkerStatus]) -> list[str]:
    nodes = {worker.node for worker in workers}
    lines = [f"{node.id} at {node.url}: {node.error}" for node in view.nodes if node.error and node.id in nodes]
    silent = {node.id for node in view.nodes if node.error}
    for worker in workers:
        if worker.external:
            lines.append(f"{worker.id} is another engine's server, with no tiers; `stoker status` has its KV use")
        elif worker.report and not worker.report.loading:
            lines += [f"{worker.id}: {w}" for name in TierName if (w := worker.report.kv.tiers[name].warning)]
        elif worker.node not in silent:
            lines.append(f"{worker.id} is {worker.state}, so it has no figures")
    return lines + _cluster_cache_problems(view)


def _leak(worker: Worker) -> str:
    name, blocks = worker.status.id, cache_health.leaked_blocks(worker)
    return f"{name} has leaked {counted(blocks, 'KV block')}: run `{shlex.join(['stoker', 'reclaim', name])}`"


def _health(summary: CacheSummary) -> list[str]:
    lines = []
    if held := summary.ownership:
        lines.append(
            f"Device KV: {size(held.active_bytes)} active, {size(held.awaiting_transfer_bytes)} awaiting transfer, "
            f"{size(held.reusable_bytes)} reusable, {size(held.ownerless_bytes)} ownerless"
        )
    lines += [f"Oldest lease: on {it.worker}, {cache_health.lease_words(it.lease)}" for it in summary.oldest_leases[:1]]
    troubled = [d for d in summary.disks if d.full or d.rejoining or d.write_errors or d.checksum_failures]
    for disk in troubled or [disk for disk in summary.disks[:1] if disk.volume_free_bytes is not None]:
        state = ["FULL and bypassed"] if disk.full else ["rejoining"] if disk.rejoining else []
        lines.append(f"Disk of {disk.node}: {', '.join(state + cache_health.disk_words(disk))}")
    if summary.top_writer and summary.disks:
        lines.append(f"Across the fleet, {cache_health.writer_words(summary.top_writer)}")
    return lines


def print_summary(view: FleetView, summary: CacheSummary) -> None:
    output, total = Output(), summary.total
    output.label_if_simulated(view)
    if total is None or not total.tiers[TierName.DEVICE].capacity_bytes:
        output.say(f"{summary.target or view.name}: no worker is reporting", *(f"! {w}" for w in summary.warnings))
        return
    served = f"{_share(total.hit_rate)} of {counted(total.prompt_tokens, 'prompt token')} came from the cache"
    output.say(f"{summary.target or view.name}: {served if total.prompt_tokens else 'no prompt has come yet'}")
    output.draw([[], *_tier_table(total)])
    if len(summary.workers) > 1:
        output.draw([[], *_worker_table(summary.workers)])
    output.say("", *_health(summary), _misses(total.misses), *_troubles(total))
    if summary.routing.policies and summary.target is None:
        reasons = ", ".join(f"{count:,} {BRIEFLY[reason]}" for reason, count in summary.routing.reasons.items())
        output.say(f"Routing by {' and '.join(summary.routing.policies)}; what decided: {reasons or 'nothing yet'}")
    if summary.hot_prefixes:
        output.draw([[], *_prefix_table(summary.hot_prefixes, view.at)])
    output.say(*(f"! {line}" for line in summary.warnings))


def _tier_table(total: Totals) -> list[Line]:
    headings = "TIER SIZE USED ACTIVE REUSABLE LEASED HITS WRITTEN READ EVICTED SURVIVAL".split()  # noqa: SIM905
    rows = []
    for name, tier in total.tiers.items():
        fill = map(size, (tier.used_bytes, tier.active_bytes, tier.reusable_bytes, tier.leased_bytes))
        flow = [size(tier.written_bytes), size(tier.read_bytes)]
        evictions = [f"{tier.evicted_blocks:,}", duration(tier.mean_survival_s)]
        figures = [*fill, _share(tier.hit_rate), *flow, *evictions]
        rows.append([name, _capacity(tier), *(figures if tier.capacity_bytes or tier.hit_tokens else [])])
    hit_rate = _share(_ratio(total.peers.hit_tokens, total.prompt_tokens))
    rows.append(["peers", *[""] * 5, hit_rate, "", size(total.peers.read_bytes)])
    return _table(headings, rows, right=range(1, len(headings)))


def _worker_table(workers: list[WorkerFigures]) -> list[Line]:
    tiers = [name for name in TierName if any(worker.tiers[name].capacity_bytes for worker in workers)]
    headings = [
        "WORKER",
        "PROMPT TOKENS",
        "HITS",
        *(each for name in tiers for each in (name.upper(), "HITS")),
        "PEERS",
    ]
    rows = []
    for worker in workers:
        row = [worker.id, f"{worker.prompt_tokens:,}", _share(worker.hit_rate)]
        for tier in (worker.tiers[name] for name in tiers):
            fill = f"{size(tier.used_bytes)} of {size(tier.capacity_bytes)}" if tier.capacity_bytes else "off"
            row += [fill, _share(tier.hit_rate)]
        row.append(_share(_ratio(worker.peers.hit_tokens, worker.prompt_tokens)))
        rows.append(row if worker.tiers[TierName.DEVICE].capacity_bytes else [worker.id, UNKNOWN])
    return _table(headings, rows, right=range(1, len(headings)))


def _prefix_table(prefixes: list[HotPrefix], now: float) -> list[Line]:
    def holders(prefix: HotPrefix) -> str:
        listed = [f"{worker} ({tier})" for worker, tier in prefix.holders.items()]
        return ", ".join(listed[:_MOST_HOLDERS]) + (", ..." if listed[_MOST_HOLDERS:] else "") or "nobody"

    rows = [
        [each.id, each.model, f"{each.tokens:,}", f"{each.hits:,}", duration(now - each.last_hit_at), holders(each)]
        for each in prefixes
    ]
    return _table(["HOT PREFIX", "MODEL", "TOKENS", "HITS", "LAST HIT", "HELD BY"], rows, right=range(2, 5))


def _table(headings: list[str], rows: Sequence[Sequence[str]], right: range) -> list[Line]:
    cells = [[text(cell) for cell in (*row, *[""] * (len(headings) - len(row)))] for row in rows]
    return table(headings, cells, UNFOLDED_COLUMNS, right)


def _misses(misses: Misses) -> str:
    return f"Tokens computed, by cause: {describe_misses(misses) or 'none yet'}"


def _troubles(total: Totals) -> list[str]:
    lines = []
    sources: list[tuple[str, TierReport | PeerReport]] = [*total.tiers.items(), ("peers", total.peers)]
    for name, source in sources:
        counts = {
            ("failed read", ""): source.failed_reads,
            ("token", " computed sooner than read"): source.declined_tokens,
            ("block", " that never reached it"): source.dropped_blocks if isinstance(source, TierReport) else 0,
        }
        if listed := ", ".join(counted(count, noun) + rest for (noun, rest), count in counts.items() if count):
            lines.append(f"{name.capitalize()}: {listed}")
    return lines


def _capacity(tier: TierReport) -> str:
    return size(tier.capacity_bytes) if tier.capacity_bytes else UNKNOWN if tier.warning else "off"


def _share(share: float | None) -> str:
    """To a tenth: a few points of hit rate are whole GPUs."""
    return f"{share:.1%}" if share else percent(share)
