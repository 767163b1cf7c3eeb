"""The Markdown timeline of a post-mortem."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stoker_fleet.history.entries import said
from stoker_fleet.history.impact import Impact, impact_of
from stoker_fleet.history.times import length, utc_range, utc_time
from stoker_fleet.incident import Incident
from stoker_fleet.timeline import EntryKind, TimelineEntry
from stoker_fleet.traffic import TrafficSample
from stoker_fleet.view import Targets

_MOST_INCIDENTS = 100
_MOST_EVENTS = 2000  # with more, the starts and stops of processes are left to the bundle
# Also what would become a link, a mention, an emoji or mathematics where the page is pasted.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:(?!\d))|(?<=www)\.", re.IGNORECASE)
_UNPRINTABLE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_IMPACT_HEADINGS = (
    "Requests",
    "Completed",
    "Failed",
    "Rejected",
    "Cancelled",
    "Over TTFT target",
    "TTFT p90",
    "ITL p90",
)


@dataclass(frozen=True)
class Story:
    fleet: str
    since: float
    until: float
    targets: Targets
    simulated: bool
    entries: Sequence[TimelineEntry]  # oldest first
    incidents: Sequence[Incident]  # each as it last stood, oldest first
    traffic: Sequence[TrafficSample]  # oldest first
    watch_only: bool = False

    def impact(self, since: float, until: float) -> Impact:
        since, until = max(since, self.since), min(until, self.until)
        first, end = (bisect_left(self.traffic, at, key=lambda sample: sample.second) for at in (int(since), until))
        return impact_of(self.traffic[first:end], self.targets, self.watch_only)


def markdown(story: Story, bundle_name: str) -> str:
    lines = [f"# {escaped(story.fleet)}: {utc_range(story.since, story.until)}", ""]
    if story.simulated:
        lines += ["**Simulated fleet:** no model ran, and its timings come from a cost model.", ""]
    lines += [f"All times are UTC. To see any moment, give {escaped(bundle_name)} to `stoker console --replay`.", ""]
    lines += _impact_section(story)
    lines += ["## Incidents", "", *([] if story.incidents else ["None.", ""])]
    for incident in story.incidents[:_MOST_INCIDENTS]:
        lines += _incident_section(story, incident)
    if (more := len(story.incidents) - _MOST_INCIDENTS) > 0:
        lines += [f"The timeline has {more:,} more.", ""]
    return "\n".join(lines + _timeline_section(story))


def escaped(text: str) -> str:
    """One line that renders as itself, in a table or after a label."""
    if not text.isprintable():
        text = "".join(" " if unicodedata.category(char) in _UNPRINTABLE else char for char in text)
    return _MARKUP.sub(lambda mark: f"\\{mark[0]}", " ".join(text.split()))


def _impact_section(story: Story) -> list[str]:
    rows = [("Whole period", *_impact_cells(story.impact(story.since, story.until)))]
    for incident in story.incidents[:_MOST_INCIDENTS]:
        impact = story.impact(incident.opened_at, incident.closed_at or story.until)
        rows.append((f"During {escaped(incident.id)}", *_impact_cells(impact)))
    lines = ["## Impact", "", *_table(("", *_IMPACT_HEADINGS), rows)]
    gaps = [entry for entry in story.entries if entry.kind is EntryKind.GAP and not entry.subject]
    if unknown_s := sum(min(gap.until or gap.at, story.until) - max(gap.at, story.since) for gap in gaps):
        lines += [f"Nothing was recorded for {length(unknown_s)} of this period, so requests may be missing.", ""]
    return lines


def _impact_cells(impact: Impact) -> list[str]:
    counts = impact.requests, impact.completed, impact.failed, impact.rejected, impact.cancelled
    slow = "n/a" if impact.slow_first_tokens is None else f"{impact.slow_first_tokens:,}"
    latencies = ["n/a" if s is None else f"{s * 1000:,.0f} ms" for s in (impact.ttft_p90_s, impact.inter_token_p90_s)]
    return [*("n/a" if count is None else f"{count:,}" for count in counts), slow, *latencies]


def _incident_section(story: Story, incident: Incident) -> list[str]:
    opened_at, closed_at = incident.opened_at, incident.closed_at
    end = "still open at the end"
    if closed_at is not None:
        end = f"closed {utc_time(closed_at, opened_at)}, after {length(closed_at - opened_at)}"
    facts = [
        ("Opened", f"{utc_time(opened_at)} as {incident.severity}; {end}"),
        ("Subject", incident.subject),
        ("Likely cause", incident.cause),
        ("Who was hurt", incident.impact),
        *(("Evidence", line) for line in incident.evidence),
        *(("Just before", f"{utc_time(e.at, opened_at)} {e.subject}: {e.text}") for e in incident.changed_before),
        ("Remedy", incident.remedy.text),
        ("Acknowledged by", incident.acknowledged_by),
        *(("Note", f"{utc_time(note.at, opened_at)} {note.actor}: {note.text}") for note in incident.notes),
    ]
    listed = [f"- **{label}:** {escaped(fact)}" for label, fact in facts if fact]
    return [f"### {escaped(incident.id)}: {escaped(incident.summary)}", "", *listed, ""]


def _timeline_section(story: Story) -> list[str]:
    entries, lines = story.entries, ["## Timeline", ""]
    if (events := sum(entry.kind is EntryKind.EVENT for entry in entries)) > _MOST_EVENTS:
        entries = [entry for entry in entries if entry.kind is not EntryKind.EVENT]
        lines += [f"The bundle also has {events:,} events, such as the starts of processes.", ""]
    day = story.since if story.since // 86_400 == story.until // 86_400 else None
    rows = [
        (utc_time(each.at, day), _kind(each), escaped(each.actor or ""), escaped(each.subject), escaped(said(each)))
        for each in entries
    ]
    return lines + (_table(("UTC", "Kind", "Who", "Subject", "What"), rows) if rows else ["Nothing happened.", ""])


def _kind(entry: TimelineEntry) -> str:
    return f"**{entry.kind}**" if entry.kind in (EntryKind.ALERT, EntryKind.GAP) else entry.kind


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    return [*(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows)), ""]
