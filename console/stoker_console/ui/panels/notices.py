"""What is wrong now, above what happened last."""

from collections.abc import Sequence

from stoker_console.formatting import plain
from stoker_console.ui.drawing.lines import Line, hanging, space, text, wrapped
from stoker_console.ui.drawing.palette import BAD, MUTED, STRONG, WARNING
from stoker_console.ui.figures.fleet import FleetFigures
from stoker_console.ui.figures.warnings import FleetWarning
from stoker_console.ui.panels.marks import utc_clock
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
