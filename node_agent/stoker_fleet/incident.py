"""What is wrong with a fleet, and what to do about it."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.action import Action
from stoker_fleet.cache_change import CacheChange
from stoker_fleet.event import Event
from stoker_fleet.operation import Actor, Change
from stoker_fleet.queue import QueueChange

MAX_NOTES = 20  # of one incident
TRIAGE_PREFIX = "incident "  # of the journal's lines about incidents, which change nothing
FIND_PATH = "/v1/read/incidents"
TRIAGE_PATH = "/v1/incidents/triage"
TEST_PAGE_PATH = "/v1/incidents/test-page"


class IncidentKind(StrEnum):
    TRAFFIC_SHIFT = "traffic_shift"
    STALLED_WORKER = "stalled_worker"
    CRASH_LOOP = "crash_loop"
    LOST_NODE = "lost_node"
    LEAD_DOWN = "lead_down"
    GATEWAY_DOWN = "gateway_down"
    KV_PRESSURE = "kv_pressure"
    LEAKED_LEASES = "leaked_leases"
    HIT_RATE_COLLAPSE = "hit_rate_collapse"
    FULL_DISK = "full_disk"
    SLOW_TRANSFER = "slow_transfer"
    BAD_CANARY = "bad_canary"
    GPU_FAULT = "gpu_fault"
    QUEUE_BACKLOG = "queue_backlog"
    SERVER_DOWN = "server_down"
    LONG_QUEUE = "long_queue"
    MISSED_TARGET = "missed_target"


class Severity(StrEnum):
    WARNING = "warning"
    CRITICAL = "critical"


class Remedy(Struct, frozen=True, omit_defaults=True):
    """At most one of the fixes is set; with none, it takes a person."""

    text: str
    command: str | None = None  # that does the same
    action: Action | None = None
    cache_change: CacheChange | None = None
    change: Change | None = None
    queue_change: QueueChange | None = None

    @property
    def has_fix(self) -> bool:
        return bool(self.action or self.cache_change or self.change or self.queue_change)


class Note(Struct, frozen=True):
    at: float  # Unix time
    actor: str
    text: str


class Incident(Struct, frozen=True):
    id: str  # short enough to type, and never used twice in a fleet
    kind: IncidentKind
    severity: Severity
    subject: str | None  # the worker or node at fault
    summary: str
    opened_at: float  # Unix time
    cause: str
    remedy: Remedy
    closed_at: float | None = None
    evidence: list[str] = []
    impact: str | None = None  # who is hurt, and what capacity is left
    workers: list[str] = []  # those affected
    changed_before: list[Event] = []  # oldest first
    acknowledged_by: str | None = None
    silenced_until: float | None = None  # Unix time
    notes: list[Note] = []
    reported_by: str = ""  # the node that keeps it
    scope: str = ""  # what tells it from others of its kind; `subject` may change while it is open
    joined: str | None = None  # the incident that it was closed in favour of


class TriageVerb(StrEnum):
    ACKNOWLEDGE = "acknowledge"
    SILENCE = "silence"
    NOTE = "note"


class Triage(Struct, frozen=True, forbid_unknown_fields=True):
    verb: TriageVerb
    incident_id: Annotated[str, Meta(max_length=128)]
    silence_s: Annotated[float, Meta(ge=0, le=7 * 86_400)] = 3600.0  # 0 ends a silence
    text: Annotated[str, Meta(max_length=2000)] = ""
    actor: Actor = ""


class IncidentsQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """Those that were open at some time in the range, newest first."""

    count: Annotated[int, Meta(ge=1, le=1000)] = 200
    since: float = 0.0  # Unix time
    until: float | None = None


def most_pressing_first(incident: Incident) -> tuple[bool, bool, bool, float]:
    """A sort key."""
    return (
        incident.closed_at is not None,
        incident.silenced_until is not None,
        incident.severity is not Severity.CRITICAL,
        -incident.opened_at,
    )


def was_open_in(incident: Incident, query: IncidentsQuery) -> bool:
    began_in_time = query.until is None or incident.opened_at <= query.until
    return began_in_time and (incident.closed_at is None or incident.closed_at >= query.since)
