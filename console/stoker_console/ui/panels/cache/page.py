"""All that is known of the cache, as scrolling text."""

from collections import Counter
from collections.abc import Callable

from stoker_console.formatting import UNKNOWN, count, count_of, duration, percent, size
from stoker_console.route_words import BRIEFLY, describe_route
from stoker_console.ui.drawing.lines import Line, hanging, text
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, MUTED, STRONG, TEXT
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.cache import CacheFigures, tier_of
from stoker_console.ui.panels.cache.health import health_sections
from stoker_console.ui.panels.cache.lists import Requests, prefix_lines
from stoker_console.ui.panels.cache.marks import fill_parts
from stoker_console.ui.panels.marks import figure_mark, utc_clock
from stoker_console.ui.panels.notices import warning_lines
from stoker_core.cache_report import TierName, TierReport
from stoker_fleet.routes import MAX_HOT_PREFIXES

_PAGE_REQUESTS = 20
_PAGE_WARNINGS = 4  # `e` has them all
_SIZES = ("capacity", "active", "leased or leaked", "reusable")
_TOTALS: dict[str, tuple[Callable[[TierReport], int], Callable[[int], str]]] = {
    "tokens found": (lambda tier: tier.hit_tokens, count),
    "tokens declined": (lambda tier: tier.declined_tokens, count),
    "written": (lambda tier: tier.written_bytes, size),
    "read": (lambda tier: tier.read_bytes, size),
    "failed reads": (lambda tier: tier.failed_reads, count),
    "blocks dropped": (lambda tier: tier.dropped_blocks, count),
}
_ROWS = [*_SIZES, *_TOTALS, "blocks evicted", "survived"]


def cache_page(cache: CacheFigures, width: int, remedy: str | None = None) -> list[Line]:
    lines = [_title(cache), *warning_lines(cache.warnings[:_PAGE_WARNINGS], width)]
    lines += hanging(text(" A ", BRAND + BADGE) + text(" "), remedy, width, STRONG) if remedy else []
    lines += [[], *health_sections(cache, width)]
    lines += [*_tiers(cache, width), text("Counts run from each worker's start.", MUTED), []]
    lines += hanging(text("Wire     ", STRONG), ", ".join(cache.wires) or UNKNOWN, width)
    lines += hanging(text("Routing  ", STRONG), _routing(cache), width)
    if cache.store_processes:
        lines += [[], *_store(cache, width)]
    return [*lines, [], *prefix_lines(cache, width, MAX_HOT_PREFIXES)]


def requests_page(cache: CacheFigures, requests: Requests, width: int) -> list[Line]:
    lines = [_title(cache) + text(" · costs are in tokens of computing", MUTED)]
    if requests.error:
        return [*lines, [], *hanging(text("× ", BAD), requests.error, width, BAD)]
    for record in requests.of(cache)[:_PAGE_REQUESTS]:
        lines += [[], text(f"{utc_clock(record.at)} ", MUTED) + text(record.request_id, STRONG)]
        lines += [row for sentence in describe_route(record) for row in hanging(text("  "), sentence, width)]
    return lines if len(lines) > 1 else [*lines, [], text("no requests yet", MUTED)]


def _title(cache: CacheFigures) -> Line:
    return text(cache.worker.status.id if cache.worker else "fleet", BRAND + STRONG)


def _tiers(cache: CacheFigures, width: int) -> list[Line]:
    columns = [_ROWS, *(_tier(cache, name) for name in TierName), _peers(cache)]
    rows = [[text(label, MUTED), *map(figure_mark, figures)] for label, *figures in zip(*columns, strict=True)]
    return table(["", *(name.upper() for name in TierName), "PEERS"], rows, width, range(1, len(columns)))


def _tier(cache: CacheFigures, name: TierName) -> list[str]:
    tier, reports = tier_of(cache.now, name), [report.tiers[name] for report in cache.reports]
    if cache.is_off(name) or not reports:
        return ["off" if reports else UNKNOWN] + [""] * (len(_ROWS) - 1)
    sizes = (tier.capacity_bytes, *fill_parts(tier)) if tier else [None] * len(_SIZES)
    evictions, idle_s = [each.evicted_blocks for each in reports], sum(each.evicted_idle_s for each in reports)
    evicted = max(evictions) if name is TierName.CLUSTER else sum(evictions)  # each worker gives the whole store's
    totals = [show(sum(map(read, reports))) for read, show in _TOTALS.values()]
    return [*map(size, sizes), *totals, count(evicted), duration(idle_s / evicted if idle_s else None)]


def _peers(cache: CacheFigures) -> list[str]:
    peers = [report.peers for report in cache.reports]
    figures = {
        "tokens found": count(sum(each.hit_tokens for each in peers)),
        "tokens declined": count(sum(each.declined_tokens for each in peers)),
        "read": size(sum(each.read_bytes for each in peers)),
        "failed reads": count(sum(each.failed_reads for each in peers)),
    }
    return [(figures[label] if peers else UNKNOWN) if label in figures else "" for label in _ROWS]


def _routing(cache: CacheFigures) -> str:
    if not cache.routing:
        return UNKNOWN
    reasons = sum((Counter(report.reasons) for report in cache.routing), Counter())
    facts = [
        f"{count_of(max(report.indexed_blocks for report in cache.routing), 'block')} indexed",
        f"resyncs: {sum(report.resyncs for report in cache.routing)}",
        *(f"{percent(amount / reasons.total())} {BRIEFLY[reason]}" for reason, amount in reasons.most_common()),
    ]
    return " · ".join(facts)


def _store(cache: CacheFigures, width: int) -> list[Line]:
    rows = [
        [
            text(process.id),
            text(node.id),
            text(f"was {process.state}" if node.stale else process.state, BAD if process.error else TEXT),
            figure_mark(str(process.pid or UNKNOWN)),
            text(process.error or "", BAD),
        ]
        for node, process in cache.store_processes
    ]
    return table(["CLUSTER STORE", "NODE", "STATE", "PID", ""], rows, width)
