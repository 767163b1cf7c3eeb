"""What needs a person: open incidents, then warnings, over the last change. Or the word that nothing does."""

from collections.abc import Sequence

from stoker_console.formatting import age
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, clip, fit, joined, restyled, space, spread, text, width_of
from stoker_console.ui.drawing.palette import BAD, BADGE, BRAND, FAINT, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.figures.changes import last_change
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.lead import lead_problem
from stoker_console.ui.panels.header import Session
from stoker_console.ui.panels.marks import CHANGING, key_hint, utc_clock
from stoker_console.ui.panels.notices import warning_line, warning_lines
from stoker_console.ui.panels.traffic import complaints
from stoker_core.words import counted
from stoker_fleet.event import Event
from stoker_fleet.incident import Incident, Severity
from stoker_fleet.state import State
from stoker_fleet.view import FleetView

TOP_INCIDENTS = 3

_BADGE_COLUMNS = 7


def attention_rows(fleet: FleetFigures, width: int, *, printed: bool = False) -> int:
    """With room for all that there is to say, frame included."""
    incidents = fleet.view.open_incidents[: None if printed else TOP_INCIDENTS]
    warnings = len(warning_lines(fleet.warnings, width - FRAME_COLUMNS) if printed else fleet.unexplained_warnings)
    return FRAME_ROWS + max(1, 2 * len(incidents) + bool(incidents) + warnings)


def attention_box(fleet: FleetFigures, session: Session, width: int, height: int) -> list[Line]:
    inner, rows, view = width - FRAME_COLUMNS, height - FRAME_ROWS, fleet.view
    incidents = view.open_incidents
    shown = incidents[: None if session.printed else min(rows, TOP_INCIDENTS)]
    offered = not (session.readonly or session.printed)
    body = _incident_lines(shown, view.at, inner, rows, offered)
    warnings = fleet.warnings if session.printed else fleet.unexplained_warnings
    room = rows - len(body)
    in_full = warning_lines(warnings[:room], inner)
    body += in_full if len(in_full) <= room else [warning_line(warning) for warning in warnings[:room]]

    title = [text("Incidents", STRONG), *_tallies(view, len(shown))]
    if warnings:
        title.append(text(counted(len(warnings), "warning"), BAD if warnings[0].severe else WARNING))
    keys = [] if session.printed else _keys(shown, offered, more_warnings=len(warnings) > room)
    top = (joined(title, inner - width_of(keys) - 2), keys)
    loud = [each for each in shown if each.silenced_until is None]
    frame = FAINT if not loud else BAD if loud[0].severity is Severity.CRITICAL else WARNING
    body = (body or [_verdict(fleet, inner)]) + _at_rest(view, inner)
    return box(body, width, height, top, (_last_change(view, inner), []), frame)


def events_box(events: Sequence[Event], width: int, height: int) -> list[Line]:
    shown = events[: height - FRAME_ROWS]
    subject_width = min(max((width_of(text(event.subject)) for event in shown), default=0), width // 4)
    body = [
        text(f"{utc_clock(event.at)} ", MUTED)
        + fit(text(event.subject, STRONG), subject_width)
        + space()
        + text(event.text, CHANGING if event.actor else TEXT)
        for event in shown
    ]
    return box(body or [text("nothing yet", MUTED)], width, height, (text("Events", STRONG), text("UTC", MUTED)))


def _incident_lines(incidents: Sequence[Incident], now: float, width: int, rows: int, offered: bool) -> list[Line]:
    """Spare rows go to the top one's remedy and cause, and then to the others' causes."""
    spare, lines = rows - len(incidents), []
    for index, incident in enumerate(incidents):
        more = [fit(text(" cause", MUTED), _BADGE_COLUMNS) + text(incident.cause)]
        if not index:
            key = text("A ", BRAND + STRONG) if offered and incident.remedy.has_fix else []
            more.append(fit(text(" fix", MUTED), _BADGE_COLUMNS) + key + text(incident.remedy.text))
        more = more[max(0, len(more) - spare) :]
        spare -= len(more)
        lines += [_headline(incident, now, width), *more]
    return lines


def _headline(incident: Incident, now: float, width: int) -> Line:
    word, style = (" CRIT ", BAD + BADGE) if incident.severity is Severity.CRITICAL else (" WARN ", WARNING + STRONG)
    handled = "silenced" if incident.silenced_until else "acked" if incident.acknowledged_by else ""
    right = joined([text(handled, MUTED), text(age(now - incident.opened_at), MUTED)], width // 3)
    left = text(word, style) + space() + text(incident.summary, STRONG)
    return spread(restyled(left, MUTED) if incident.silenced_until else left, right, width)


def _tallies(view: FleetView, shown: int) -> list[Line]:
    incidents = view.open_incidents
    if not incidents:
        return [text("none open", MUTED) if _watched(view) else text("n/a", WARNING)]
    style = BAD if any(each.severity is Severity.CRITICAL for each in incidents) else WARNING
    hidden = len(incidents) - shown
    return [text(f"{len(incidents):,} open", style + STRONG), text(f"{hidden:,} not shown", MUTED) if hidden else []]


def _watched(view: FleetView) -> bool:
    """Whether anyone who would open an incident can be heard."""
    return lead_problem(view) is None and any(not node.stale for node in view.nodes)


def _keys(incidents: Sequence[Incident], offered: bool, *, more_warnings: bool) -> Line:
    keys = [("Enter", "opens")] if incidents else [("e", "shows all")] if more_warnings else []
    if incidents and offered and incidents[0].remedy.has_fix:
        keys.append(("A", "fixes"))
    return joined([key_hint(key, does) for key, does in keys], 40, "  ")


def _verdict(fleet: FleetFigures, width: int) -> Line:
    """With no incident and no warning. It claims only what is known."""
    if not _watched(fleet.view):
        return text("Nothing is known until the lead answers", MUTED)
    if hurts := complaints(fleet):
        return joined([text(f"▲ {hurts[0]}", WARNING), *(text(each, WARNING) for each in hurts[1:])], width)
    ready, total = sum(pool.ready for pool in fleet.pools.values()), len(fleet.workers)
    serving = text(f"{ready:,} of {counted(total, 'worker')} ready", MUTED)
    if fleet.view.watch_only and ready:  # its servers do not say whether their clients met errors
        return joined([text("● All is well", GOOD + STRONG), serving], width)
    if not ready or not any(gateway.state is State.READY for gateway in fleet.view.gateways):
        return joined([text("○ Not serving", WARNING), serving, text("no gateway ready" * bool(ready), MUTED)], width)
    window, targets = fleet.traffic.window, fleet.view.targets
    facts = ["no errors"] if window.ttft.total or window.inter_token.total else ["no traffic"]
    if window.ttft.total and (targets.ttft_ms or targets.inter_token_ms):
        facts.insert(0, "latency on target")
    return joined([text("● All is well", GOOD + STRONG), serving, *(text(fact, MUTED) for fact in facts)], width)


def _at_rest(view: FleetView, width: int) -> list[Line]:
    """For rows that nothing more pressing needs."""
    closed = sorted((each for each in view.incidents if each.closed_at), key=lambda each: -(each.closed_at or 0))
    lines = [
        spread(text(f"○ {each.summary}", MUTED), text(f"resolved {age(view.at - closed_at)} ago", MUTED), width)
        for each in closed[:TOP_INCIDENTS]
        if (closed_at := each.closed_at)
    ]
    if view.lead and not view.open_incidents and _watched(view) and not view.watch_only:
        lines.append(text(f"  autopilot: {view.lead.autopilot}", MUTED))
    return lines


def _last_change(view: FleetView, width: int) -> Line:
    if (change := last_change(view)) is None:
        return text("no recent change", MUTED)
    lead = text("last change ", MUTED) + text(f"{age(view.at - change.at)} ago", STRONG) + space()
    if change.state:
        lead += text(f"{change.state}: ", BAD if change.failed else CHANGING)
    who = text(" by ", MUTED) + clip(text(change.actor), width // 5)
    return lead + clip(text(change.what), width - width_of(lead + who)) + who
