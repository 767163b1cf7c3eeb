"""What gateways know of the cache: why each request went where it did, what it missed, and which prefixes are hot."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_core.cache_report import TierName

MAX_ROUTE_RECORDS = 4096  # at each gateway
MAX_HOT_PREFIXES = 10  # in a gateway's report


class Reason(StrEnum):
    """What decided between the worker that computed a prompt and the next best."""

    ONLY = "only"  # no other could take it
    CACHE = "cache"  # it held more of the prompt, or in a faster tier
    SESSION = "session"  # `x-session-affinity` prefers it
    LOAD = "load"  # it had less in flight
    SPREAD = "spread"  # they were equal, and it was its turn
    TURN = "turn"  # round-robin


class Misses(Struct, omit_defaults=True):
    """Prompt tokens that were computed, by cause."""

    new: int = 0  # no worker had held them, as far back as the gateway remembers
    evicted: int = 0  # some worker had, and none did any longer
    routed_away: int = 0  # another worker held them, and they were not pulled from it
    unread: int = 0  # the worker's own tiers held them, but the read failed or was slower than computing

    def add(self, other: "Misses") -> None:
        self.new += other.new
        self.evicted += other.evicted
        self.routed_away += other.routed_away
        self.unread += other.unread


class Bid(Struct, frozen=True):
    """What a prompt would cost on one worker, in tokens of computing."""

    worker: str
    cost: int
    load: int  # the part of `cost` that is work already in flight there
    device_tokens: int = 0  # of the prompt, by where that worker would get them
    host_tokens: int = 0
    disk_tokens: int = 0
    peer_tokens: int = 0
    peer: str | None = None


class RouteRecord(Struct, frozen=True):
    """Made at a request's first token."""

    request_id: str  # as in the answer's `x-request-id`
    at: float  # Unix time
    model: str
    prompt_tokens: int
    cached_tokens: int
    misses: Misses
    reason: Reason
    chosen: Bid  # the worker that computed the prompt
    runner_up: Bid | None
    decode: str


class RoutesQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """The newest records, oldest first."""

    count: Annotated[int, Meta(ge=1, le=MAX_ROUTE_RECORDS)] = 20
    request_id: Annotated[str, Meta(max_length=128)] = ""  # "" for any


class HotPrefix(Struct, frozen=True):
    """No text: prompts are not the operator's to read."""

    id: str  # from the name of its last block, so gateways agree on it
    model: str
    tokens: int
    hits: int  # requests that reused all of it
    last_hit_at: float  # Unix time
    holders: dict[str, TierName]  # the fastest tier in which each worker has it; at most 8


class RoutingReport(Struct, frozen=True):
    """Counts run from the gateway's start."""

    policy: str = "cache"
    indexed_blocks: int = 0
    resyncs: int = 0  # after a gap in a worker's events
    reasons: dict[Reason, int] = {}
    misses: dict[str, Misses] = {}  # by the worker that computed the prompt
    hot_prefixes: list[HotPrefix] = []  # hottest first
