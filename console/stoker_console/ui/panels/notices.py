"""What is wrong now, above what happened last."""

from collections.abc import Sequence

from stoker_console.formatting import plain
from stoker_console.ui.drawing.boxes import FRAME_COLUMNS, FRAME_ROWS, box
from stoker_console.ui.drawing.lines import Line, clip, hanging, joined, space, text, wrapped
from stoker_console.ui.drawing.palette import BAD, MUTED, STRONG, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.warnings import FleetWarning
from stoker_console.ui.panels.marks import counted, utc_clock
from stoker_fleet.event import Event
from stoker_fleet.incident import Incident

_PAGE_EVENTS = 200
_LONGEST_SUBJECT_CHARS = 40


def warning_lines(warnings: Sequence[FleetWarning], width: int) -> list[Line]:
    """In full, wrapped."""
    lines = []
    for warning in warnings:
        style = BAD if warning.severe else WARNING
        for index, row in enumerate(wrapped(_message(warning), width - 2, style)):
            lines.append((space(2) if index else text("▲ ", style)) + row)
    return lines


def warning_line(warning: FleetWarning) -> Line:
    return text(f"▲ {_message(warning)}", BAD if warning.severe else WARNING)


def notices_box(fleet: FleetFigures, width: int, height: int) -> list[Line]:
    inner, rows = width - FRAME_COLUMNS, height - FRAME_ROWS
    shown = fleet.warnings[:rows]
    body = warning_lines(shown, inner)
    if len(body) > rows:
        body = [warning_line(warning) for warning in shown]
    events = fleet.events[: rows - len(body)]
    subject_width = min(max((len(event.subject) for event in events), default=0), inner // 4)
    body += [_event_line(event, subject_width) for event in events]

    title = [text("Events", STRONG)]
    if fleet.warnings:
        title.append(text(counted(len(fleet.warnings), "warning"), BAD if fleet.warnings[0].severe else WARNING))
    more = text(f"+{len(fleet.warnings) - rows} more", WARNING) if len(fleet.warnings) > rows else []
    return box(body or [text("nothing yet", MUTED)], width, height, (joined(title, inner), []), ([], more))


def notices_page(fleet: FleetFigures, width: int) -> list[Line]:
    lines = [*(warning_lines(fleet.warnings, width) or [text("no warnings", MUTED)]), []]
    for event in fleet.events[:_PAGE_EVENTS]:
        for index, row in enumerate(wrapped(f"{_subject(event.subject)} {event.text}", width - 9)):
            lines.append((space(9) if index else text(f"{utc_clock(event.at)} ", MUTED)) + row)
    return lines


def manual_remedy(incident: Incident, width: int) -> list[Line]:
    """Of an incident that no key can fix."""
    lines = [*wrapped(incident.summary, width, STRONG), []]
    for label, words in (("Cause", incident.cause), ("Impact", incident.impact), ("To do", incident.remedy.text)):
        lines += hanging(text(label.ljust(8), MUTED), words, width) if words else []
    if command := incident.remedy.command:
        lines += [[], *hanging(text("$ ", MUTED), command, width, MUTED)]
    return [*lines, [], *wrapped("The console cannot do this for you. Nothing was changed.", width, MUTED)]


def _message(warning: FleetWarning) -> str:
    return f"{_subject(warning.subject)}: {warning.text}"


def _subject(name: str) -> str:
    return plain(name[:_LONGEST_SUBJECT_CHARS])


def _event_line(event: Event, subject_width: int) -> Line:
    subject = clip(text(event.subject.ljust(subject_width), STRONG), subject_width)
    return text(f"{utc_clock(event.at)} ", MUTED) + subject + space() + text(event.text)
