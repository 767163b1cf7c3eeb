"""The incidents that one agent keeps: what people have added to each, and who has been told."""

import hashlib
import logging
import secrets
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from stoker_agent.host.machine import Journal
from stoker_agent.incidents.archive import Archive, Case
from stoker_core.errors import StokerError
from stoker_fleet.diagnosis.words import duration
from stoker_fleet.event import by
from stoker_fleet.incident import (
    MAX_NOTES,
    TRIAGE_PREFIX,
    Incident,
    IncidentKind,
    IncidentsQuery,
    Note,
    Severity,
    Triage,
    TriageVerb,
    was_open_in,
)

log = logging.getLogger(__name__)

MAX_KEPT = 1000
_CLOSED_IN_STATUS = 3
_MOST_SILENCES = 64  # of closed incidents, that another lead would take over
_JUST_CLOSED_S = 30.0  # for this long, every closed one stays in the status, so that no reader misses its end
_SAVE_EVERY_S = 30.0  # of mere rewordings, and of tries on a disk that has failed
_RESEND_END_S = 86_400.0
_ID_LETTERS, _ID_LENGTH = "abcdefghjkmnpqrstuvwxyz23456789", 6

Page = Callable[[Incident, Callable[[], None]], None]


class Casebook:
    def __init__(self, archive: Archive, page: Page, journal: Journal, now: float) -> None:
        self._archive, self._page, self._journal = archive, page, journal
        self._cases = {case.incident.id: case for case in archive.load()}  # oldest first
        self._open = {incident_id for incident_id, case in self._cases.items() if case.incident.closed_at is None}
        self._sent = {id: case.paged_as for id, case in self._cases.items() if case.paged_as}  # delivered or not yet
        self._unsaved: set[str] = set()
        self._forgotten: list[str] = []
        self._saved_at = now
        self._closed = sorted(self._cases.keys() - self._open, key=lambda id: self._cases[id].incident.closed_at or 0)
        for case in self._cases.values():
            if case.paged_as and not case.end_paged and now - (case.incident.closed_at or 0) < _RESEND_END_S:
                self._page(case.incident, partial(self._delivered, case, case.incident))

    def new_id(self) -> str:
        """Random, so that agents need not agree, and a lost archive repeats none."""
        while (incident_id := "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))) in self._cases:
            pass
        return incident_id

    @property
    def open_incidents(self) -> list[Incident]:
        return [self._cases[incident_id].incident for incident_id in sorted(self._open)]

    def for_status(self, now: float) -> list[Incident]:
        closed = [self._cases[incident_id].incident for incident_id in self._closed[-64:]]
        last_few = closed[-_CLOSED_IN_STATUS:]
        shown = [each for each in closed if each in last_few or now - (each.closed_at or 0) < _JUST_CLOSED_S]
        return [*self.open_incidents, *shown]

    def find(self, query: IncidentsQuery) -> list[Incident]:
        found = (case.incident for case in reversed(self._cases.values()) if was_open_in(case.incident, query))
        return list(found)[: query.count]

    def lasting(self, now: float) -> list[Case]:
        """What another lead would need: the open ones, and the last of those whose silence is still in force."""
        silencing = [case for id in self._closed if (case := self._cases[id]).silence_ends > now]
        return [*(self._cases[incident_id] for incident_id in sorted(self._open)), *silencing[-_MOST_SILENCES:]]

    def revision(self, now: float) -> str:
        """Of `lasting`. A rewording leaves it alone, so that copies are seldom taken."""
        gist = [(c.incident.id, c.incident.closed_at, c.paged_as, c.triaged_at) for c in self.lasting(now)]
        return hashlib.sha256(repr(gist).encode()).hexdigest()[:16]

    def give_up(self, cases: list[Case]) -> None:
        """To another lead, which will page their ends."""
        for incident_id in (case.incident.id for case in cases if case.incident.id in self._open):
            self._open.remove(incident_id)
            self._forget(incident_id)
        self.save()

    def adopt(self, case: Case, keeper: str, now: float) -> None:
        """One of an earlier lead's. Several agents may offer it, and this lead may have found the trouble anew."""
        offered = replace(case.incident, reported_by=keeper)
        heir = self._cases.get(offered.id)
        if heir is None:
            twin = next((each for each in self._like(offered) if each.incident.closed_at is None), None)
            self._cases[offered.id] = case
            self._change(offered)
            if offered.closed_at is not None:
                self._closed.append(offered.id)
            else:
                self._open.add(offered.id)
                self._sent |= {offered.id: case.paged_as} if case.paged_as else {}
                if heir := twin:
                    self._take(replace(offered, closed_at=max(now, offered.opened_at), joined=twin.incident.id), now)
        if heir and case.triaged_at > heir.triaged_at:
            heir.triaged_at, heir.silence_ends, own = case.triaged_at, case.silence_ends, heir.incident
            notes = sorted({*own.notes, *offered.notes}, key=lambda note: note.at)[-MAX_NOTES:]
            holder = offered.acknowledged_by or own.acknowledged_by
            self._change(replace(own, acknowledged_by=holder, silenced_until=offered.silenced_until, notes=notes))
        self.save()

    def record(self, changed: list[Incident], now: float) -> None:
        """After every look, even one that changed nothing: silences end, and saves are tried again."""
        urgent = False
        for incident in changed:
            urgent |= incident.id not in self._cases or incident.closed_at is not None
            self._take(incident, now)
        for incident in self.open_incidents:
            if incident.silenced_until is not None and incident.silenced_until <= now:
                self._change(replace(incident, silenced_until=None))
        self._forget_the_oldest()
        if urgent or not 0 <= now - self._saved_at < _SAVE_EVERY_S:
            self._saved_at = now
            self.save()
        for incident in self.open_incidents:
            if incident.silenced_until is None and self._sent.get(incident.id) is not incident.severity:
                self._sent[incident.id] = incident.severity
                self._page(incident, partial(self._delivered, self._cases[incident.id], incident))

    def triage(self, triage: Triage, now: float) -> None:
        if (case := self._cases.get(triage.incident_id)) is None:
            raise StokerError(f"there is no incident {triage.incident_id!r}")
        incident, actor = case.incident, triage.actor or "someone"
        if triage.verb is TriageVerb.NOTE:
            if not triage.text.strip():
                raise StokerError("a note needs some text")
            if len(incident.notes) >= MAX_NOTES:
                raise StokerError(f"incident {incident.id} already has {MAX_NOTES} notes, which is the most")
            self._change(replace(incident, notes=[*incident.notes, Note(now, actor, triage.text)]))
            what = f"noted{by(actor)}: {triage.text}"
        elif triage.verb is TriageVerb.ACKNOWLEDGE:
            self._change(replace(incident, acknowledged_by=actor))
            what = f"acknowledged{by(actor)}"
        else:
            self._silence(incident, now + triage.silence_s if triage.silence_s else None, now)
            what = (f"silenced for {duration(triage.silence_s)}" if triage.silence_s else "unsilenced") + by(actor)
        case.triaged_at = now
        self._journal(incident.subject or "fleet", f"{TRIAGE_PREFIX}{incident.id} {what}", actor)
        self.save()

    def save(self) -> None:
        if self._unsaved or self._forgotten:
            if self._archive.save([self._cases[each] for each in self._unsaved], self._forgotten):
                self._unsaved, self._forgotten = set(), []
            else:  # the file may have been replaced by an empty one
                self._unsaved = set(self._cases)

    def _take(self, incident: Incident, now: float) -> None:
        if incident.id not in self._cases:
            as_bad = (case for case in self._like(incident) if not _has_worsened(case.incident, incident))
            ends = max((case.silence_ends for case in as_bad), default=0.0)
            incident = replace(incident, silenced_until=ends if ends > now else None)
            self._cases[incident.id] = Case(incident, silence_ends=ends)
            self._open.add(incident.id)
            log.warning("incident %s opened: %s", incident.id, incident.summary)
        elif incident.closed_at is None and _has_worsened(self._cases[incident.id].incident, incident):
            self._cases[incident.id].silence_ends, incident = 0.0, replace(incident, silenced_until=None)
            self._sent.pop(incident.id, None)  # so that it is paged again
        self._change(incident)
        if incident.closed_at is not None and incident.id in self._open:
            self._open.remove(incident.id)
            self._closed.append(incident.id)
            log.info("incident %s closed", incident.id)
            if incident.id in self._sent:  # silenced or not: a pager that has been told would ring on
                self._page(incident, partial(self._delivered, self._cases[incident.id], incident))

    def _change(self, incident: Incident) -> None:
        self._cases[incident.id].incident = incident
        self._unsaved.add(incident.id)

    def _like(self, incident: Incident) -> list[Case]:
        key = incident.kind, incident.scope
        return [case for case in self._cases.values() if (case.incident.kind, case.incident.scope) == key]

    def _silence(self, incident: Incident, until: float | None, now: float) -> None:
        for case in self._like(incident):
            case.silence_ends, case.triaged_at = until or 0.0, now
            shows = case.incident.id == incident.id or case.incident.closed_at is None
            self._change(replace(case.incident, silenced_until=until) if shows else case.incident)

    def _delivered(self, case: Case, paged: Incident) -> None:
        case.paged_as, case.end_paged = paged.severity, case.end_paged or paged.closed_at is not None
        if paged.id in self._cases:
            self._unsaved.add(paged.id)
            self.save()

    def _forget_the_oldest(self) -> None:
        while len(self._cases) > MAX_KEPT and self._closed:
            self._forget(self._closed.pop(0))

    def _forget(self, incident_id: str) -> None:
        del self._cases[incident_id]
        self._sent.pop(incident_id, None)
        self._unsaved.discard(incident_id)
        self._forgotten = [*self._forgotten[-MAX_KEPT:], incident_id]


def _has_worsened(before: Incident, now: Incident) -> bool:
    """Beyond what someone has silenced, or been paged for. A node's GPU faults are all one incident."""
    another_gpu = now.kind is IncidentKind.GPU_FAULT and not set(now.workers) <= set(before.workers)
    return another_gpu or (before.severity, now.severity) == (Severity.WARNING, Severity.CRITICAL)
