"""Makes timeline entries: of journals, of incidents, and of what was not recorded."""

from collections.abc import Iterable, Sequence

from stoker_fleet.event import FLEET_FILE, Event
from stoker_fleet.history.archive import possible
from stoker_fleet.history.frames import UNRECORDED
from stoker_fleet.history.times import length, utc_time
from stoker_fleet.incident import Incident
from stoker_fleet.timeline import EntryKind, TimelineEntry
from stoker_fleet.view import FleetView

_LONGEST_TEXT_CHARS = 2500
_SHORTEST_GAP_S = 0.001

Run = tuple[float, float]


def entries_of(view: FleetView) -> list[TimelineEntry]:
    journals = [(node.id, node.status.events) for node in view.nodes if node.status]
    lines = [event_entry(node_id, event) for node_id, events in journals for event in events]
    return lines + [entry for incident in view.incidents for entry in incident_entries(incident)]


def event_entry(node_id: str, event: Event) -> TimelineEntry:
    kind = EntryKind.CONFIG if event.actor == FLEET_FILE else EntryKind.ACTION if event.actor else EntryKind.EVENT
    key, text = f"{node_id}/{event.id}/{event.at:.3f}", event.text[:_LONGEST_TEXT_CHARS]
    return TimelineEntry(possible(event.at), kind, event.subject, text, event.actor, node_id, key=key)


def incident_entries(incident: Incident) -> list[TimelineEntry]:
    def entry(at: float, kind: EntryKind, text: str) -> TimelineEntry:
        key, subject = f"{incident.id}/{kind}", incident.subject or ""
        return TimelineEntry(possible(at), kind, subject, text[:_LONGEST_TEXT_CHARS], incident=incident.id, key=key)

    opened = entry(incident.opened_at, EntryKind.ALERT, f"{incident.severity}: {incident.summary}")
    if incident.closed_at is None:
        return [opened]
    lasted = length(incident.closed_at - incident.opened_at)
    return [opened, entry(incident.closed_at, EntryKind.RESOLVED, f"after {lasted}: {incident.summary}")]


def said(entry: TimelineEntry) -> str:
    """Its text, for where its actor has a column of its own."""
    if entry.incident:
        return f"{entry.incident} {entry.text}"
    if entry.actor:
        return entry.text.removeprefix(f"{entry.actor}: ").removesuffix(f" by {entry.actor}")
    return entry.text


def is_change(entry: TimelineEntry) -> bool:
    return entry.kind in (EntryKind.ACTION, EntryKind.CONFIG)


def in_order(entries: Iterable[TimelineEntry]) -> list[TimelineEntry]:
    """Of two with one key, the first counts."""
    unique: dict[str, TimelineEntry] = {}
    for entry in entries:
        unique.setdefault(entry.key, entry)
    return sorted(unique.values(), key=lambda entry: entry.at)


def gap_entries(lead_id: str, lead_runs: Sequence[Run] | None, other_runs: Sequence[Run]) -> list[TimelineEntry]:
    """`lead_runs` is None if the lead's recording cannot be read. A gap that has no subject is the whole fleet's."""
    whole = _between(sorted([*(lead_runs or ()), *other_runs]))
    entries = [gap_entry("", since, until, UNRECORDED) for since, until in whole]
    for since, until in _between(lead_runs or ()):
        unfilled_s = sum(end - start for start, end in whole if since <= start and end <= until)
        if unfilled_s < (until - since) / 2:
            entries.append(gap_entry(lead_id, since, until, "the lead recorded nothing (other nodes did)"))
    return entries


def gap_entry(subject: str, since: float, until: float, what: str) -> TimelineEntry:
    text = f"{what} for {length(until - since)}, until {utc_time(until, since)}"
    return TimelineEntry(since, EntryKind.GAP, subject, text, until=until, key=f"gap/{subject}/{since:.3f}")


def _between(runs: Sequence[Run]) -> list[Run]:
    gaps, covered_until = [], runs[0][1] if runs else 0.0
    for since, until in runs:
        if since - covered_until > _SHORTEST_GAP_S:
            gaps.append((covered_until, since))
        covered_until = max(covered_until, until)
    return gaps
