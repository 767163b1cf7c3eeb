"""Where each request's time went, as its gateway saw it. No text of a prompt or an answer is here."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from stoker_fleet.histogram import Histogram
from stoker_fleet.routes import RouteRecord

WINDOW_S = 60  # of a `TraceReport`


class Phase(StrEnum):
    QUEUE = "queue"
    PREFILL = "prefill"
    TRANSFER = "transfer"
    DECODE = "decode"


class Outcome(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    REJECTED = "rejected"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Span(Struct, frozen=True):
    phase: Phase
    worker: str | None
    start_s: float  # from the request's arrival
    end_s: float | None  # None while it lasts
    note: str | None = None


class RequestRecord(Struct, frozen=True):
    id: str  # as in the answer's `x-request-id`
    node: str  # its gateway's
    model: str
    arrived_at: float  # Unix time
    outcome: Outcome
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    ttft_s: float | None
    elapsed_s: float
    spans: list[Span]
    route: RouteRecord | None = None
    error: str | None = None


class Selection(StrEnum):
    LIVE = "live"
    SLOWEST = "slowest"
    RECENT = "recent"


class RequestsQuery(Struct, frozen=True, forbid_unknown_fields=True):
    which: Selection = Selection.LIVE
    count: Annotated[int, Meta(ge=1, le=1000)] = 200
    request_id: Annotated[str, Meta(max_length=128)] = ""  # "" for any


class TransferPath(Struct, frozen=True):
    """Hand-offs from one worker to another."""

    sender: str
    receiver: str
    count: int
    failed: int  # of `count`: the receiver computed the prompt again
    moved_bytes: int
    seconds: Histogram = field(default_factory=Histogram)  # of the pulls alone


class TraceReport(Struct, frozen=True):
    """One gateway's last `WINDOW_S`."""

    slowest: list[RequestRecord] = []
    paths: list[TransferPath] = []
    computed_by_tenant: dict[str, int] = {}  # new tokens, whose KV the tiers then store; the largest few
