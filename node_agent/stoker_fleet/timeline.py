"""All that happened to a fleet, in one order."""

from enum import StrEnum

from msgspec import Struct


class EntryKind(StrEnum):
    ALERT = "alert"
    ACTION = "action"  # by a person, the autopilot or an agent
    CONFIG = "config"
    EVENT = "event"
    GAP = "gap"  # nothing was recorded


class TimelineEntry(Struct, frozen=True):
    at: float  # Unix time
    kind: EntryKind
    subject: str
    text: str
    actor: str | None = None


class RecorderStatus(Struct, frozen=True):
    first_at: float | None = None  # Unix time of the oldest moment that can be replayed
    error: str | None = None  # why nothing is being recorded
