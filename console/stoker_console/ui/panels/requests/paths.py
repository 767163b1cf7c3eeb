"""The slowest transfer paths, each with the spread of its pulls."""

import math

from stoker_console.formatting import duration, size
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, fit, space, spread, text, width_of
from stoker_console.ui.drawing.palette import BAD, FAINT, MUTED, STRONG
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.transfers import Grid
from stoker_console.ui.panels.requests.grid import HEAT_LOOKS
from stoker_fleet.tracing import TransferPath

_HEADINGS = ("PATH", "PULLS", "FAILED", "MOVED", "p50", "p99")
_LEAST_S, _MOST_S = 0.001, 10.0  # of the scale, which is logarithmic
_LEAST_SCALE_COLUMNS = 12


def paths_box(grid: Grid, width: int, height: int) -> list[Line]:
    inner, paths = width - FRAME_COLUMNS, grid.slowest_pairs[: height - FRAME_ROWS - 1]
    cells = [
        [
            text(f"{path.sender} → {path.receiver}"),
            text(f"{path.count:,}"),
            text(f"{path.failed:,}", BAD if path.failed else MUTED),
            text(size(path.moved_bytes), MUTED),
            *(text(duration(path.seconds.percentile_s(percent))) for percent in (50, 99)),
        ]
        for path in paths
    ]
    lines = table(_HEADINGS, cells, inner - _LEAST_SCALE_COLUMNS - 2, right=range(1, len(_HEADINGS)))
    table_width = min(width_of(lines[0]), inner - _LEAST_SCALE_COLUMNS - 2)
    scale_width = inner - table_width - 2
    scale = spread(text(duration(_LEAST_S), MUTED), text(duration(_MOST_S), MUTED), scale_width)
    ranges = [scale, *(_range(grid, path, scale_width) for path in paths)]
    rows = [fit(line, table_width) + space(2) + drawn for line, drawn in zip(lines, ranges, strict=True)]
    return box(rows, width, height, (text("Slowest paths", STRONG), text("━●━ p1, p50, p99 on a log scale", MUTED)))


def _range(grid: Grid, path: TransferPath, width: int) -> Line:
    def column(percent: float) -> int:
        seconds = min(max(path.seconds.percentile_s(percent) or 0.0, _LEAST_S), _MOST_S)
        return round((width - 1) * math.log(seconds / _LEAST_S, _MOST_S / _LEAST_S))

    low, middle, high = map(column, (1, 50, 99))
    _, style = HEAT_LOOKS[grid.heat((path.sender, path.receiver))]
    bar = text("━" * (middle - low) + "●" + "━" * (high - middle), style)
    return text("·" * low, FAINT) + bar + text("·" * (width - high - 1), FAINT)
