"""The cache screen's lists: workers, the hottest prefixes, and the latest requests."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rich.cells import cached_cell_len

from stoker_console.formatting import UNKNOWN, count, count_of, duration, percent
from stoker_console.route_words import BRIEFLY
from stoker_console.ui.drawing import palette
from stoker_console.ui.drawing.bars import SOLID, meter, parts_bar
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_box
from stoker_console.ui.drawing.lines import Line, fit, fit_right, joined, space, text, window
from stoker_console.ui.drawing.palette import BAD, BRAND, MUTED, STRONG
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.cache import PEERS, CacheFigures, Source, hit_share, tier_of
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.panels.cache.marks import CAUSES, by_cause, fill_bar, hits_bar, source_style
from stoker_console.ui.panels.marks import ROLE_STYLES, figure_mark, stale_mark, state_mark, utc_clock
from stoker_core.cache_report import TierName
from stoker_fleet.routes import HotPrefix, Reason, RouteRecord

Row = TypeVar("Row")

LIST_FRAME_ROWS = FRAME_ROWS + 1

_MEDIUM_COLUMNS = 46
_ROOMY_COLUMNS = 56
_CLOCK_FROM_COLUMNS = 68
_WHOLE_FROM_COLUMNS = 96
_PREFIX_ID_CHARS = 8


@dataclass(frozen=True)
class Requests:
    """With neither records nor an error until the gateways have answered."""

    records: Sequence[RouteRecord] | None = None  # oldest first
    error: str | None = None

    def of(self, cache: CacheFigures) -> list[RouteRecord]:
        """Newest first."""
        worker_id = cache.worker.status.id if cache.worker else None
        return [each for each in reversed(self.records or ()) if worker_id in (None, each.chosen.worker, each.decode)]


@dataclass(frozen=True)
class WorkerRows:
    workers: Sequence[Worker | None]  # None is the fleet
    is_marked: Callable[[Worker], bool] = lambda _: False
    note: str = "↑↓ narrows"


def workers_box(fleet: CacheFigures, listed: WorkerRows, selected: int, width: int, height: int) -> list[Line]:
    """Only the rows in sight are worked out."""
    inner, workers = width - FRAME_COLUMNS, fleet.workers
    name_columns = min(max([6, *map(cached_cell_len, [each.status.id[:40] for each in workers])]), inner // 3)
    tiers = [name for name in fleet.tiers if name is not TierName.CLUSTER] or [TierName.DEVICE]
    free = inner - name_columns - 5
    hits_columns = free // 4 if inner >= _ROOMY_COLUMNS else 0
    bar_columns = (free - hits_columns) // len(tiers) - 1

    def row(cache: CacheFigures) -> Line:
        worker = cache.worker
        name = text(worker.status.id, ROLE_STYLES[worker.status.role]) if worker else text("fleet", STRONG)
        line = fit(name, name_columns)
        if cache.now is None:
            if worker and worker.node.stale and worker.node.age_s is not None:
                return line + space() + state_mark(worker) + space() + stale_mark(worker.node.age_s)
            return line + space() + (state_mark(worker) if worker and not worker.ready else figure_mark(UNKNOWN))
        line += fit_right(figure_mark(percent(hit_share(cache.recent))), 5)
        if hits_columns:
            idle = cache.recent and not cache.recent.prompt_tokens_per_s
            line += space() + fit(
                text("no prompts" if hits_columns > 10 else "none", MUTED)
                if idle
                else hits_bar(cache, hits_columns - 2),
                hits_columns - 1,
            )
        for each in tiers:
            tier = tier_of(cache.now, each)
            absent = text("off" if cache.is_off(each) else UNKNOWN, MUTED)
            if each is TierName.DISK and (full := sum(disk.full for disk in cache.disks)):
                line += space() + fit(
                    text(f"{full} FULL" if len(cache.disks) > 1 else "FULL", BAD + STRONG), bar_columns
                )
            else:
                line += space() + (fill_bar(cache, each, tier, bar_columns) if tier else fit(absent, bar_columns))
        return line

    heading = fit(text("WORKER", MUTED), name_columns) + fit_right(text("HITS", MUTED), 5) + space(hits_columns)
    for name in tiers:
        heading += space() + fit(text(name.upper(), MUTED), bar_columns)
    rows: list[Line] = [[]] * len(listed.workers)
    shown = window(len(rows), selected, height - LIST_FRAME_ROWS)
    for index in shown:
        rows[index] = row(fleet.narrowed_to(worker) if (worker := listed.workers[index]) else fleet)
    marked = [index for index in shown if (worker := listed.workers[index]) and listed.is_marked(worker)]
    top = (text("Workers", STRONG), text(listed.note, MUTED))
    return list_box([heading, *rows], selected, width, height, top, marked=marked)


def prefixes_box(cache: CacheFigures, width: int, height: int, hint: str = "") -> list[Line]:
    indexed = [each.indexed_blocks for each in cache.routing]
    note = hint or (f"{count_of(max(indexed), 'block')} indexed" if indexed else "")
    lines = prefix_lines(cache, width - FRAME_COLUMNS, height - LIST_FRAME_ROWS)
    return box(lines, width, height, (text("Hottest prefixes", STRONG), text(note, MUTED) if note else []))


def prefix_lines(cache: CacheFigures, width: int, rows: int) -> list[Line]:
    if not (prefixes := cache.hot_prefixes[: max(rows, 1)]):
        return [text("none reused yet" if cache.routing else f"{UNKNOWN}: no gateway reports", MUTED)]
    most_hits, roomy = max(prefixes[0].hits, 1), width >= _ROOMY_COLUMNS
    columns: dict[str, Callable[[HotPrefix], Line] | None] = {
        "PREFIX": lambda each: text(each.id[: _PREFIX_ID_CHARS if roomy else 6]),
        "TOKENS": lambda each: text(count(each.tokens)),
        "HITS": lambda each: text(count(each.hits), STRONG),
        "": (lambda each: meter(each.hits / most_hits, width // 7, BRAND)) if width >= _MEDIUM_COLUMNS else None,
        "LAST": (lambda each: text(duration(int(cache.fleet.view.at - each.last_hit_at)), MUTED)) if roomy else None,
        "HELD ON": lambda each: _holders(each, cache, roomy=roomy),
        "MODEL": (lambda each: text(each.model, MUTED)) if roomy and len(cache.fleet.models) > 1 else None,
    }
    return _table(columns, prefixes, width, {"TOKENS", "HITS", "LAST"})


def requests_box(cache: CacheFigures, requests: Requests, width: int, height: int, hint: str = "") -> list[Line]:
    lines = request_lines(cache, requests, width - FRAME_COLUMNS, height - LIST_FRAME_ROWS)
    policies = ", ".join(sorted({each.policy.replace("_", "-") for each in cache.routing}))
    note = hint or (policies and f"{policies} routing")
    return box(lines, width, height, (text("Latest requests", STRONG), text(note, MUTED) if note else []))


def request_lines(cache: CacheFigures, requests: Requests, width: int, rows: int) -> list[Line]:
    if requests.error:
        return [text(f"× {requests.error}", BAD)]
    if not (records := requests.of(cache)[: max(rows, 1)]):
        return [text("asking the gateways…" if requests.records is None else "none yet", MUTED)]
    roomy, whole = width >= _ROOMY_COLUMNS, width >= _WHOLE_FROM_COLUMNS
    columns: dict[str, Callable[[RouteRecord], Line] | None] = {
        "TIME": (lambda each: text(utc_clock(each.at), MUTED)) if width >= _CLOCK_FROM_COLUMNS else None,
        "PROMPT": lambda each: text(count(each.prompt_tokens)),
        "HIT": lambda each: text(percent(each.cached_tokens / max(each.prompt_tokens, 1)), STRONG),
        "": (lambda each: _found(each, 8)) if width >= _MEDIUM_COLUMNS else None,
        "WENT TO": lambda each: text(each.chosen.worker),
        "WHY": lambda each: _why(each, cache),
        "COST": (lambda each: _costs(each, named=whole)) if roomy else None,
        "MISSED": _missed if whole else None,
    }
    return _table(columns, records, width, {"PROMPT", "HIT"})


def _table(
    columns: dict[str, Callable[[Row], Line] | None], rows: Sequence[Row], width: int, numeric: set[str]
) -> list[Line]:
    kept = {heading: cell for heading, cell in columns.items() if cell}
    right = [index for index, heading in enumerate(kept) if heading in numeric]
    return table(list(kept), [[cell(row) for cell in kept.values()] for row in rows], width, right)


def _holders(prefix: HotPrefix, cache: CacheFigures, *, roomy: bool) -> Line:
    if cache.worker:
        tier = prefix.holders[cache.worker.status.id]
        others = len(prefix.holders) - 1
        return text(tier, source_style(tier)) + text(f" +{others} more" if others else "", MUTED)
    tallies = Counter(prefix.holders.values())
    fastest_first = [name for name in TierName if tallies[name]]
    parts = [text(f"{tallies[name]} {name}", source_style(name)) for name in fastest_first]
    if len(parts) > 1 and not roomy:
        parts[1:] = [text(f"+{tallies.total() - tallies[fastest_first[0]]}", MUTED)]
    return joined(parts, 40, ", " if roomy else " ") or text("no worker", MUTED)


def _found(record: RouteRecord, width: int) -> Line:
    """What it really found, in the colours of where the router expected it."""
    bid, left = record.chosen, record.cached_tokens
    expected: dict[Source, int] = {
        TierName.DEVICE: bid.device_tokens,
        TierName.HOST: bid.host_tokens,
        TierName.DISK: bid.disk_tokens,
        PEERS: bid.peer_tokens,
    }
    parts = []
    for source, tokens in expected.items():
        parts.append((min(tokens, left), source_style(source)))
        left -= min(tokens, left)
    parts.append((left, palette.TEXT))
    return parts_bar([(tokens / max(record.prompt_tokens, 1), SOLID, style) for tokens, style in parts], width, 0)


def _why(record: RouteRecord, cache: CacheFigures) -> Line:
    if cache.worker and cache.worker.status.id != record.chosen.worker:
        return text("decoded here", MUTED)
    return text(BRIEFLY[record.reason], BRAND if record.reason is Reason.CACHE else palette.TEXT)


def _costs(record: RouteRecord, *, named: bool) -> Line:
    line = text(count(record.chosen.cost))
    if other := record.runner_up:
        line += text(f" vs {count(other.cost)}{f' on {other.worker}' if named else ''}", MUTED)
    return line


def _missed(record: RouteRecord) -> Line:
    parts = [text(f"{count(n)} {cause}", CAUSES[cause]) for cause, n in by_cause(record.misses).items() if n]
    return joined(parts, 60, ", ")
