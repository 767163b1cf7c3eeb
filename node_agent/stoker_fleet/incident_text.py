"""An incident in words, the same in a page, a ticket, the console and the command line."""

import shlex
import time
from collections.abc import Iterable
from typing import Any

import msgspec

from stoker_fleet.event import Event
from stoker_fleet.incident import Incident, IncidentKind, Remedy, Triage, TriageVerb, most_pressing_first
from stoker_fleet.preview import Preview

SIMULATED_NOTICE = "SIMULATED fleet: no model runs, and no real request is affected"
_KIND_NAMES = {
    IncidentKind.KV_PRESSURE: "KV pressure",
    IncidentKind.GPU_FAULT: "GPU fault",
    IncidentKind.HIT_RATE_COLLAPSE: "hit-rate collapse",
}


def kind_name(kind: IncidentKind) -> str:
    return _KIND_NAMES.get(kind, kind.replace("_", " "))


def runbook_entry(kind: IncidentKind) -> str:
    return f"docs/runbook.md#{kind}"


def utc_time(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(at))


def remedy_text(remedy: Remedy) -> str:
    return f"{remedy.text} ({remedy.command})" if remedy.command else remedy.text


def incident_record(incident: Incident) -> dict[str, Any]:
    """As scripts get it: `remedy` is text, and `remedy_command` the command in it."""
    record: dict[str, Any] = msgspec.to_builtins(incident)
    return record | {"remedy": remedy_text(incident.remedy), "remedy_command": incident.remedy.command}


def in_order(older: Iterable[Incident], current: Iterable[Incident]) -> list[Incident]:
    """Each once: the open ones, most pressing first, then the closed ones, newest first.

    Of two reports the current one counts, unless it is a silent agent's word that a closed one is open.
    """
    known = {incident.id: incident for incident in older}
    for incident in current:
        if incident.closed_at is not None or known.get(incident.id, incident).closed_at is None:
            known[incident.id] = incident
    still_open = sorted((each for each in known.values() if each.closed_at is None), key=most_pressing_first)
    closed = sorted((each for each in known.values() if each.closed_at is not None), key=lambda each: -each.opened_at)
    return still_open + closed


def is_silenced(incident: Incident, now: float) -> bool:
    return incident.closed_at is None and (incident.silenced_until or 0.0) > now


def event_text(event: Event) -> str:
    by = f" by {event.actor}" if event.actor and event.actor not in event.text else ""
    return f"{event.subject}: {event.text}{by}"


def ticket_lines(incident: Incident, fleet_name: str, simulated: bool) -> list[str]:
    """All that is known of it, for someone who has no console."""
    facts = {
        "Fleet": fleet_name,
        "Incident": f"{incident.id}, {incident.severity} {kind_name(incident.kind)}",
        "Subject": incident.subject,
        "Opened": utc_time(incident.opened_at),
        "Closed": incident.closed_at and utc_time(incident.closed_at),
        "Continued as": incident.joined,
        "Acknowledged by": incident.acknowledged_by,
        "Impact": incident.impact,
        "Workers": ", ".join(incident.workers),
        "Likely cause": incident.cause,
        "Remedy": incident.remedy.text,
        "Command": incident.remedy.command,
        "Runbook": runbook_entry(incident.kind),
    }
    lists = {
        "Evidence": incident.evidence,
        "Changed just before": [f"{utc_time(event.at)} {event_text(event)}" for event in incident.changed_before],
        "Notes": [f"{utc_time(note.at)} {note.actor}: {note.text}" for note in incident.notes],
    }
    lines = [incident.summary, *([SIMULATED_NOTICE] if simulated else []), ""]
    lines += [f"{label}: {fact}" for label, fact in facts.items() if fact]
    for label, items in lists.items():
        lines += ["", f"{label}:", *(f"- {item}" for item in items)] if items else []
    return lines


def preview_triage(incidents: list[Incident], triage: Triage) -> Preview:
    """`triage` is to be done to each. A note is on one."""
    ids, unchanged = [incident.id for incident in incidents], "Nothing in the fleet changes."
    which = ", ".join(ids) if len(ids) > 1 else f"{ids[0]}: {incidents[0].summary}"
    if triage.verb is TriageVerb.ACKNOWLEDGE:
        effects = ["Every console shows that you have it in hand. It stays open until its symptoms end.", unchanged]
        return Preview(f"Acknowledge {which}", effects, None, _command("ack", *ids))
    if triage.verb is TriageVerb.NOTE:
        effects = [f"It will read: {triage.text}", "Notes are kept with the incident, and cannot be edited."]
        words = f" {triage.text}" if triage.text.startswith("-") else triage.text  # or it would be an option
        return Preview(f"Add a note to {which}", effects, None, _command("note", *ids, words))
    span = _span(triage.silence_s)
    command = _command("silence", *ids, "--for", span)
    if not triage.silence_s:
        return Preview(f"End the silence of {which}", ["It may page again.", unchanged], None, command)
    effects = [f"For {span} it pages nobody, and is listed after the other open incidents.", unchanged]
    return Preview(f"Silence {which}", effects, None, command)


def preview_test_page() -> Preview:
    effects = [
        "Each webhook gets a page marked as a test. PagerDuty's is resolved a minute later.",
        "No incident is opened.",
    ]
    return Preview("Send a test page", effects, "It may wake whoever is on call.", _command("test-page"))


def _command(*words: str) -> str:
    return shlex.join(["stoker", "incidents", *words])


def _span(seconds: float) -> str:
    for unit, unit_s in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds and seconds % unit_s == 0:
            return f"{seconds // unit_s:g}{unit}"
    return f"{seconds:g}s"
