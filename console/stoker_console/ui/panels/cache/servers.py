"""The cache screen for other engines, which report a few totals and no tiers."""

from collections.abc import Sequence

from stoker_console.formatting import UNKNOWN, count, percent
from stoker_console.ui.drawing.bars import meter
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, list_box
from stoker_console.ui.drawing.lines import Line, clip, text, window
from stoker_console.ui.drawing.palette import MUTED, STRONG, pressure
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.cache import CacheFigures
from stoker_console.ui.figures.workers import Worker, kv_shares
from stoker_console.ui.panels.cache.lists import LIST_FRAME_ROWS, WorkerRows
from stoker_console.ui.panels.marks import ROLE_STYLES, figure_mark, state_mark
from stoker_fleet import known

_HEADINGS = ("WORKER", "STATE", "KV IN USE", "", "HITS", "CACHED", "COMPUTED", "PREEMPTED")


def servers_box(fleet: CacheFigures, listed: WorkerRows, selected: int, width: int, height: int) -> list[Line]:
    """Only the rows in sight are worked out."""
    inner, rows = width - FRAME_COLUMNS, list[Line]([] for _ in listed.workers)
    shown = window(len(rows), selected, height - LIST_FRAME_ROWS)
    cells = [_row(listed.workers[index], fleet.workers, inner) for index in shown]
    heading, *drawn = table(list(_HEADINGS), cells, inner, right=range(3, len(_HEADINGS)))
    rows[shown.start : shown.stop] = drawn
    top = (text("KV cache", STRONG), text("counted since Stoker began to read each", MUTED))
    return list_box([heading, *rows], selected, width, height, top, text(f"{UNKNOWN}: not reported", MUTED))


def _row(worker: Worker | None, fleet: Sequence[Worker], width: int) -> list[Line]:
    reports = [report for each in ([worker] if worker else fleet) if (report := each.report)]
    kv = kv_shares(reports)
    cached = known.total(map(known.cached_tokens, reports))
    prompt_tokens = sum(each.kv.prompt_tokens for each in reports if known.cached_tokens(each) is not None)
    figures = [
        percent(kv.held if kv else None),
        percent(cached / prompt_tokens if cached is not None and prompt_tokens else None),
        count(cached),
        count(known.total(map(known.prefilled_tokens, reports))),
        count(known.total(map(known.preemptions, reports))),
    ]
    name = text(worker.status.id, ROLE_STYLES[worker.status.role]) if worker else text("fleet", STRONG)
    bar = meter(kv.held, max(9, width // 8), pressure(kv.held)) if kv else []
    return [clip(name, width // 5), state_mark(worker) if worker else [], bar, *map(figure_mark, figures)]
