"""All that happened to a fleet, in one order."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

LAST_TIME = 2.0**33  # in the year 2242, so that any time that is read can be printed
Time = Annotated[float, Meta(ge=0, le=LAST_TIME)]  # Unix time


class EntryKind(StrEnum):
    ALERT = "alert"
    RESOLVED = "resolved"  # an alert's end
    ACTION = "action"  # by a person, the autopilot or an agent
    CONFIG = "config"
    EVENT = "event"
    GAP = "gap"  # nothing was recorded


class TimelineEntry(Struct, frozen=True):
    at: Time
    kind: EntryKind
    subject: str  # "" for the whole fleet
    text: str
    actor: str | None = None
    node: str | None = None  # whose journal it is from
    incident: str | None = None  # its id
    until: Time | None = None  # the end of a gap
    key: str = ""  # the same from whichever agent recorded it


class RecorderStatus(Struct, frozen=True):
    first_at: float | None = None  # Unix time of the oldest moment that can be replayed
    error: str | None = None  # why nothing is being recorded
