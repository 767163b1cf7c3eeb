"""The first screen as static text, without starting Textual."""

from dataclasses import replace

from rich.console import RenderableType
from rich.segment import Segment, SegmentLines

from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.header import Session, header
from stoker_console.ui.panels.overview import (
    HEADER_ROWS,
    NARROWEST_COLUMNS,
    Overview,
    hosts_and_events,
    printed_layout,
)
from stoker_console.ui.panels.ticker import ticker
from stoker_fleet.view import FleetView


def render_once(
    view: FleetView, *, width: int, note: str | None = None, session: Session | None = None
) -> RenderableType:
    """Lists every worker, incident and host. Print it on a console at least `width` wide."""
    fleet, columns = FleetFigures(view), max(width, NARROWEST_COLUMNS)
    session = replace(session or Session(note), printed=True, screen="Fleet")
    lines = [
        *header(fleet, session, columns, HEADER_ROWS),
        *([] if view.watch_only else ticker(view, session, columns)),
        *Overview(fleet, session, printed_layout(fleet, columns)).lines(fleet.workers),
        *hosts_and_events(fleet, columns),
    ]
    return SegmentLines([Segment.adjust_line_length(line, max(width, 1), pad=False) for line in lines], new_lines=True)
