"""What can be asked of a recording, wherever it lies, and what it answers."""

from abc import ABC, abstractmethod
from typing import Annotated

from msgspec import Meta, Raw, Struct

from stoker_fleet.control import READ_PREFIX
from stoker_fleet.timeline import LAST_TIME, Time, TimelineEntry

MOMENT_PATH = f"{READ_PREFIX}history/moment"
TIMELINE_PATH = f"{READ_PREFIX}history/timeline"
TRAFFIC_PATH = f"{READ_PREFIX}history/traffic"

MAX_ENTRIES = 20_000  # in one answer
MAX_TRAFFIC_ROWS = 5000  # in one answer
LONGEST_ROW_S = 60  # of traffic; no row crosses a multiple of it
SAME_MOMENT_S = 1.2  # agents record at the same times, to within this


class Seek(Struct, frozen=True):
    at: Time
    forward: bool = True  # between two frames, take the later
    for_export: bool = False  # the frame alone, without secrets


class Stretch(Struct, frozen=True):
    since: Time = 0.0
    until: Time = LAST_TIME
    incident: Annotated[str, Meta(max_length=128)] | None = None  # only its entries
    gaps_only: bool = False  # other entries may be left out


class TrafficRow(Struct, frozen=True, array_like=True):
    """One gateway's traffic, summed over `span_s` from `second`."""

    second: Annotated[int, Meta(ge=0, le=int(LAST_TIME))]
    node: str
    span_s: Annotated[int, Meta(ge=1, le=LONGEST_ROW_S)]
    requests: Annotated[int, Meta(ge=0, le=2**53)]  # that ended, in any way
    sample: Raw  # a `TrafficSample`


class Moment(Struct, frozen=True):
    """Frames stay packed as they were stored, so that a seek costs an agent next to nothing."""

    first_at: float | None = None  # of the whole recording
    last_at: float | None = None
    at: float | None = None  # of `frame`; None in a gap
    gap: tuple[float | None, float | None] = (None, None)  # the frames at its ends
    frame: bytes = b""
    caches: list[tuple[float, bytes]] = []  # of this frame and of some before it, oldest first
    traffic: list[TrafficRow] = []
    journal: list[TimelineEntry] = []  # the last of it


class Chronicle(Struct, frozen=True):
    entries: list[TimelineEntry] = []  # oldest first
    runs: list[tuple[float, float]] = []  # the first and last frame of each unbroken recording, oldest first
    cut_short: bool = False  # older entries were left out


class Archive(ABC):
    """A fleet's past. Every call raises `StokerError` if it cannot be read."""

    @abstractmethod
    async def moment(self, seek: Seek) -> Moment: ...

    @abstractmethod
    async def entries(self, stretch: Stretch) -> list[TimelineEntry]:
        """Oldest first, gaps included."""

    @abstractmethod
    async def traffic(self, stretch: Stretch) -> list[TrafficRow]:
        """No request is in two rows."""

    async def timeline(self, since: float, until: float) -> list[TimelineEntry]:
        return await self.entries(Stretch(possible(since), possible(until)))

    def secrets(self) -> list[str]:
        """Those that this host can read."""
        return []


def possible(at: float) -> float:
    return min(max(at, 0.0), LAST_TIME)
