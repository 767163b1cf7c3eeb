"""The async queue as operators see and steer it."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.operation import Actor

BATCHES_PATH = "/v1/read/queue/batches"
CHANGE_PATH = "/v1/queue/change"
LATE_AFTER_S = 300.0  # work that has waited longer opens an incident
MAX_THROTTLE = 1_000_000
QUEUE_TREND_STEP_S = 5
QUEUE_TREND_SAMPLES = 60

BatchId = Annotated[str, Meta(max_length=128)]


class BatchState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    CANCELLED = "cancelled"


class BatchSummary(Struct, frozen=True):
    id: str
    model: str
    tenant: str
    state: BatchState
    created_at: float  # Unix time
    ended_at: float | None
    items: int
    succeeded: int
    failed: int
    running: int


class BatchesQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """The unfinished ones, oldest first, and then the latest of the rest."""

    count: Annotated[int, Meta(ge=1, le=1000)] = 50
    id: BatchId = ""


class Backlog(Struct, frozen=True):
    """Unfinished work."""

    batches: int = 0
    waiting: int = 0  # items
    running: int = 0
    oldest_wait_s: float | None = None
    done_per_s: float = 0.0


class Lane(Struct, frozen=True):
    """One tenant's work for one model. A model's lanes get equal shares of its workers."""

    model: str
    tenant: str
    backlog: Backlog
    oldest_batch: str


class QueueSettings(Struct, frozen=True):
    paused_by: str | None = None
    throttle: int | None = None  # the most items that may run at once, in the whole fleet


class QueueStatus(Struct, frozen=True, omit_defaults=True):
    settings: QueueSettings = QueueSettings()
    total: Backlog = Backlog()
    models: dict[str, Backlog] = {}  # those that have work
    lanes: list[Lane] = []  # those that have waited longest
    succeeded: int = 0  # items, since the store was made
    failed: int = 0
    used_bytes: int = 0
    max_bytes: int = 0
    full: bool = False  # so that no item starts
    full_tenants: list[str] = []  # so that none of theirs starts
    unsent_events: int = 0
    unbilled_items: int = 0
    troubles: list[str] = []
    waiting_trend: list[int] = []  # a sample every `QUEUE_TREND_STEP_S`, oldest first
    rate_trend: list[float] = []


class QueueReport(Struct, frozen=True, omit_defaults=True):
    """A gateway's part."""

    held: int = 0  # items in its hands
    room: dict[str, int] = {}  # how many its workers could hold, by model
    error: str | None = None  # why it cannot take work from the lead


class QueueVerb(StrEnum):
    PAUSE = "pause"
    RESUME = "resume"
    THROTTLE = "throttle"
    CANCEL = "cancel"


class QueueChange(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    verb: QueueVerb
    throttle: Annotated[int, Meta(ge=1, le=MAX_THROTTLE)] | None = None  # None lifts it
    batch: BatchId = ""  # to cancel
    actor: Actor = ""
