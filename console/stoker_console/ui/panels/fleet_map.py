"""Every worker at a glance, node by node, for a fleet that is too large to list."""

import math
from collections.abc import Sequence
from itertools import groupby

from rich.style import Style

from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.chart import merged
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import AMBER, BLUE, MUTED, STRONG, TEXT, VIOLET
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.panels.marks import state_mark
from stoker_core.protocol import Role

_LOADS = "▁▂▃▄▅▆▇"  # never a full cell, so that the rows stay apart
_SHADES = {Role.PREFILL: AMBER[0], Role.DECODE: BLUE[0], Role.MIXED: VIOLET[0]}  # dark, so that trouble stands out
_GAP = (" ", TEXT)


def map_box(workers: Sequence[Worker], width: int, height: int) -> list[Line]:
    inner, rows = width - FRAME_COLUMNS, height - FRAME_ROWS
    nodes = [list(members) for _, members in groupby(workers, key=lambda worker: worker.node.id)]
    largest = max(map(len, nodes), default=1)
    per_cell = next((n for n in range(1, largest + 1) if len(nodes) <= rows * _across(largest, n, inner)), None)
    if per_cell is None:  # more nodes than cells, so they run together
        per_cell = math.ceil(len(workers) / (inner * rows))
        largest = per_cell * inner
        nodes = [list(workers[at : at + largest]) for at in range(0, len(workers), largest)]
    across, cells = _across(largest, per_cell, inner), math.ceil(largest / per_cell)
    body = []
    for first in range(0, len(nodes), across):
        row: list[tuple[str, Style]] = []
        for members in nodes[first : first + across]:
            drawn = [_cell(members[at : at + per_cell]) for at in range(0, len(members), per_cell)]
            row += [*drawn, *[_GAP] * (cells + 1 - len(drawn))]
        body.append(merged(row[:inner]))
    scale = text("a cell for each worker" if per_cell == 1 else f"{per_cell} workers to a cell", MUTED)
    return box(body, width, height, (text("Load by node", STRONG), []), (scale, text(f"{_LOADS[::2]} busy", MUTED)))


def _across(node_size: int, per_cell: int, width: int) -> int:
    return (width + 1) // (math.ceil(node_size / per_cell) + 1)


def _cell(workers: Sequence[Worker]) -> tuple[str, Style]:
    """The one that most needs to be seen: a failure, then any that is not ready, then the busiest."""
    worker = workers[0] if len(workers) == 1 else max(workers, key=_notability)
    if not worker.ready:
        mark = state_mark(worker)[0]
        return mark.text[0], (mark.style or TEXT) + STRONG
    if (busy_share := worker.busy_share) is None:
        return "·", MUTED
    level = max(0, min(int(busy_share * len(_LOADS)), len(_LOADS) - 1))
    return _LOADS[level], _SHADES[worker.status.role]


def _notability(worker: Worker) -> tuple[bool, bool, float]:
    return worker.failing, not worker.ready, worker.busy_share or 0.0
