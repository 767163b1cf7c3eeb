"""The shape that every traffic tile shares: a few figures over a history chart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.style import Style

from stoker_console.formatting import duration
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.chart import AXIS_COLUMNS, Bar, axis, chart, round_ceiling
from stoker_console.ui.drawing.digits import big_figure
from stoker_console.ui.drawing.lines import (
    Line,
    beside,
    figure,
    fit,
    fit_centre,
    fit_right,
    spread,
    text,
    widest_that_fits,
    width_of,
)
from stoker_console.ui.drawing.palette import BAD, FAINT, GREY, MUTED, STRONG, TEXT, WARNING, Gradient, accent
from stoker_console.ui.figures.traffic import Period, Traffic
from stoker_console.ui.panels.marks import stale_mark

_ROOMY_COLUMNS = 32
_HEADLINE_FROM_ROWS = 7  # inside the frame
_HEADROOM = 1.1


@dataclass(frozen=True)
class Stat:
    label: str
    value: str
    style: Style = TEXT


@dataclass(frozen=True)
class Tile:
    titles: Sequence[str]  # longest first, as are `verdicts` and `footnotes`
    headline: Stat  # in large figures, where there is room
    stats: Sequence[Stat]  # three at most, the most important first
    gradient: Gradient
    plotted: str  # what the bars are
    bar: Callable[[Period], Bar]
    scale_label: Callable[[float], str]
    smoothing_s: int = 1
    target: float | None = None
    verdicts: Sequence[Line] = ([],)
    footnotes: Sequence[Line] = ([],)
    alarming: bool = False
    unreported: bool = False  # no server gives what the bars would show


def draw_tile(tile: Tile, traffic: Traffic, width: int, height: int) -> list[Line]:
    inner, rows, stale = width - FRAME_COLUMNS, height - FRAME_ROWS, traffic.stale_for_s is not None
    roomy = inner >= _ROOMY_COLUMNS
    stats = _headline(tile, inner, stale) if roomy and rows >= _HEADLINE_FROM_ROWS else _stats(tile.stats, inner, stale)
    columns = inner - AXIS_COLUMNS if roomy else inner
    plot = _plot(tile, traffic, columns, rows - len(stats), has_axis=roomy)

    verdicts = [[]] if stale else tile.verdicts
    titles = [text(title, accent(tile.gradient) + STRONG) for title in tile.titles]
    title = widest_that_fits(titles, inner - width_of(verdicts[-1]) - 2)
    top = (title, widest_that_fits(verdicts, inner - width_of(title) - 2))
    if traffic.stale_for_s is not None:
        footnote = stale_mark(traffic.stale_for_s)
    else:
        footnote = text("partial", WARNING) if traffic.partial else widest_that_fits(tile.footnotes, inner)
    span = duration(traffic.time_scale(columns).span_s)
    captions = [text(f"{tile.plotted}, last {span}", MUTED), text(f"-{span}", MUTED)]
    bottom = (footnote, widest_that_fits(captions, inner - width_of(footnote) - 2) if traffic.window.seconds else [])
    return box(stats + plot, width, height, top, bottom, BAD if tile.alarming and not stale else FAINT)


def bars_of(traffic: Traffic, bar: Callable[[Period], Bar], columns: int, smoothing_s: int) -> list[Bar]:
    """One for each column, oldest first."""
    scale = traffic.time_scale(columns)
    bars = [each for each in map(bar, traffic.history(scale, smoothing_s)) for _ in range(scale.bar_columns)]
    return [Bar(None)] * (columns - len(bars)) + bars


def _plot(tile: Tile, traffic: Traffic, columns: int, rows: int, *, has_axis: bool) -> list[Line]:
    stale = traffic.stale_for_s is not None
    bars = [Bar(None)] * columns if tile.unreported else bars_of(traffic, tile.bar, columns, tile.smoothing_s)
    values = [bar.value for bar in bars if bar.value is not None]
    ceiling = round_ceiling(_HEADROOM * max(values, default=0.0))
    # A target far above the data would flatten the bars, so it is drawn only once they come near it.
    mark = tile.target if tile.target and tile.target <= 2 * ceiling and values else None
    ceiling = round_ceiling(max(ceiling, mark or 0.0))
    plot = chart(bars, rows, ceiling, GREY if stale else tile.gradient, mark)
    if not values and rows > 1:
        why = "not reported" if tile.unreported else "no data" if stale else "no data yet"
        plot[(rows - 1) // 2] = fit_centre(text(why, MUTED), columns)
    return beside(axis(rows, ceiling, tile.scale_label if any(values) else lambda _: ""), plot) if has_axis else plot


def _value(stat: Stat, stale: bool) -> Line:
    return text(stat.value, MUTED if stale else stat.style + STRONG)


def _headline(tile: Tile, width: int, stale: bool) -> list[Line]:
    headline = tile.headline
    style = MUTED if stale else accent(tile.gradient) if headline.style is TEXT else headline.style
    digits = big_figure(headline.value, headline.label, style)
    stats = [text(stat.label, MUTED) + fit_right(_value(stat, stale), 7) for stat in tile.stats]
    return [spread(row, stats[at] if at < len(stats) else [], width) for at, row in enumerate(digits)]


def _stats(stats: Sequence[Stat], width: int, stale: bool) -> list[Line]:
    """On one row where they all fit, else labels above values, else one under the other."""
    values = [_value(stat, stale) for stat in stats]
    labels = [text(stat.label, MUTED) for stat in stats]
    # Judged by the widest that a value gets, so that the layout does not flip as figures change.
    if sum(len(stat.label) + 10 for stat in stats) <= width:
        cells = [
            fit(label + text(" ") + value, width_of(label) + 10) for label, value in zip(labels, values, strict=True)
        ]
        return beside(*([cell] for cell in cells))
    if sum(len(stat.label) + 1 for stat in stats[:2]) > width + 1:
        return [figure(stat.value, stat.label, MUTED if stale else stat.style + STRONG) for stat in stats[:2]]
    if width < 7 * len(stats):
        values = [text(value[0].text.replace(" ", ""), value[0].style or TEXT) for value in values]
    needs = [max(width_of(label), width_of(value)) + 1 for label, value in zip(labels, values, strict=True)]
    while len(needs) > 1 and sum(needs) > width + 1:
        needs.pop()
    even = min((width + 1) // len(needs), 10)
    widths = [even] * len(needs) if even >= max(needs) else needs
    widths[-1] = width - sum(widths[:-1])
    return beside(*([fit(labels[index], cell), fit(values[index], cell)] for index, cell in enumerate(widths)))
