"""The tiers, one above the other, with what flows into and out of each drawn above it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from stoker_console.formatting import UNKNOWN, byte_rate, count, duration, percent, size
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.chart import stacked_chart
from stoker_console.ui.drawing.lines import (
    Line,
    beside,
    figure,
    fit,
    fit_right,
    joined,
    space,
    split_width,
    text,
    width_of,
)
from stoker_console.ui.drawing.palette import BAD, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.cache import PEERS, CacheFigures, hit_share, survival_s, tier_of
from stoker_console.ui.panels.cache.health import lease_mark, ownership_line, tier_badge, trouble_lines
from stoker_console.ui.panels.cache.marks import (
    DOWN,
    FILL_LEGEND,
    GRADIENTS,
    IN,
    UP,
    fill_bar,
    fill_figure,
    fill_parts,
    fill_styles,
    flow,
    history_chart,
    of_tier,
    source_style,
)
from stoker_console.ui.panels.cache.summary import wire_mark
from stoker_console.ui.panels.marks import figure_mark
from stoker_core.cache_report import TierName
from stoker_core.words import noun_for
from stoker_fleet.cache_history import CacheSample, TierSample
from stoker_fleet.state import State

SHORTEST_TIER_ROWS = 7  # its flows, its frame, its bar, the charts' labels, and two rows of chart
TALLEST_TIER_ROWS = 18

_NAME_COLUMNS = 8
_CHART_COLUMNS = 14
_GAP_COLUMNS = 2


@dataclass(frozen=True)
class _Plot:
    label: str
    figure: str
    value: Callable[[CacheSample], float | None]
    need: int  # a narrow box keeps those with the lowest
    ceiling: float | None = None


def brief_rows(cache: CacheFigures, width: int) -> int:
    troubles = sum(len(trouble_lines(cache, name, width - FRAME_COLUMNS)) for name in cache.tiers)
    return FRAME_ROWS + 2 * len(cache.tiers) + 1 + troubles


def absent_rows(cache: CacheFigures) -> int:
    return int(len(cache.tiers) < len(TierName))


def brief_tiers(cache: CacheFigures, width: int, height: int) -> list[Line]:
    """Two lines to a tier, in one box. Where rows are short, the lowest tiers' flows give way."""
    inner, flow_rows = width - FRAME_COLUMNS, len(cache.tiers) - (brief_rows(cache, width) - height)
    body = []
    for index, name in enumerate(cache.tiers):
        body += [_flows(cache, name, inner, charted=True)] if index < flow_rows else []
        body.append(_tier_line(cache, name, inner))
        body += [ownership_line(cache, inner)] if name is TierName.DEVICE else []
        body += trouble_lines(cache, name, inner)
    top = (text("Tiers", STRONG), lease_mark(cache))
    rest = joined([_absent(cache, inner) if body else [], store_mark(cache, inner)], inner)
    return box(body or [_absent(cache, inner)], width, height, top, (rest, []))


def tier_boxes(cache: CacheFigures, width: int, height: int) -> list[Line]:
    """A box of charts for each tier that is on."""
    lines = []
    heights = split_width(height - absent_rows(cache), [1] * len(cache.tiers))
    for name, rows in zip(cache.tiers, reversed(heights), strict=True):
        flows = _flows(cache, name, width - FRAME_COLUMNS, charted=False)
        lines += [fit(space(2) + flows, width), *_tier_box(cache, name, width, rows - 1)]
    if absent_rows(cache):
        rest = joined([_absent(cache, width - 2), store_mark(cache, width - 2)], width - 2)
        lines.append(fit(space(2) + rest, width))
    return lines


def store_mark(cache: CacheFigures, width: int) -> Line:
    """The processes of the cluster store, by kind and state."""
    tallies = Counter(
        (process.id.removeprefix("cache-"), "stale" if node.stale else process.state.value)
        for node, process in cache.store_processes
    )
    styles = {State.READY.value: GOOD, State.DOWN.value: BAD, State.STALLED.value: BAD}
    parts = [
        text(f"{kind}{f' ×{amount}' if amount > 1 else ''} ", MUTED) + text(state, styles.get(state, WARNING))
        for (kind, state), amount in sorted(tallies.items(), key=lambda item: (item[0][1] == State.READY, item[0]))
    ]
    return text("store: ", MUTED) + joined(parts, width - 7) if parts else []


def _absent(cache: CacheFigures, width: int) -> Line:
    parts = [
        text(name.capitalize(), MUTED + STRONG) + (text(" off", MUTED) if cache.is_off(name) else text(f" {UNKNOWN}"))
        for name in TierName
        if name not in cache.tiers
    ]
    return joined(parts, width)


def _flows(cache: CacheFigures, name: TierName, width: int, *, charted: bool) -> Line:
    """Into the tier and out of it. Beside those are the pulls from peers, or if `charted`, small charts."""
    assert cache.now is not None
    tier, is_top, columns = cache.now.tiers[name], name is TierName.DEVICE, width // 3
    into, out_of = ("new", "to peers") if is_top else ("", "") if charted else ("down", "up")
    line = flow(cache, DOWN, name, tier.written_bytes_per_s, into, columns)
    line += flow(cache, UP, name, tier.read_bytes_per_s, out_of, columns)
    if is_top:
        return line + flow(cache, IN, PEERS, cache.now.peer_bytes_per_s, "from peers", width - 2 * columns)
    for arrow, value in ((DOWN, _written), (UP, _read)) if charted else ():
        (spark,) = history_chart(cache, of_tier(name, value), GRADIENTS[name][:1], columns // 2 - 2)
        line += text(f" {arrow}", MUTED) + spark
    return line


def _written(tier: TierSample) -> int:
    return tier.written_bytes_per_s


def _read(tier: TierSample) -> int:
    return tier.read_bytes_per_s


def _tier_line(cache: CacheFigures, name: TierName, width: int) -> Line:
    tier, recent = tier_of(cache.now, name), tier_of(cache.recent, name)
    assert tier is not None
    fill = fit_right(fill_figure(tier), 5) + fit(text(f" of {size(tier.capacity_bytes)}", MUTED), 12)
    if badge := tier_badge(cache, name):
        evictions = badge
    elif recent is None or not recent.evicted_blocks_per_s:
        evictions = text("no evictions" if recent else f"evicts {UNKNOWN}", MUTED)
    else:
        evictions = text("evicts ", MUTED) + text(f"{count(recent.evicted_blocks_per_s)}/s")
        evictions += text(" after ", MUTED) + text(duration(survival_s(recent)))
    tail = fill + (fit(evictions, 26) if width >= 70 else badge)
    label = fit(text(name.capitalize(), source_style(name) + STRONG), _NAME_COLUMNS)
    return label + fill_bar(cache, name, tier, width - _NAME_COLUMNS - width_of(tail)) + tail


def _tier_box(cache: CacheFigures, name: TierName, width: int, height: int) -> list[Line]:
    inner, tier = width - FRAME_COLUMNS, tier_of(cache.now, name)
    assert tier is not None
    most = max(2, (inner + _GAP_COLUMNS) // _CHART_COLUMNS)
    plots = [plot for plot in _plots(cache, name, tier) if plot.need < most]
    columns = (inner + _GAP_COLUMNS) // (len(plots) + 1) - _GAP_COLUMNS
    troubles = trouble_lines(cache, name, inner)
    rows = max(height - FRAME_ROWS - 2 - len(troubles), 1)
    charts = [[text("fill ", MUTED) + fill_figure(tier), *_fill_chart(cache, name, columns, rows)]]
    for plot in plots:
        label = text(f"{plot.label} ", MUTED) + figure_mark(plot.figure, STRONG)
        charts.append([label, *history_chart(cache, plot.value, GRADIENTS[name], columns, rows, plot.ceiling)])
    cells = [*split_width(inner - columns, [1] * len(plots)), columns]
    body = beside(*([fit(line, cell) for line in chart] for chart, cell in zip(charts, cells, strict=True)))

    title = text(name.capitalize(), source_style(name) + STRONG) + text(f" {size(tier.used_bytes)}")
    title += text(f" of {size(tier.capacity_bytes)}", MUTED)
    title = joined([title, tier_badge(cache, name)], inner, " ")
    notes = {TierName.DEVICE: _device_note, TierName.DISK: _disk_note, TierName.CLUSTER: store_mark}
    note = notes[name](cache, inner - width_of(title) - 2) if name in notes else []
    parts = [
        text(f"{glyph} ", style) + figure(size(amount), label, TEXT if amount else MUTED)
        for (glyph, label), amount, style in zip(FILL_LEGEND, fill_parts(tier), fill_styles(name), strict=False)
        if amount
    ]
    parts = [ownership_line(cache, inner)] if name is TierName.DEVICE else parts
    bottom = (joined([_troubles(cache, name), *parts], inner, "  "), text(f"-{duration(cache.span_s(columns))}", MUTED))
    return box([fill_bar(cache, name, tier, inner), *troubles, *body], width, height, (title, note), bottom)


def _device_note(cache: CacheFigures, width: int) -> Line:
    return joined([lease_mark(cache), wire_mark(cache, width)], width)


def _disk_note(cache: CacheFigures, width: int) -> Line:
    free = [disk.volume_free_bytes for disk in cache.disks if disk.volume_free_bytes is not None]
    label = "free on the fullest volume" if len(free) > 1 else "free on its volume"
    return joined([figure(size(min(free)), label)], width) if free else []


def _plots(cache: CacheFigures, name: TierName, tier: TierSample) -> list[_Plot]:
    recent = tier_of(cache.recent, name)
    evictions = f"{count(recent.evicted_blocks_per_s)}/s" if recent else UNKNOWN
    survival = duration(survival_s(recent) if recent else None)
    return [
        _Plot("hits", percent(hit_share(cache.recent, name)), lambda sample: hit_share(sample, name), 5, 1.0),
        _Plot(DOWN, byte_rate(tier.written_bytes_per_s), of_tier(name, _written), 3),
        _Plot(UP, byte_rate(tier.read_bytes_per_s), of_tier(name, _read), 4),
        _Plot("evicts", evictions, of_tier(name, lambda tier: tier.evicted_blocks_per_s), 1),
        _Plot("lasts", survival, of_tier(name, survival_s), 2),
    ]


def _fill_chart(cache: CacheFigures, name: TierName, width: int, height: int) -> list[Line]:
    tiers = [tier_of(sample, name) for sample in cache.series(width)]
    stacks = [[part / tier.capacity_bytes for part in fill_parts(tier)] if tier else None for tier in tiers]
    active, leased, _ = fill_styles(name)
    return stacked_chart(stacks, height, 1.0, [(active,), (leased,), GRADIENTS[name][:2]])


def _troubles(cache: CacheFigures, name: TierName) -> Line:
    failed, dropped = cache.troubles[name]
    parts = [
        figure(count(n), label, WARNING)
        for n, label in ((failed, noun_for(failed, "failed read")), (dropped, "dropped"))
        if n
    ]
    return joined(parts, 40)
