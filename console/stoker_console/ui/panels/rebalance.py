"""The pools screen: a model's traffic, the autopilot, and the splits to choose among."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_box
from stoker_console.ui.drawing.lines import Line, beside, clip, hanging, joined, text, wrapped
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, GOOD, MUTED, STRONG, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.lead import advice_of, advised, lead_problem, model_status, running_operations
from stoker_console.ui.panels.forecast import Choice, load_lines, splits_table, targets_line, traffic_lines
from stoker_console.ui.panels.traffic import traffic_tiles
from stoker_fleet.forecast import Forecast
from stoker_fleet.operation import AutopilotMode
from stoker_fleet.view import FleetView

_SHORTEST_TILES_ROWS = 7
_MOST_NOTE_ROWS = 3
_UPPER_ROWS = 4  # whatever they hold, so that the list below stays put


@dataclass(frozen=True)
class Outlook:
    """With neither a forecast nor an error until the lead has answered."""

    model: str
    forecast: Forecast | None = None
    error: str | None = None


def rebalance_body(
    fleet: FleetFigures,
    outlook: Outlook,
    choices: Sequence[Choice],
    selected: int,
    marked: Container[int],
    width: int,
    height: int,
) -> list[Line]:
    view, left = fleet.view, max(width * 2 // 5, min(width // 2, 42))
    traffic = _traffic(outlook, left - FRAME_COLUMNS)
    autopilot = _autopilot(view, outlook, width - left - FRAME_COLUMNS)
    shown = max(len(traffic), _UPPER_ROWS)
    if len(autopilot) > shown:
        autopilot[shown - 1] = clip(autopilot[shown - 1] + text(" ") + autopilot[shown], width - left - FRAME_COLUMNS)
    rows = FRAME_ROWS + shown
    title = text("Traffic ", STRONG) + text(outlook.model, BRAND)
    lines = beside(
        box(traffic, left, rows, (title, [])),
        box(autopilot, width - left, rows, (text("Autopilot", STRONG), _modes(view))),
    )
    lines += _note(outlook, width)

    free = height - len(lines)
    tiles_rows = free - FRAME_ROWS - 1 - len(choices)
    tiles = traffic_tiles(fleet, width, tiles_rows) if tiles_rows >= _SHORTEST_TILES_ROWS else []
    inner = width - FRAME_COLUMNS
    best = [text(f"best: {choice.split}", GOOD) for choice in choices if choice.best]
    top = (joined([text("Splits", STRONG), *best], inner), text("predicted for this traffic", MUTED))
    splits = splits_table(choices, view.targets, inner)
    return (
        lines
        + list_box(splits, selected, width, free - len(tiles), top, targets_line(view.targets, inner), marked)
        + tiles
    )


def _traffic(outlook: Outlook, width: int) -> list[Line]:
    if outlook.forecast:
        return [*traffic_lines(outlook.forecast, width), *load_lines(outlook.forecast, width)]
    return [text("n/a" if outlook.error else "asking the lead…", MUTED)]


def _note(outlook: Outlook, width: int) -> list[Line]:
    if outlook.error:
        return hanging(text(" × ", BAD), f"No forecast: {outlook.error}", width - 1, BAD)[:_MOST_NOTE_ROWS]
    if outlook.forecast and outlook.forecast.caveat:
        return hanging(text(" ▲ ", WARNING), outlook.forecast.caveat, width - 1, WARNING)[:_MOST_NOTE_ROWS]
    return []


def _modes(view: FleetView) -> Line:
    now = view.lead.autopilot if view.lead else None
    marks = [text(f" {mode} ", BRAND + BADGE) if mode is now else text(mode, MUTED) for mode in AutopilotMode]
    return joined(marks, 30, " ") if now else []


def _autopilot(view: FleetView, outlook: Outlook, width: int) -> list[Line]:
    model = outlook.model
    if view.lead is None or lead_problem(view):
        return wrapped("It waits for the lead.", width, MUTED)
    if holding := next((each for each in running_operations(view) if model in each.models), None):
        return wrapped(f"It waits for #{holding.id} to end.", width, MUTED)
    if advice := next((each for each in advice_of(view) if each.change.model == model), None):
        return [text(advised(view, advice.change), WARNING + STRONG), *wrapped(advice.reason, width)]
    note = model_status(view, model).autopilot_note
    if note and outlook.forecast and note == outlook.forecast.caveat:  # which is said just below
        note = "It has no forecast to go by."
    usual = "It is switched off." if view.lead.autopilot is AutopilotMode.OFF else "No change is advised."
    return wrapped(note or usual, width, MUTED)
