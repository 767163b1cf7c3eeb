"""A bar chart in block characters, newest at the right."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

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
        shade = (2 * row + 1) * len(gradient) // (2 * height)
        backdrop = ("╌", WARNING) if row == mark_row else ("·", FAINT) if row == 0 else (" ", FAINT)
        cells: list[tuple[str, Style]] = []
        for bar, filled in zip(bars, eighths, strict=True):
            if filled > row * 8:
                cells.append((_EIGHTHS[min(8, filled - row * 8)], (RED if bar.alarming else gradient)[shade]))
            elif row == 0 and bar.value is not None:
                cells.append(("_", RED[2] if bar.alarming else gradient[0]))
            else:
                cells.append(backdrop)
        lines.append(_merged(cells))
    return lines


def axis(height: int, ceiling: float, label: Callable[[float], str]) -> list[Line]:
    """The scale to put at a chart's left: its top, and its middle when there is room."""
    labels = {0: label(ceiling)}
    if height >= 4:
        labels[height // 2] = label(ceiling / 2)
    return [fit_right(text(labels.get(row, ""), MUTED), AXIS_COLUMNS - 1) + space() for row in range(height)]


def _eighths(value: float | None, ceiling: float, height: int) -> int:
    return max(1, round(min(value / ceiling, 1.0) * height * 8)) if value else 0


def _merged(cells: Sequence[tuple[str, Style]]) -> Line:
    line: Line = []
    for _, run in groupby(cells, key=lambda cell: id(cell[1])):  # comparing styles themselves is slow
        glyphs, styles = zip(*run, strict=True)
        line += text("".join(glyphs), styles[0])
    return line
