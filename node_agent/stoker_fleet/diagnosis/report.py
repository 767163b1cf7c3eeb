"""A finding as the incident that people read, within bounds that keep every status small."""

from collections.abc import Sequence

from msgspec.structs import replace

from stoker_fleet.diagnosis.finding import Finding
from stoker_fleet.diagnosis.grouping import gravest
from stoker_fleet.diagnosis.remedies import if_supported
from stoker_fleet.diagnosis.scene import CAPACITY_LEFT, UNHARMED, Scene
from stoker_fleet.event import Event
from stoker_fleet.incident import TRIAGE_PREFIX, Incident
from stoker_fleet.operation import Reload

_LONGEST_LINE = 400
_MOST_EVIDENCE, _MOST_SYMPTOMS, _MOST_CHANGES = 12, 4, 5
_EARLIER, _MOST_EARLIER = "Earlier: ", 4
_MOST_WORKERS = 256
_JUST_BEFORE_S = 900.0


def opened(scene: Scene, finding: Finding, symptoms: Sequence[Finding], incident_id: str, reporter: str) -> Incident:
    bare = Incident(incident_id, finding.kind, finding.severity, None, "", scene.now, "", finding.remedy)
    bare = replace(bare, changed_before=_changes(scene, finding), reported_by=reporter, scope=finding.scope)
    return updated(scene, bare, finding, symptoms)


def updated(scene: Scene, incident: Incident, finding: Finding, symptoms: Sequence[Finding]) -> Incident:
    """Its severity never falls: whoever was paged must also hear of its end."""
    evidence = [*finding.evidence[:_MOST_EVIDENCE], *(f"Also: {each.summary}" for each in symptoms[:_MOST_SYMPTOMS])]
    evidence += [f"And {len(symptoms) - _MOST_SYMPTOMS} more symptoms"] if symptoms[_MOST_SYMPTOMS:] else []
    return replace(
        incident,
        severity=gravest([incident.severity, finding.severity, *(each.severity for each in symptoms)]),
        subject=finding.subject,
        summary=_clipped(finding.summary),
        cause=_clipped(finding.cause),
        remedy=if_supported(scene, finding.remedy),
        evidence=[_clipped(line) for line in (*evidence, *_earlier(scene, incident, finding))],
        impact=_clipped(scene.impact(finding.workers)),
        workers=finding.workers[:_MOST_WORKERS],
    )


def _earlier(scene: Scene, incident: Incident, finding: Finding) -> list[str]:
    """What a new wording would lose: another fault in the same place, and harm that has passed."""
    lines = [line for line in incident.evidence if line.startswith(_EARLIER)]
    if incident.cause and incident.cause != _clipped(finding.cause):
        lines.append(_EARLIER + incident.summary)
    hurt = (incident.impact or UNHARMED).partition(CAPACITY_LEFT)[0]
    if not scene.harm and not hurt.startswith(UNHARMED):
        lines.append(_EARLIER + hurt)
    return list(dict.fromkeys(lines))[:_MOST_EARLIER]


def _changes(scene: Scene, finding: Finding) -> list[Event]:
    """What someone asked for, anywhere in the fleet; those that touch it directly are the last to be left out."""
    since = scene.now - _JUST_BEFORE_S
    changes = [
        event
        for event in scene.view.events
        if event.actor and event.at > since and not event.text.startswith((TRIAGE_PREFIX, "operation "))
    ]
    for operation in scene.lead.operations if scene.lead else ():
        if operation.ended_at is None or operation.ended_at > since:
            share = operation.change.canary_share if isinstance(operation.change, Reload) else None
            text = f"operation {operation.id}: {operation.summary}" + (f", canary at {share:.0%}" if share else "")
            changes.append(Event(0, operation.started_at, operation.change.model, text, operation.actor))
    near = {finding.subject, finding.scope, *finding.workers, *(scene.node_of.get(each) for each in finding.workers)}
    chosen = sorted(changes, key=lambda event: (event.subject in near or not event.id, event.at))[-_MOST_CHANGES:]
    return [replace(event, text=_clipped(event.text)) for event in sorted(chosen, key=lambda event: event.at)]


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_LINE else text[: _LONGEST_LINE - 1] + "…"
