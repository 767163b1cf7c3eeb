"""What one rule sees in one look. It becomes an incident if it lasts, and nothing else explains it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_fleet.incident import IncidentKind, Remedy, Severity


class Key(NamedTuple):
    kind: IncidentKind
    scope: str


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: IncidentKind
    scope: str
    severity: Severity
    summary: str
    cause: str
    remedy: Remedy
    opens_after_s: float
    subject: str | None = None
    evidence: list[str] = field(default_factory=list)
    workers: list[str] = field(default_factory=list)

    @property
    def key(self) -> Key:
        return Key(self.kind, self.scope)
