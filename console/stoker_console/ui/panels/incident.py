"""One incident, as the console and the command line both draw it."""

from collections.abc import Sequence

from rich.style import Style

from stoker_console.formatting import age, duration
from stoker_console.ui.drawing.lines import Line, clip, fit, hanging, joined, space, text, width_of, wrapped
from stoker_console.ui.drawing.palette import BAD, BRAND, GOOD, MUTED, STRONG, TEXT, WARNING
from stoker_console.ui.drawing.table import table
from stoker_console.ui.panels.marks import utc_clock, utc_moment
from stoker_fleet.incident import Incident, Severity
from stoker_fleet.incident_text import event_text, is_silenced, kind_name, remedy_text, runbook_entry

_LABEL_COLUMNS = 9
_WIDE_COLUMNS = 110
_DAY_S = 86_400
_MOST_ITEMS = 50
_SPARED_ROWS = {"remedy": 2, "command": 1, "evidence": 1, "cause": 1}  # a part keeps so many more than the others
_FIRST_TO_GO = ("notes", "changed", "evidence", "impact", "command", "cause", "summary", "remedy")
_GAPS_AFTER = ("summary", "command", "evidence", "cause", "changed", "impact")  # as far as rows are spare


def tone(incident: Incident) -> Style:
    if incident.closed_at is not None:
        return GOOD
    return BAD if incident.severity is Severity.CRITICAL else WARNING


def severity_mark(incident: Incident) -> Line:
    if incident.closed_at is not None:
        return text("✓ closed", GOOD)
    return text("× critical", BAD + STRONG) if incident.severity is Severity.CRITICAL else text("▲ warning", WARNING)


def lasted(incident: Incident, now: float) -> str:
    return age((incident.closed_at or now) - incident.opened_at)


def triage_words(incident: Incident, now: float) -> list[str]:
    words = [f"goes on as {incident.joined}"] if incident.joined else []
    words += [f"acknowledged by {incident.acknowledged_by}"] if incident.acknowledged_by else []
    if is_silenced(incident, now):
        words.insert(0, f"silenced for {age((incident.silenced_until or now) - now)} more")
    return words


def incident_table(incidents: Sequence[Incident], now: float, width: int) -> list[Line]:
    wide = width >= _WIDE_COLUMNS

    def row(incident: Incident) -> list[Line]:
        shade = MUTED if incident.closed_at is not None or is_silenced(incident, now) else TEXT
        held = "silenced" if is_silenced(incident, now) else "acked" if incident.acknowledged_by else ""
        recent = now - incident.opened_at < _DAY_S
        return [
            clip(text(incident.id, MUTED), 24),
            severity_mark(incident),
            text(utc_clock(incident.opened_at) if recent else utc_moment(incident.opened_at), MUTED) if wide else [],
            text(lasted(incident, now), shade),
            text(kind_name(incident.kind), shade) if wide else [],
            clip(text(incident.subject or "-", shade), 24) if wide else [],
            (text(f"({held}) ", MUTED) if held and incident.closed_at is None else []) + text(incident.summary, shade),
        ]

    headings = ["ID", "STATE", "UTC" * wide, "FOR", "KIND" * wide, "SUBJECT" * wide, "SUMMARY"]
    return table(headings, [row(incident) for incident in incidents], width, right=(3,))


def incident_list(incidents: Sequence[Incident], now: float, width: int) -> list[Line]:
    """The table, with each open one's remedy under its row."""
    heading, *rows = incident_table(incidents, now, width)
    lines = [heading]
    for row, incident in zip(rows, incidents, strict=True):
        lines.append(row)
        if incident.closed_at is None:
            lines += hanging(text("  fix: ", BRAND), remedy_text(incident.remedy), width)
    return lines


def incident_lines(incident: Incident, now: float, width: int) -> list[Line]:
    """All that is recorded of it."""
    state = [text(kind_name(incident.kind)), text(incident.subject or ""), text(f"for {lasted(incident, now)}")]
    lines = [joined([text(incident.id, BRAND + STRONG), severity_mark(incident), *state], width), []]
    facts = [f"{utc_moment(incident.opened_at)} UTC" + (f", by {incident.reported_by}" if incident.reported_by else "")]
    facts += [f"closed {utc_moment(incident.closed_at)} UTC"] if incident.closed_at else []
    rest = _labelled("Opened", [line for fact in facts + triage_words(incident, now) for line in _prose(fact, width)])
    rest += _labelled("Workers", _prose(", ".join(incident.workers), width))
    rest += _labelled("Runbook", _prose(runbook_entry(incident.kind), width))
    for part in (*_parts(incident, width, with_history=True).values(), rest):
        lines += [*part, []] if part else []
    return lines[:-1]


def story(incident: Incident, width: int, height: int, with_history: bool) -> tuple[list[Line], bool]:
    """It in `height` rows, and whether that is all of it. The remedy is the last to give way."""
    parts = {name: lines for name, lines in _parts(incident, width, with_history).items() if lines}
    rows = {name: len(lines) for name, lines in parts.items()}
    while sum(rows.values()) > max(height, 0):
        longest = max(reversed(rows), key=lambda name: rows[name] - _SPARED_ROWS.get(name, 0))
        if rows[longest] <= 1:
            longest = next(name for name in _FIRST_TO_GO if rows.get(name))
        rows[longest] -= 1
    spare, lines = height - sum(rows.values()), list[Line]()
    gaps_after = [name for name in _GAPS_AFTER if name in list(parts)[:-1]][: max(spare, 0)]
    for name, part in parts.items():
        shown = part[: rows[name]]
        if shown and len(shown) < len(part):
            shown[-1] = clip(shown[-1] + text(" …", MUTED), width)
        lines += shown + ([[]] if name in gaps_after else [])
    return lines, all(rows[name] == len(part) for name, part in parts.items())


def _parts(incident: Incident, width: int, with_history: bool) -> dict[str, list[Line]]:
    inner, remedy = width - _LABEL_COLUMNS, incident.remedy
    evidence = [line for item in incident.evidence[:_MOST_ITEMS] for line in hanging(text("• ", MUTED), item, inner)]
    command = hanging(space(_LABEL_COLUMNS) + text("$ ", MUTED), remedy.command or "", width, BRAND)
    parts = {
        "summary": wrapped(incident.summary, width, tone(incident) + STRONG),
        "impact": _labelled("Impact", _prose(incident.impact or "", width)),
        "cause": _labelled("Cause", _prose(incident.cause, width)),
        "evidence": _labelled("Evidence", evidence),
        "changed": [],
        "remedy": _labelled("Fix", wrapped(remedy.text, inner, STRONG), BRAND + STRONG),
        "command": command if remedy.command else [],
        "notes": [],
    }
    if with_history:  # the latest first, since the rest may be cut
        changes = [(event.at, event_text(event)) for event in incident.changed_before[::-1][:_MOST_ITEMS]]
        notes = [(note.at, f"{note.actor}: {note.text}") for note in incident.notes[::-1][:_MOST_ITEMS]]
        parts["changed"] = _labelled("Changed", _timed(changes, inner))
        parts["notes"] = _labelled("Notes", _timed(notes, inner))
    return parts


def timeline_lines(incident: Incident, width: int) -> list[Line]:
    """What changed before it, then what befell it. Oldest first."""
    entries = [(event.at, "·", event_text(event), TEXT) for event in incident.changed_before[-_MOST_ITEMS:]]
    entries += [(note.at, "»", f"{note.actor}: {note.text}", TEXT) for note in incident.notes[-_MOST_ITEMS:]]
    entries.append((incident.opened_at, "▲", "opened", BAD if incident.severity is Severity.CRITICAL else WARNING))
    entries += [(incident.closed_at, "✓", "closed", GOOD)] if incident.closed_at else []
    lines = []
    for at, glyph, words, style in sorted(entries, key=lambda entry: entry[0]):
        apart_s = int(at - incident.opened_at)
        offset = text(f"{'+' if apart_s > 0 else '-'}{duration(abs(apart_s))}" if apart_s else "", MUTED)
        lead = text(utc_clock(at), MUTED) + space(max(1, 9 - width_of(offset))) + offset + text(f" {glyph} ", style)
        lines += hanging(lead, words, width, style)
    return lines


def _prose(content: str, width: int) -> list[Line]:
    return wrapped(content, width - _LABEL_COLUMNS)


def _timed(entries: list[tuple[float, str]], width: int) -> list[Line]:
    return [line for at, words in entries for line in hanging(text(f"{utc_clock(at)} ", MUTED), words, width)]


def _labelled(label: str, lines: list[Line], style: Style = MUTED) -> list[Line]:
    return [fit([] if index else text(label, style), _LABEL_COLUMNS) + line for index, line in enumerate(lines)]
