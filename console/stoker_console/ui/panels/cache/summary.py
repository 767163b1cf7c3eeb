"""Where prompts' tokens were found, and why the rest were not."""

from stoker_console.formatting import UNKNOWN, count, count_of, duration, percent
from stoker_console.ui.drawing.bars import SOLID, meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, Captions, box
from stoker_console.ui.drawing.chart import AXIS_COLUMNS, axis, round_ceiling, stacked_chart
from stoker_console.ui.drawing.digits import DIGITS_COLUMNS, big_percent
from stoker_console.ui.drawing.lines import (
    Line,
    beside,
    clip,
    column_of,
    fit,
    fit_centre,
    fit_right,
    joined,
    space,
    text,
)
from stoker_console.ui.drawing.palette import BRAND, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.cache import CacheFigures, Source, hit_share
from stoker_console.ui.panels.cache.marks import CAUSES, GRADIENTS, by_cause, hits_bar, source_style
from stoker_console.ui.panels.marks import figure_mark, role_mark, silence_mark, state_mark
from stoker_core.words import counted

SHORT_SUMMARY_ROWS = 5
TALL_SUMMARY_ROWS = 7

_SOURCES_COLUMNS = 17
_CAUSES_COLUMNS = 25
_SHORTEST_CHART_COLUMNS = 12


def summary_box(cache: CacheFigures, width: int, height: int, *, with_misses: bool) -> list[Line]:
    inner, rows = width - FRAME_COLUMNS, height - FRAME_ROWS
    share = hit_share(cache.recent)
    digits = big_percent(percent(share), MUTED if share is None else BRAND + STRONG)
    rest = inner - DIGITS_COLUMNS - 2
    if height < TALL_SUMMARY_ROWS:
        hits = [_source(cache, source) for source in cache.sources]
        found = joined(hits, rest, "  ") if share is not None else text(_why_no_rate(cache), MUTED)
        lines = [hits_bar(cache, rest), found, misses_line(cache, rest)]
        body = beside(column_of(digits, DIGITS_COLUMNS + 2, rows), column_of(lines, rest, rows))
        return box(body, width, height, _captions(cache, inner), (_prompts(cache), wire_mark(cache, inner // 2)))

    margin: list[Line] = [[]] * ((rows - len(digits)) // 2)
    sources: list[Line] = [[]] * ((rows - len(cache.sources)) // 2)
    sources += [_source(cache, source, 4) for source in reversed(cache.sources)]
    columns = rest - _SOURCES_COLUMNS - AXIS_COLUMNS
    stacks = [
        None if hit_share(sample) is None else [hit_share(sample, each) or 0.0 for each in cache.sources]
        for sample in cache.series(columns)
    ]
    plot = stacked_chart(stacks, rows, 1.0, [GRADIENTS[each][:3] for each in cache.sources])
    if not any(stacks):
        plot[(rows - 1) // 2] = fit_centre(text(_why_no_rate(cache), MUTED), columns)
    left = [column_of(margin + digits, DIGITS_COLUMNS + 2, rows), column_of(sources, _SOURCES_COLUMNS, rows)]
    span = text(f"-{duration(cache.span_s(columns))}", MUTED)
    bottom = (misses_line(cache, inner) if with_misses else _prompts(cache), span)
    return box(beside(*left, axis(rows, 1.0, percent), plot), width, height, _captions(cache, inner), bottom)


def misses_box(cache: CacheFigures, width: int, height: int) -> list[Line]:
    """Gateways keep a history of the fleet's misses, but only totals of a worker's."""
    inner, rows, traffic = width - FRAME_COLUMNS, height - FRAME_ROWS, cache.fleet.traffic
    top = (text("Misses", STRONG) + text(" by cause", MUTED), _misses_window(cache))
    if cache.misses is None:
        return box([text(f"{UNKNOWN}: no gateway reports", MUTED)], width, height, top)
    tokens = by_cause(cache.misses)
    total, columns = sum(tokens.values()), inner - _CAUSES_COLUMNS
    charted = cache.worker is None and columns >= _SHORTEST_CHART_COLUMNS
    lines: list[Line] = [[]] * ((rows - len(CAUSES)) // 2)
    for cause, style in reversed(CAUSES.items()):
        share = tokens[cause] / total if total else None
        line = fit_right(figure_mark(percent(share), STRONG), 4) + text(f" {SOLID} ", style) + fit(text(cause), 11)
        line += fit_right(text(count(tokens[cause]), MUTED), 5) + space(2)
        lines.append(line if charted else line + meter(share, columns, style))
    bottom: Captions = (text(f"{count_of(total, 'token')} computed", MUTED), [])
    if not charted:
        return box(lines, width, height, top, bottom)
    scale = traffic.time_scale(columns)
    stacks = [
        [amount / period.seconds for amount in by_cause(period.misses).values()] if period.seconds else None
        for period in traffic.history(scale, at_least_s=6)
        for _ in range(scale.bar_columns)
    ]
    ceiling = round_ceiling(max((sum(stack) for stack in stacks if stack), default=0.0))
    plot = stacked_chart(
        [None] * (columns - len(stacks)) + stacks, rows, ceiling, [(style,) for style in CAUSES.values()]
    )
    bottom = (bottom[0], text(f"-{duration(scale.span_s)}  ↑{count(ceiling)}/s", MUTED))
    return box(beside(column_of(lines, _CAUSES_COLUMNS, rows), plot), width, height, top, bottom)


def misses_line(cache: CacheFigures, width: int) -> Line:
    tokens = by_cause(cache.misses) if cache.misses else {}
    if not (total := sum(tokens.values())):
        return text("no misses" if tokens else f"misses {UNKNOWN}", MUTED)
    label = text("all misses " if cache.worker else "misses ", MUTED)
    parts = [
        text(percent(amount / total), TEXT if amount else MUTED) + text(f" {cause}", CAUSES[cause] if amount else MUTED)
        for cause, amount in sorted(tokens.items(), key=lambda item: not item[1])
    ]
    return label + joined(parts, width - len(label[0].text), "  ")


def wire_mark(cache: CacheFigures, width: int) -> Line:
    return clip(text("wire ", MUTED) + figure_mark(", ".join(cache.wires) or UNKNOWN), width)


def _source(cache: CacheFigures, source: Source, figure_columns: int = 0) -> Line:
    share = figure_mark(percent(hit_share(cache.recent, source)), STRONG)
    if figure_columns:
        return fit_right(share, figure_columns) + text(f" {SOLID} {source}", source_style(source))
    return share + text(f" {source}", source_style(source))


def _why_no_rate(cache: CacheFigures) -> str:
    return "no new prompts" if cache.recent else "no data"


def _prompts(cache: CacheFigures) -> Line:
    return figure_mark(count(cache.recent.prompt_tokens_per_s if cache.recent else None)) + text(" prompt tok/s", MUTED)


def _misses_window(cache: CacheFigures) -> Line:
    traffic = cache.fleet.traffic
    if cache.misses is None:
        return []
    window = "since the gateway began" if cache.worker else f"last {traffic.window.seconds} s"
    return text(f"{window}, partial", WARNING) if traffic.partial else text(window, MUTED)


def _captions(cache: CacheFigures, width: int) -> Captions:
    if worker := cache.worker:
        age = silence_mark(worker.node)
        scope = [clip(text(worker.status.id, BRAND + STRONG), width // 3), state_mark(worker), age, role_mark(worker)]
    elif cache.reporting < len(cache.workers):
        reporting = f"{cache.reporting:,} of {counted(len(cache.workers), 'worker')} reporting"
        scope = [text("fleet", BRAND + STRONG), text(reporting, WARNING)]
    else:
        scope = [text("fleet", BRAND + STRONG), text(counted(len(cache.workers), "worker"), MUTED)]
    window = text(f"last {cache.recent_s} s", MUTED) if cache.recent else []
    return joined([text("Hit rate", STRONG), *scope], width), window
