"""A bar chart in block characters, newest at the right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, groupby, pairwise

from rich.style import Style

from stoker_console.ui.drawing.lines import Line, fit_right, space, text
from stoker_console.ui.drawing.palette import FAINT, MUTED, RED, WARNING, Gradient

AXIS_COLUMNS = 7

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_ROUND_STEPS = (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)  # each has a round half, for the middle label


@dataclass(frozen=True)
class Bar:
    value: float | None  # None is a gap, which is drawn unlike zero
    alarming: bool = False


def round_ceiling(peak: float) -> float:
    """A round number at or above `peak`, so that the scale does not move with every sample."""
    if peak <= 0:
        return 1.0
    magnitude = math.pow(10, math.floor(math.log10(peak)))
    return next(step * magnitude for step in _ROUND_STEPS if step * magnitude >= peak * (1 - 1e-9))


def chart(bars: Sequence[Bar], height: int, ceiling: float, gradient: Gradient, mark: float | None) -> list[Line]:
    """One column per bar. `mark` is a level to draw as a dashed line behind the bars."""
    eighths = [_eighths(bar.value, ceiling, height) for bar in bars]
    mark_row = (_eighths(mark, ceiling, height) - 1) // 8 if mark else None
    lines = []
    for row in reversed(range(height)):
        shade = _shade(row, height, gradient)
        backdrop = ("╌", WARNING) if row == mark_row else ("·", FAINT) if row == 0 else (" ", FAINT)
        cells: list[tuple[str, Style]] = []
        for bar, filled in zip(bars, eighths, strict=True):
            if filled > row * 8:
                cells.append((_EIGHTHS[min(8, filled - row * 8)], (RED if bar.alarming else gradient)[shade]))
            elif row == 0 and bar.value is not None:
                cells.append(("_", RED[2] if bar.alarming else gradient[0]))
            else:
                cells.append(backdrop)
        lines.append(merged(cells))
    return lines


def stacked_chart(
    stacks: Sequence[Sequence[float] | None], height: int, ceiling: float, layers: Sequence[Gradient]
) -> list[Line]:
    """One column per stack of layers, from the floor up. None is a gap."""
    styles = [[gradient[_shade(row, height, gradient)] for gradient in layers] for row in range(height)]
    columns = [_stacked_column(stack, ceiling, styles) for stack in stacks]
    return [merged([column[row] for column in columns]) for row in reversed(range(height))]


def axis(height: int, ceiling: float, label: Callable[[float], str]) -> list[Line]:
    """The scale to put at a chart's left: its top, and its middle when there is room."""
    labels = {0: label(ceiling)}
    if height >= 4:
        labels[height // 2] = label(ceiling / 2)
    return [fit_right(text(labels.get(row, ""), MUTED), AXIS_COLUMNS - 1) + space() for row in range(height)]


def _shade(row: int, height: int, gradient: Gradient) -> int:
    return (2 * row + 1) * len(gradient) // (2 * height)


def _stacked_column(
    stack: Sequence[float] | None, ceiling: float, styles_by_row: Sequence[Sequence[Style]]
) -> list[tuple[str, Style]]:
    height = len(styles_by_row)
    if not stack or not any(stack):
        return [("·", FAINT) if stack is None else ("_", styles_by_row[0][0]), *[(" ", FAINT)] * (height - 1)]
    cells = _stacked_cells((0, *(_eighths(top, ceiling, height) for top in accumulate(stack))), height)
    return [
        (glyph, FAINT if front is None else styles[front] if back is None else _over(styles[front], styles[back]))
        for (glyph, front, back), styles in zip(cells, styles_by_row, strict=True)
    ]


@lru_cache(maxsize=2048)
def _stacked_cells(edges: tuple[int, ...], height: int) -> list[tuple[str, int | None, int | None]]:
    """A cell can show two colours, so it takes those of the two layers that fill most of it."""
    cells: list[tuple[str, int | None, int | None]] = []
    for floor in range(0, 8 * height, 8):
        heights = [max(0, min(top, floor + 8) - max(bottom, floor)) for bottom, top in pairwise(edges)]
        first, *others = sorted(range(len(heights)), key=heights.__getitem__, reverse=True)
        if sum(heights) < 8 or heights[first] == 8:
            cells.append((_EIGHTHS[sum(heights)], first if heights[first] else None, None))
        else:
            lower, upper = sorted((first, others[0]))
            cells.append((_EIGHTHS[sum(heights[:upper])], lower, upper))
    return cells


@cache
def _over(front: Style, back: Style) -> Style:
    return Style(color=front.color, bgcolor=back.color)


def _eighths(value: float | None, ceiling: float, height: int) -> int:
    return max(1, round(min(value / ceiling, 1.0) * height * 8)) if value else 0


def merged(cells: Sequence[tuple[str, Style]]) -> Line:
    """One glyph for each cell, in as few segments as their styles allow."""
    line: Line = []
    for _, run in groupby(cells, key=lambda cell: id(cell[1])):  # comparing styles themselves is slow
        glyphs, styles = zip(*run, strict=True)
        line += text("".join(glyphs), styles[0])
    return line
