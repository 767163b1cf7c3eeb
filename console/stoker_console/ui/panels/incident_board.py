"""The incidents screen: the list, and the selected one with its fix."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from stoker_console.formatting import count, duration, percent
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box, list_box
from stoker_console.ui.drawing.lines import Line, beside, clip, fit_centre, joined, text, window, wrapped
from stoker_console.ui.drawing.palette import BRAND, GOOD, MUTED, STRONG, WARNING
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.workers import Worker
from stoker_console.ui.log_feed import LogFeed
from stoker_console.ui.panels.incident import incident_table, lasted, story, timeline_lines, tone, triage_words
from stoker_console.ui.panels.logs import last_rows
from stoker_console.ui.panels.marks import key_hint, role_mark, state_mark, utc_moment
from stoker_core.words import counted
from stoker_fleet.incident import Incident, IncidentKind
from stoker_fleet.incident_text import kind_name
from stoker_fleet.known import kv_share, queued, running
from stoker_fleet.view import FleetView

_TWO_COLUMNS_FROM = 140
_STORY_ROWS = 14  # what an incident usually needs, with its frame
_FEWEST_LOG_ROWS = 7
_Areas = dict[str, tuple[IncidentKind, ...]]
_WATCHED: _Areas = {
    "Workers": (IncidentKind.STALLED_WORKER, IncidentKind.CRASH_LOOP, IncidentKind.GPU_FAULT),
    "Nodes": (IncidentKind.LOST_NODE, IncidentKind.LEAD_DOWN, IncidentKind.GATEWAY_DOWN),
    "Traffic": (IncidentKind.TRAFFIC_SHIFT, IncidentKind.SLOW_TRANSFER, IncidentKind.BAD_CANARY),
    "KV": (IncidentKind.KV_PRESSURE, IncidentKind.LEAKED_LEASES),
    "Queue": (IncidentKind.QUEUE_BACKLOG,),
    "Cache": (IncidentKind.HIT_RATE_COLLAPSE, IncidentKind.FULL_DISK),
}
_OF_SERVERS: _Areas = {"Servers": (IncidentKind.SERVER_DOWN, IncidentKind.LONG_QUEUE, IncidentKind.MISSED_TARGET)}
_WHEN_ONLY_WATCHING = _OF_SERVERS | {"Work": (IncidentKind.STALLED_WORKER, IncidentKind.KV_PRESSURE)}


@dataclass(frozen=True)
class Board:
    fleet: FleetFigures
    known: Sequence[Incident]
    listed: Sequence[Incident]  # those that pass the filter, in order
    selected: int
    marks: Container[object]
    may_act: bool
    problem: str | None  # why older incidents may be missing
    log: Callable[[Incident], LogFeed]  # called only if there is room to show it


def board_lines(board: Board, width: int, height: int) -> list[Line]:
    view, inner = board.fleet.view, width - FRAME_COLUMNS
    top = (text("Incidents", STRONG), _tally(board.known))
    warning = clip(text(f"▲ older ones may be missing: {board.problem}", WARNING), inner - 12) if board.problem else []
    if not board.listed:
        body = [text("No incident matches the filter.", MUTED)] if board.known else _calm(view, inner, height)
        return box(body, width, height, top, (warning, []))
    rows = min(len(board.listed), max(2, min(height // 3, height - _STORY_ROWS) - FRAME_ROWS - 1))
    shown = window(len(board.listed), board.selected, rows)
    marked = [index for index in shown if board.listed[index].id in board.marks]
    lines: list[Line] = [[] for _ in board.listed]
    heading, *drawn = incident_table(board.listed[shown.start : shown.stop], view.at, inner)
    lines[shown.start : shown.stop] = drawn
    listed = list_box([heading, *lines], board.selected, width, rows + FRAME_ROWS + 1, top, warning, marked)
    return listed + _detail(board, board.listed[board.selected], width, max(FRAME_ROWS, height - len(listed)))


def _tally(incidents: Sequence[Incident]) -> Line:
    still_open = [incident for incident in incidents if incident.closed_at is None]
    closed = len(incidents) - len(still_open)
    first = text(f"{len(still_open)} open", tone(still_open[0]) + STRONG) if still_open else text("none open", GOOD)
    return joined([first, text(f"{closed} closed" if closed else "", MUTED)], 40) if incidents else []


def _detail(board: Board, incident: Incident, width: int, height: int) -> list[Line]:
    side = width * 2 // 5 if width >= _TWO_COLUMNS_FROM else 0
    wanted = {*incident.workers, incident.subject}
    workers = [each for each in board.fleet.workers if side and not wanted.isdisjoint((each.status.id, each.node.id))]
    timeline = timeline_lines(incident, side - FRAME_COLUMNS) if side else []
    if side and not incident.changed_before:
        timeline += [[], text("No change is on record just before it.", MUTED)]
    told, _ = story(incident, width - side - FRAME_COLUMNS, height, with_history=not side)
    workers_rows = min(len(workers), 8) + FRAME_ROWS + 1 if workers else 0
    needed = max(_STORY_ROWS + 4, FRAME_ROWS + len(told), FRAME_ROWS + len(timeline) + workers_rows)
    rows = needed if height - needed >= _FEWEST_LOG_ROWS and incident.closed_at is None else height
    lines = _story_box(board, incident, width - side, rows, with_history=not side)
    if side:
        below = _workers_box(workers, side, min(workers_rows, rows - FRAME_ROWS - min(len(timeline), rows // 2)))
        room = rows - len(below)
        above = box(timeline[FRAME_ROWS - room :], side, room, (text("Timeline", STRONG), text("UTC", MUTED)))
        lines = beside(lines, above + below)
    return lines + (_log_box(board.log(incident), width, height - rows) if rows < height else [])


def _workers_box(workers: Sequence[Worker], width: int, height: int) -> list[Line]:
    if (rows := height - FRAME_ROWS - 1) <= 0:
        return []
    more = text(f"{rows} of {len(workers)}", MUTED) if rows < len(workers) else []
    title = text("Its workers now", STRONG)
    return box(_worker_table(workers[:rows], width - FRAME_COLUMNS), width, height, (title, []), ([], more))


def _log_box(feed: LogFeed, width: int, height: int) -> list[Line]:
    inner = width - FRAME_COLUMNS
    body = last_rows([entry.line for entry in feed.entries[-height:]], inner, height - FRAME_ROWS)
    empty = feed.problem or ("Nothing is logged yet." if feed.heard else "Reading…")
    title = joined([text("Log", STRONG), text(feed.target or "every node", MUTED)], inner // 2)
    state = text("× not updating", WARNING) if feed.problem and body else []
    return box(body or wrapped(empty, inner, MUTED), width, height, (title, state), (key_hint("l", "opens it"), []))


def _story_box(board: Board, incident: Incident, width: int, height: int, with_history: bool) -> list[Line]:
    now, inner = board.fleet.view.at, width - FRAME_COLUMNS
    body, whole = story(incident, inner, height - FRAME_ROWS, with_history)
    if incident.closed_at is None:
        state = text(f"open for {lasted(incident, now)}", tone(incident))
    else:
        state = text(f"closed {utc_moment(incident.closed_at)[5:]} after {lasted(incident, now)}", GOOD)
    names = [text(kind_name(incident.kind), STRONG), text(incident.subject or "", STRONG)]
    title = joined([text(incident.id, BRAND + STRONG), *names], inner * 3 // 5)
    hints = [key_hint("A", "previews the fix")] if board.may_act and _is_fixable(incident) else []
    hints += [] if whole else [key_hint("d", "shows all")]
    hint = joined(hints, inner // 2)
    held = joined([text(words, MUTED) for words in triage_words(incident, now)], inner // 2)
    return box(body, width, height, (title, state), (hint, held))


def _is_fixable(incident: Incident) -> bool:
    return incident.closed_at is None and incident.remedy.has_fix


def _worker_table(workers: Sequence[Worker], width: int) -> list[Line]:
    def row(worker: Worker) -> list[Line]:
        report = None if worker.node.stale else worker.status.report
        if worker.status.external:  # one that is down still has a report: its adapter's
            report = worker.report
        figures = [count(running(report)), count(queued(report)), percent(kv_share(report))]
        named = [text(worker.status.id), text(worker.status.node, MUTED), role_mark(worker), state_mark(worker)]
        return named + [text(figure) for figure in figures]

    headings = ["WORKER", "NODE", "ROLE", "STATE", "RUN", "QUEUE", "KV"]
    return table(headings, [row(worker) for worker in workers], width, right=(4, 5, 6))


def _calm(view: FleetView, width: int, height: int) -> list[Line]:
    """It reassures only as far as the agents are heard."""
    stale = [node for node in view.nodes if node.stale]
    if not stale:
        verdict = text("✓ No incidents", GOOD + STRONG)
        reach = f"{counted(len(view.workers), 'worker')} on {counted(len(view.nodes), 'node')}"
        detail = f"The agents watch {reach}, whether or not a console is open."
    else:
        ages_s = [node.age_s for node in stale if node.age_s is not None]
        verdict = text("? No incident is known", WARNING + STRONG)
        detail = f"{len(stale)} of {counted(len(view.nodes), 'agent')} cannot be heard"
        detail += f", for {duration(max(ages_s))} now." if ages_s else "."
    areas = _WATCHED | _OF_SERVERS if any(worker.external for worker in view.workers) else _WATCHED
    if view.watch_only:
        areas = _WHEN_ONLY_WATCHING
    watched = [[text(area, MUTED), joined([text(kind_name(k)) for k in kinds], width)] for area, kinds in areas.items()]
    rows = [[], *table(["", ""], watched, width)[1:]]
    lines = [fit_centre(line, width) for line in (verdict, [], *wrapped(detail, width, MUTED), *rows)]
    return [[]] * max(0, (height - FRAME_ROWS - len(lines)) // 2) + lines
