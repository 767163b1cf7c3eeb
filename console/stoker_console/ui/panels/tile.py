"""The shape that every traffic tile shares: a few figures over a history chart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rich.style import Style

from stoker_console.formatting import duration
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.chart import AXIS_COLUMNS, Bar, axis, chart, round_ceiling
from stoker_console.ui.drawing.lines import Line, beside, fit, fit_centre, text, widest_that_fits, width_of
from stoker_console.ui.drawing.palette import GREY, MUTED, STRONG, TEXT, WARNING, Gradient, accent
from stoker_console.ui.figures.traffic import Period, Traffic
from stoker_console.ui.panels.marks import stale_mark

_AXIS_FROM_COLUMNS = 34


@dataclass(frozen=True)
class Stat:
    label: str
    value: str
    style: Style = TEXT


@dataclass(frozen=True)
class Tile:
    titles: Sequence[str]  # longest first
    stats: Sequence[Stat]  # most important first
    gradient: Gradient
    plotted: str  # what the bars are
    bar: Callable[[Period], Bar]
    scale_label: Callable[[float], str]
    smoothing_s: int = 1
    ceiling: float | None = None  # None follows the data
    target: float | None = None
    footnote: Line = field(default_factory=list)


def draw_tile(tile: Tile, traffic: Traffic, width: int, height: int) -> list[Line]:
    inner = width - FRAME_COLUMNS
    stale = traffic.stale_for_s is not None
    stats = _stats(tile.stats, inner, stale)
    has_axis = inner >= _AXIS_FROM_COLUMNS
    columns = inner - AXIS_COLUMNS if has_axis else inner
    rows = height - FRAME_ROWS - len(stats)

    scale = traffic.time_scale(columns)
    bars = [bar for bar in map(tile.bar, traffic.history(scale, tile.smoothing_s)) for _ in range(scale.bar_columns)]
    bars = [Bar(None)] * (columns - len(bars)) + bars
    values = [bar.value for bar in bars if bar.value is not None]
    ceiling = tile.ceiling or round_ceiling(max(values, default=0.0))
    # A target far above the data would flatten the bars, so it is drawn only once they come near it.
    mark = tile.target if tile.target and tile.target <= 2 * ceiling and values else None
    ceiling = round_ceiling(max(ceiling, mark or 0.0))
    plot = chart(bars, rows, ceiling, GREY if stale else tile.gradient, mark)
    if not values and rows > 1:
        plot[(rows - 1) // 2] = fit_centre(text("no data yet" if not stale else "no data", MUTED), columns)
    if has_axis:
        plot = beside(axis(rows, ceiling, tile.scale_label if values else lambda _: ""), plot)

    window = _window(traffic, roomy=has_axis)
    titles = [text(title, accent(tile.gradient) + STRONG) for title in tile.titles]
    title = widest_that_fits(titles, inner - width_of(window) - 2)
    span = duration(scale.span_s)
    if has_axis:
        captions = [text(f"{tile.plotted} over {span}", MUTED), text(f"-{span}", MUTED)]
        bottom = (widest_that_fits(captions, inner - width_of(tile.footnote) - 2), tile.footnote)
    elif tile.footnote:
        bottom = (tile.footnote, [])
    else:
        bottom = (text(f"-{span}", MUTED), text(f"↑{tile.scale_label(ceiling)}", MUTED) if values else [])
    top = (title, window) if not stale or width_of(title + window) + 2 <= inner else (title, [])
    return box(stats + plot, width, height, top, (window, []) if stale and not top[1] else bottom)


def _window(traffic: Traffic, *, roomy: bool) -> Line:
    if traffic.stale_for_s is not None:
        return stale_mark(traffic.stale_for_s)
    if not traffic.window.seconds:
        return []
    window = f"{'last ' if roomy else ''}{traffic.window.seconds} s"
    if traffic.partial:
        return text(f"{window}, partial" if roomy else "part", WARNING)
    return text(window, MUTED)


def _stats(stats: Sequence[Stat], width: int, stale: bool) -> list[Line]:
    """On one row where they all fit, else labels above values."""
    values = [text(stat.value, MUTED if stale else stat.style + STRONG) for stat in stats]
    labels = [text(stat.label, MUTED) for stat in stats]
    # Judged by the widest that a value gets, so that the layout does not flip as figures change.
    if sum(len(stat.label) + 10 for stat in stats) <= width:
        cells = [
            fit(label + text(" ") + value, width_of(label) + 10) for label, value in zip(labels, values, strict=True)
        ]
        return beside(*([cell] for cell in cells))
    if width < 7 * len(stats):
        values = [text(value[0].text.replace(" ", ""), value[0].style or TEXT) for value in values]
    needs = [max(width_of(label), width_of(value)) + 1 for label, value in zip(labels, values, strict=True)]
    while len(needs) > 1 and sum(needs) > width + 1:
        needs.pop()
    even = min((width + 1) // len(needs), 10)
    widths = [even] * len(needs) if even >= max(needs) else needs
    widths[-1] = width - sum(widths[:-1])
    return beside(*([fit(labels[index], cell), fit(values[index], cell)] for index, cell in enumerate(widths)))
