"""The first screen: how its rows are shared out, and its panels put together. Live and printed alike."""

from dataclasses import dataclass

from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, bottom_edge
from stoker_console.ui.drawing.lines import Line, beside
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.panels.details import DETAILS_ROWS, details_box, details_caption
from stoker_console.ui.panels.header import Session, header
from stoker_console.ui.panels.hosts import host_rows_wanted, hosts_box
from stoker_console.ui.panels.notices import notices_box, warning_lines
from stoker_console.ui.panels.pools import pools
from stoker_console.ui.panels.ticker import news_count, ticker, ticker_rows
from stoker_console.ui.panels.traffic import traffic_tiles
from stoker_console.ui.panels.workers import WorkerRows

NARROWEST_COLUMNS = 50  # a narrower terminal shows the left of this

HEADER_ROWS = 2

_TABLE_FRAME_ROWS = 3
_PRINTED_EVENTS = 4


@dataclass(frozen=True)
class Layout:
    """The width, and each part's rows. A part with none is left out."""

    width: int
    header: int
    ticker: int
    tiles: int
    pools: int
    workers: int
    details: int
    hosts_and_events: int


def screen_layout(fleet: FleetFigures, width: int, height: int) -> Layout:
    width = max(width, NARROWEST_COLUMNS)
    rows = {"header": 1, "ticker": 0, "tiles": 0, "pools": 0, "workers": 1, "details": 0, "hosts_and_events": 0}

    def free() -> int:
        return max(0, height - _TABLE_FRAME_ROWS - sum(rows.values()))

    def grow(part: str, to: int, *, whole: bool = False) -> None:
        wanted = max(0, to - rows[part])
        if wanted <= free() or (rows[part] and not whole):
            rows[part] += min(wanted, free())

    workers = len(fleet.workers)
    listed = FRAME_ROWS + max(host_rows_wanted(fleet.hosts), len(fleet.warnings) + 1)
    # In order of need: a small terminal runs out early in this list.
    grow("workers", min(workers, 2))
    news = news_count(fleet.view)
    rows["ticker"] = min(news, 1, free())
    grow("tiles", 7)
    grow("pools", 3)
    grow("header", HEADER_ROWS)
    grow("hosts_and_events", 4)
    grow("workers", min(workers, 4))
    grow("hosts_and_events", min(FRAME_ROWS + len(fleet.warnings), 6))
    grow("ticker", ticker_rows(fleet.view))
    grow("tiles", 9)
    grow("workers", min(workers, height // 4))
    if height >= 30:
        grow("details", DETAILS_ROWS, whole=True)
    grow("pools", 4)
    grow("hosts_and_events", max(height // 8, min(listed, height // 4), 5))
    grow("tiles", height // 4)
    grow("workers", workers)
    grow("tiles", height)
    grow("workers", height)
    return Layout(width, **rows)


def printed_layout(fleet: FleetFigures, width: int) -> Layout:
    """As tall as it takes to list every worker, host and warning."""
    width = max(width, NARROWEST_COLUMNS)
    notices = len(warning_lines(fleet.warnings, width - _hosts_width(width) - FRAME_COLUMNS))
    listed = max(host_rows_wanted(fleet.hosts), notices + min(len(fleet.events), _PRINTED_EVENTS), 1)
    return Layout(width, HEADER_ROWS, ticker_rows(fleet.view), 9, 4, max(len(fleet.workers), 1), 0, FRAME_ROWS + listed)


def above_workers(fleet: FleetFigures, session: Session, table: WorkerRows, layout: Layout) -> list[Line]:
    lines = header(fleet, session, layout.width, layout.header)
    lines += ticker(fleet.view, session, layout.width)[: layout.ticker]
    if layout.tiles:
        lines += traffic_tiles(fleet, layout.width, layout.tiles)
    if layout.pools:
        lines += pools(fleet, layout.width, layout.pools)
    return lines + table.head()


def below_workers(fleet: FleetFigures, selected: Worker | None, layout: Layout) -> list[Line]:
    width = layout.width
    caption = details_caption(selected, width - FRAME_COLUMNS) if selected and not layout.details else []
    lines = [bottom_edge((caption, []), width)]
    if layout.details:
        lines += details_box(selected, width)
    if rows := layout.hosts_and_events:
        left = _hosts_width(width)
        lines += beside(hosts_box(fleet.hosts, left, rows), notices_box(fleet, width - left, rows))
    return lines


def _hosts_width(width: int) -> int:
    return max(width * 2 // 5, min(width // 2, 35))
