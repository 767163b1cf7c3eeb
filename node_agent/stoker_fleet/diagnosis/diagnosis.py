"""Runs the rules over each view, and decides when an incident opens and when it closes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stoker_fleet.diagnosis import report
from stoker_fleet.diagnosis.cache import full_disks, hit_rate_collapse
from stoker_fleet.diagnosis.canary import bad_canaries
from stoker_fleet.diagnosis.finding import Finding, Key
from stoker_fleet.diagnosis.gpus import gpu_faults
from stoker_fleet.diagnosis.grouping import MANY, causes_first, explains, fold
from stoker_fleet.diagnosis.kv import kv_pressure, leaked_leases
from stoker_fleet.diagnosis.memory import Memory
from stoker_fleet.diagnosis.processes import crash_loops, gateways_down, lost_nodes, stalled_workers
from stoker_fleet.diagnosis.queue import queue_backlogs
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.diagnosis.servers import full_servers, long_queues, missed_targets, servers_down, stalled_servers
from stoker_fleet.diagnosis.shift import traffic_shifts
from stoker_fleet.diagnosis.transfers import slow_transfers
from stoker_fleet.incident import Incident
from stoker_fleet.incident import IncidentKind as Kind
from stoker_fleet.state import SERVING_STATES
from stoker_fleet.view import FleetView

MAX_OPEN = 64
REWORD_S = 5.0  # figures change at every look, and each new wording goes to every reader of the status
_LONGEST_GAP_S = 15.0  # between looks; after more, or a clock set back, nothing is known to have lasted
_WAIT_FOR_CAUSE_S = 10.0
_RELAPSE_S = 900.0
_MOST_DOUBLINGS = 6


@dataclass(frozen=True)
class Rule:
    kind: Kind
    find: Callable[[Scene], Iterable[Finding]]
    closes_after_s: float
    needs_traffic: bool = False


def _either(*finds: Callable[[Scene], Iterable[Finding]]) -> Callable[[Scene], Iterable[Finding]]:
    """For a kind that our own workers and external ones show in different ways."""
    return lambda scene: [finding for find in finds for finding in find(scene)]


RULES = sorted(
    (
        Rule(Kind.LOST_NODE, lost_nodes, 5.0),
        Rule(Kind.GPU_FAULT, gpu_faults, 5.0),
        Rule(Kind.GATEWAY_DOWN, gateways_down, 10.0),
        Rule(Kind.BAD_CANARY, bad_canaries, 5.0),
        Rule(Kind.LEAKED_LEASES, leaked_leases, 5.0),
        Rule(Kind.FULL_DISK, full_disks, 10.0),
        Rule(Kind.CRASH_LOOP, crash_loops, 5.0),
        Rule(Kind.STALLED_WORKER, _either(stalled_workers, stalled_servers), 5.0),
        Rule(Kind.SERVER_DOWN, servers_down, 5.0),
        Rule(Kind.LONG_QUEUE, long_queues, 30.0),
        Rule(Kind.MISSED_TARGET, missed_targets, 30.0, needs_traffic=True),
        Rule(Kind.SLOW_TRANSFER, slow_transfers, 5.0, needs_traffic=True),
        Rule(Kind.TRAFFIC_SHIFT, traffic_shifts, 15.0, needs_traffic=True),
        Rule(Kind.KV_PRESSURE, _either(kv_pressure, full_servers), 30.0, needs_traffic=True),
        Rule(Kind.HIT_RATE_COLLAPSE, hit_rate_collapse, 30.0, needs_traffic=True),
        Rule(Kind.QUEUE_BACKLOG, queue_backlogs, 30.0),
    ),
    key=lambda rule: causes_first(rule.kind),
)
_RULE_OF = {rule.kind: rule for rule in RULES}


class Diagnosis:
    """It keeps no incident: each look is given the open ones, with whatever people have added to them."""

    def __init__(self, reporter: str, new_id: Callable[[], str]) -> None:
        self.memory = Memory()
        self._reporter, self._new_id = reporter, new_id
        self._looked_at: float | None = None
        self._seen_since: dict[Key, float] = {}
        self._absent_since: dict[Key, float] = {}
        self._worded_at: dict[Key, float] = {}
        self._closings: dict[Key, tuple[float, int]] = {}  # the last, and how many there have been in a row

    def look(self, view: FleetView, open_incidents: Iterable[Incident]) -> list[Incident]:
        """Those that have opened, changed or closed."""
        if self._looked_at is not None and not 0 <= view.at - self._looked_at <= _LONGEST_GAP_S:
            self._seen_since, self._absent_since, self._worded_at = {}, {}, {}
        self._looked_at = view.at
        self._closings = {key: last for key, last in self._closings.items() if view.at - last[0] < _RELAPSE_S}
        self.memory.absorb(view)
        known = {Key(each.kind, each.scope): each for each in open_incidents if each.kind in _RULE_OF}
        scene = Scene(view, self.memory, known)
        roots, symptoms, joins = self._group(scene, known)
        current = dict(known)
        for key, finding in roots.items():
            if key in known or len(current) < MAX_OPEN:
                current[key] = self._worded(scene, known.get(key), finding, symptoms.get(key, []))
        for key in known.keys() - roots.keys():
            # A stalled worker whose node is then lost, or that crashes on its restart, has no finding of its own.
            cause = joins.get(key) or next(
                (at for at, root in roots.items() if explains(scene, root, known[key])), None
            )
            current[key] = self._unseen(scene, known[key], current.get(cause) if cause else None)
        return [incident for key, incident in current.items() if incident != known.get(key)]

    def _group(
        self, scene: Scene, known: dict[Key, Incident]
    ) -> tuple[dict[Key, Finding], dict[Key, list[Finding]], dict[Key, Key]]:
        """The findings that are incidents; the symptoms of each; and where every other finding has gone."""
        found = {rule.kind: list(rule.find(scene)) for rule in RULES}
        every = [finding for findings in found.values() for finding in findings]
        self._seen_since = {each.key: self._seen_since.get(each.key, scene.now) for each in every}
        roots: dict[Key, Finding] = {}
        symptoms: dict[Key, list[Finding]] = {}
        joins: dict[Key, Key] = {}
        pending: list[Finding] = []
        for kind, findings in found.items():
            due = []
            for finding in findings:
                is_open = finding.key in known or Key(kind, MANY) in known
                overdue_s = scene.now - self._seen_since[finding.key] - finding.opens_after_s
                # An incident that is on its way out still explains what lingers after it.
                causes: list[Finding | Incident] = [*roots.values(), *(() if is_open else known.values())]
                if cause := next((each for each in causes if explains(scene, each, finding)), None):
                    joins[finding.key] = Key(cause.kind, cause.scope)
                    symptoms.setdefault(joins[finding.key], []).append(finding)
                elif finding.key in known or (overdue_s >= 0 and not _awaits(scene, finding, overdue_s, pending)):
                    due.append(finding)
                else:
                    pending.append(finding)
            for folded in fold(scene, kind, due):
                roots[folded.key] = folded
                if folded.scope == MANY:
                    joins |= {each.key: folded.key for each in due}
        return roots, symptoms, joins

    def _worded(self, scene: Scene, incident: Incident | None, finding: Finding, symptoms: list[Finding]) -> Incident:
        key = finding.key
        self._absent_since.pop(key, None)
        if incident is None:
            worded = report.opened(scene, finding, symptoms, self._new_id(), self._reporter)
        else:
            worded = report.updated(scene, incident, finding, symptoms)
            if _gist(worded) == _gist(incident) and scene.now - self._worded_at.get(key, 0.0) < REWORD_S:
                return incident
        self._worded_at[key] = scene.now
        return worded

    def _unseen(self, scene: Scene, incident: Incident, cause: Incident | None) -> Incident:
        key = Key(incident.kind, incident.scope)
        if cause:
            return self._closed(scene, replace(incident, joined=cause.id))
        about_to_return = incident.scope == MANY and any(each.kind is incident.kind for each in self._seen_since)
        if about_to_return or any(_blind_spots(scene, incident)):
            self._absent_since.pop(key, None)
            return incident
        # Each relapse doubles the wait, so that what comes and goes is soon one long incident.
        relapses = self._closings.get(key, (0.0, 0))[1]
        wait_s = _RULE_OF[incident.kind].closes_after_s * 2 ** min(relapses, _MOST_DOUBLINGS)
        if scene.now - self._absent_since.setdefault(key, scene.now) < wait_s:
            return incident
        return self._closed(scene, incident)

    def _closed(self, scene: Scene, incident: Incident) -> Incident:
        key = Key(incident.kind, incident.scope)
        self._absent_since.pop(key, None)
        self._worded_at.pop(key, None)
        self._closings[key] = scene.now, self._closings.get(key, (0.0, 0))[1] + 1
        return replace(incident, closed_at=max(scene.now, incident.opened_at))


def _awaits(scene: Scene, finding: Finding, overdue_s: float, pending: Sequence[Finding]) -> bool:
    """A symptom may be seen a moment before its cause is sure."""
    return overdue_s < _WAIT_FOR_CAUSE_S and any(explains(scene, cause, finding) for cause in pending)


def _gist(incident: Incident) -> object:
    return incident.severity, incident.subject, incident.remedy, incident.workers, len(incident.evidence)


def _blind_spots(scene: Scene, incident: Incident) -> Iterator[str]:
    """What would have to be heard from, or be back, before the incident can be called over."""
    nodes = {scene.node_of[each] for each in (incident.subject, *incident.workers) if each in scene.node_of}
    if _RULE_OF[incident.kind].needs_traffic:
        gateways = [node for node in scene.view.nodes if node.status and node.status.gateway]
        nodes |= {node.id for node in gateways}
        yield from (
            node.id for node in gateways if node.status and node.status.gateway and not node.status.gateway.report
        )
    if incident.kind in (Kind.BAD_CANARY, Kind.QUEUE_BACKLOG) and scene.view.lead_id:
        nodes.add(scene.view.lead_id)
    yield from nodes - scene.nodes.keys() - scene.leaving
    if incident.kind in (Kind.STALLED_WORKER, Kind.CRASH_LOOP, Kind.FULL_DISK, Kind.SERVER_DOWN):
        workers = (scene.workers[each] for each in incident.workers if each in scene.workers)
        yield from (worker.id for worker in workers if worker.state not in SERVING_STATES and not worker.retiring)
