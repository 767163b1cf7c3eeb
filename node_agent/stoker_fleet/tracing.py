"""Where each request's time went, as its gateway saw it. No text of a prompt or an answer is here."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

from stoker_fleet.histogram import Histogram
from stoker_fleet.routes import RouteRecord

WINDOW_S = 60  # of a `TraceReport`
MAX_FOUND = 1000  # requests in one answer
SHORT_ID_CHARS = 8  # of the start of a key, which is enough to find its request
ANY = "*"  # in place of a worker, in a total of paths

# A gateway's routes for its own agent.
GATEWAY_REQUESTS_PATH = "/stoker/v1/requests"
GATEWAY_CANCEL_PATH = "/stoker/v1/cancel"
GATEWAY_TRANSFERS_PATH = "/stoker/v1/transfers"
GATEWAY_TRIAL_PATH = "/stoker/v1/trial"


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
    INVALID = "invalid"  # the client's mistake


class Span(Struct, frozen=True, omit_defaults=True):
    phase: Phase
    worker: str | None
    start_s: float  # from the request's arrival
    end_s: float | None  # None while it lasts
    note: str | None = None
    sender: str | None = None  # of a transfer; `worker` receives
    moved_bytes: int | None = None  # once a transfer has ended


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
    key: str = ""  # the gateway's own name for it; a client may choose `id`, so that need not be unique
    tenant: str = ""
    longest_wait_s: float = 0.0  # for any one token, the first included; it is what makes a request slow

    def seconds_in(self, phase: Phase) -> float | None:
        """None if it never reached that phase."""
        lengths = [self.end_of(span) - span.start_s for span in self.spans if span.phase is phase]
        return sum(lengths) if lengths else None

    def end_of(self, span: Span) -> float:
        return self.elapsed_s if span.end_s is None else span.end_s


class Selection(StrEnum):
    LIVE = "live"
    SLOWEST = "slowest"
    RECENT = "recent"


class RequestsQuery(Struct, frozen=True, forbid_unknown_fields=True):
    which: Selection = Selection.LIVE
    count: Annotated[int, Meta(ge=1, le=MAX_FOUND)] = 200
    request_id: Annotated[str, Meta(max_length=128)] = ""  # an `id` or the start of a `key`; `which` is then ignored


def selected(records: Iterable[RequestRecord], query: RequestsQuery) -> list[RequestRecord]:
    """In the order in which they are shown: the oldest of the live, the slowest, or the newest first."""
    if query.request_id or query.which is Selection.RECENT:
        return sorted(records, key=lambda record: -record.arrived_at)[: query.count]
    if query.which is Selection.LIVE:
        return sorted(records, key=lambda record: record.arrived_at)[: query.count]
    return sorted(records, key=lambda record: -record.longest_wait_s)[: query.count]


class RequestCancel(Struct, frozen=True, forbid_unknown_fields=True):
    key: Annotated[str, Meta(min_length=1, max_length=128)]
    actor: Annotated[str, Meta(max_length=256)] = ""


class TransferPath(Struct, frozen=True):
    """Hand-offs from one worker to another."""

    sender: str
    receiver: str
    count: int
    failed: int  # of `count`: the receiver computed the prompt again
    moved_bytes: int
    seconds: Histogram = field(default_factory=Histogram)  # of the pulls alone, failed ones too

    @classmethod
    def merged(cls, sender: str, receiver: str, paths: Sequence["TransferPath"]) -> "TransferPath":
        return cls(
            sender,
            receiver,
            sum(path.count for path in paths),
            sum(path.failed for path in paths),
            sum(path.moved_bytes for path in paths),
            Histogram.merged(path.seconds for path in paths),
        )


class TraceReport(Struct, frozen=True):
    """One gateway's last `WINDOW_S`."""

    slowest: list[RequestRecord] = []
    paths: list[TransferPath] = []  # of many, the slowest and an even sample of the rest
    computed_by_tenant: dict[str, int] = {}  # new tokens, whose KV the tiers then store; the largest few
    path_count: int = 0  # before sampling
    senders: list[TransferPath] = []  # the totals of the slowest few, to `ANY`, slowest first
    receivers: list[TransferPath] = []  # and from `ANY`
    all_pulls: TransferPath | None = None
