"""The first screen under its header: how its rows are shared out, and its panels put together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, bottom_edge
from stoker_console.ui.drawing.lines import Line, beside, text
from stoker_console.ui.drawing.palette import MUTED
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import Pool, Worker
from stoker_console.ui.panels.attention import TOP_INCIDENTS, attention_box, attention_rows, events_box
from stoker_console.ui.panels.details import DETAILS_ROWS, details_box, details_caption
from stoker_console.ui.panels.fleet_map import map_box
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.hosts import host_rows_wanted, hosts_box
from stoker_console.ui.panels.pools import pipeline, pool_line
from stoker_console.ui.panels.traffic import traffic_tiles
from stoker_console.ui.panels.workers import WorkerRows
from stoker_core.protocol import Role

NARROWEST_COLUMNS = 50  # a narrower terminal shows the left of this

HEADER_ROWS = 2

_TABLE_FRAME_ROWS = 3
_EVENTS_FROM_COLUMNS = 140
_HOSTS_FROM_COLUMNS = 160
_MAP_FROM_COLUMNS = 160
_MAP_FROM_WORKERS = 33
_PRINTED_EVENTS = 4


@dataclass(frozen=True)
class Layout:
    """The width, and each part's rows. A part with none is left out."""

    width: int
    tiles: int = 0
    pipeline: int = 0
    mixed: int = 0
    attention: int = 0
    workers: int = 1
    details: int = 0


def screen_layout(fleet: FleetFigures, width: int, height: int) -> Layout:
    rows = {"tiles": 0, "pipeline": 0, "mixed": 0, "attention": 0, "workers": 1, "details": 0}

    def grow(part: str, to: int) -> None:
        """A part appears only once it can have all that it first asks for."""
        wanted, free = max(0, to - rows[part]), max(0, height - _TABLE_FRAME_ROWS - sum(rows.values()))
        if wanted <= free or rows[part]:
            rows[part] += min(wanted, free)

    workers, attention = len(fleet.workers), attention_rows(fleet, width)
    # In order of need: a small terminal runs out early in this list.
    grow("attention", FRAME_ROWS + 1)
    grow("tiles", 6)
    phases = not fleet.view.watch_only  # only a gateway times them
    grow("pipeline", 4 * phases)
    grow("attention", FRAME_ROWS + min(len(fleet.view.open_incidents), TOP_INCIDENTS))
    grow("mixed", len(_lined_pools(fleet)) * bool(rows["pipeline"] or not phases))
    grow("workers", min(workers, 2))
    grow("pipeline", 5 * bool(rows["pipeline"]))
    grow("attention", min(attention, FRAME_ROWS + 2))
    grow("workers", min(workers, 4))
    grow("attention", min(attention, FRAME_ROWS + 3))
    grow("tiles", 8 * bool(rows["tiles"]))
    grow("workers", min(workers, height // 4))
    grow("attention", min(max(attention, 5 * (width >= _EVENTS_FROM_COLUMNS)), height // 6))
    if height >= 30:
        grow("tiles", height // 4)
        grow("pipeline", max(7, height // 6 + 1) * phases)
        grow("details", DETAILS_ROWS)
    grow("workers", workers)
    for share in (4, 3):  # what is left makes the charts taller, each in its turn
        grow("tiles", height // share * bool(rows["tiles"]))
        grow("pipeline", height // (share + 1) * bool(rows["pipeline"]))
    grow("attention", max(attention, 7 * (width >= _EVENTS_FROM_COLUMNS)))
    grow("workers", height)
    return Layout(width, **rows)


def printed_layout(fleet: FleetFigures, width: int) -> Layout:
    """As tall as it takes to list every worker, incident and warning."""
    phases, attention = 5 * (not fleet.view.watch_only), attention_rows(fleet, width, printed=True)
    return Layout(width, 8, phases, len(_lined_pools(fleet)), attention, max(len(fleet.workers), 1))


def _lined_pools(fleet: FleetFigures) -> list[Pool]:
    """Those that have no box in the pipeline."""
    roles = list(Role) if fleet.view.watch_only else [Role.MIXED]
    return [fleet.pools[role] for role in roles if fleet.pools[role].size]


class Overview:
    """One view at one size. What no key can change is drawn once, so a key costs only the visible workers."""

    def __init__(self, fleet: FleetFigures, session: Session, layout: Layout) -> None:
        self.layout, width = layout, layout.width
        self._above = _above_workers(fleet, session, layout)
        self.first_worker_row = len(self._above) + _TABLE_FRAME_ROWS - 1
        mapped = width >= _MAP_FROM_COLUMNS and len(fleet.workers) >= _MAP_FROM_WORKERS and not session.printed
        side = width * 3 // 10
        self._map = map_box(fleet.workers, side, layout.workers + _TABLE_FRAME_ROWS) if mapped else []
        self._hosts = hosts_box(fleet.hosts, side, DETAILS_ROWS) if width >= _HOSTS_FROM_COLUMNS else []
        self._table = WorkerRows(fleet, width - side * mapped)
        self._details_width = width - side * bool(self._hosts)

    def lines(
        self,
        workers: Sequence[Worker],
        first: int = 0,
        selected: int | None = None,
        is_marked: Callable[[Worker], bool] = lambda _: False,
    ) -> list[Line]:
        """`first` and `selected` are indexes of `workers`."""
        layout, table = self.layout, self._table
        chosen = workers[selected] if workers and selected is not None else None
        position = f"{(selected or 0) + 1:,} of {len(workers):,}" if len(workers) > layout.workers else ""
        room = table.width - FRAME_COLUMNS - len(position) - 2
        caption = details_caption(chosen, room) if chosen and not layout.details else []
        listed = [
            *table.head,
            *table.rows(workers, range(first, first + layout.workers), selected, is_marked),
            bottom_edge((caption, text(position, MUTED) if position else []), table.width),
        ]
        lines = self._above + (beside(listed, self._map) if self._map else listed)
        if layout.details:
            details = details_box(chosen, self._details_width)
            lines += beside(details, self._hosts) if self._hosts else details
        return lines


def hosts_and_events(fleet: FleetFigures, width: int) -> list[Line]:
    """Under a printed screen, with every host."""
    rows = FRAME_ROWS + max(host_rows_wanted(fleet.hosts), min(len(fleet.events), _PRINTED_EVENTS), 1)
    left = max(width * 2 // 5, min(width // 2, 35))
    return beside(hosts_box(fleet.hosts, left, rows), events_box(fleet.events, width - left, rows))


def _above_workers(fleet: FleetFigures, session: Session, layout: Layout) -> list[Line]:
    width = layout.width
    lines = traffic_tiles(fleet, width, layout.tiles) if layout.tiles else []
    if layout.pipeline:
        lines += pipeline(fleet, width, layout.pipeline)
    if layout.mixed:
        lines += [pool_line(pool, width) for pool in _lined_pools(fleet)]
    if not (rows := layout.attention):
        return lines
    if width < _EVENTS_FROM_COLUMNS or session.printed:
        return lines + attention_box(fleet, session, width, rows)
    right = width * 2 // 5
    return lines + beside(attention_box(fleet, session, width - right, rows), events_box(fleet.events, right, rows))
