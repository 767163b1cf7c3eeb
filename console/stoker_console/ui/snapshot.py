"""The first screen as static text, without starting Textual."""

from rich.console import RenderableType
from rich.segment import Segment, SegmentLines

from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.overview import above_workers, below_workers, printed_layout
from stoker_console.ui.panels.workers import WorkerRows
from stoker_fleet.view import FleetView


def render_once(view: FleetView, *, width: int, note: str | None = None) -> RenderableType:
    """Lists every worker. Print it on a console at least `width` wide."""
    fleet = FleetFigures(view)
    layout = printed_layout(fleet, width)
    table = WorkerRows(fleet, layout.width)
    lines = [
        *above_workers(fleet, Session(note, printed=True), table, layout),
        *map(table.row, range(layout.workers)),
        *below_workers(fleet, None, layout),
    ]
    return SegmentLines([Segment.adjust_line_length(line, max(width, 1), pad=False) for line in lines], new_lines=True)
