"""A request's demand, and what each worker has in flight."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_core.protocol import Availability, Offer, Role
from stoker_gateway.routing.flood import Pace
from stoker_gateway.routing.headroom import Pressure, background_slots
from stoker_gateway.routing.index import PromptKeys, WorkerIndex
from stoker_gateway.routing.turnover import Turnover

_SHORT_PROMPT_STEPS = 2  # workers let these pass long prompts, so a backlog is no reason to hold them
RAMP_S = 10.0
_FIRST_RAMP_SHARE = 0.1
# Most answers end far short of `max_tokens`, so only this much is set aside. Preemption covers the rest.
RESERVED_OUTPUT_TOKENS = 256


class Place(NamedTuple):
    """What a worker's agent says of it."""

    zone: str = ""
    reserved_for: str = ""


@dataclass
class BackgroundCounts:
    """As in `WorkerLoad`. They lie apart, so that queued work takes no room from other requests."""

    prefill_tokens: int = 0
    backlog_tokens: int = 0
    decode_tokens: int = 0
    kv_tokens: int = 0
    requests: int = 0


@dataclass(eq=False)
class WorkerLoad:
    """What this gateway has in flight on one worker, for as long as one connection to it lasts."""

    offer: Offer
    prefill_tokens: int = 0  # what is not cached of prompts that have not given their first token
    backlog_tokens: int = 0  # the long ones among them
    decode_tokens: int = 0  # the context of each stream, growing with it
    kv_tokens: int = 0  # set aside for both, and for leases
    requests: int = 0
    returned_s: float | None = None  # when it came back from a restart, a stall or a cordon
    last_turn: int = 0  # the number of the last request that it was given
    index: WorkerIndex = field(default_factory=WorkerIndex)
    prompts: list[PromptKeys] = field(default_factory=list)  # that have not given their first token
    background: BackgroundCounts = field(default_factory=BackgroundCounts)
    pressure: Pressure = field(default_factory=Pressure)
    pace: Pace = field(default_factory=Pace)
    turnover: Turnover = field(default_factory=Turnover)  # measured only of an external worker
    zone: str = ""
    reserved_for: str = ""  # a tenant

    def takes(self, tenant: str) -> bool:
        return not self.reserved_for or self.reserved_for == tenant

    @property
    def background_slots(self) -> int:
        return background_slots(self.offer.max_running, self.requests, self.pressure) if self.open else 0

    @property
    def id(self) -> str:
        return self.offer.worker_id

    @property
    def open(self) -> bool:
        return self.offer.availability is Availability.OPEN and not self.offer.stalled

    def share(self, now_s: float) -> float:
        """Of a full load. An empty worker would otherwise draw every request, each with a cold cache."""
        if self.returned_s is None:
            return 1.0
        return min(1.0, max(_FIRST_RAMP_SHARE, (now_s - self.returned_s) / RAMP_S))


@dataclass(frozen=True)
class Demand:
    model: str
    version: str
    known_tokens: int
    output_tokens: int  # at most
    prompt: PromptKeys = field(default_factory=PromptKeys)
    session: bytes | None = None  # requests that share one prefer the same worker
    avoid: frozenset[WorkerLoad] = field(default_factory=frozenset)
    resumed: bool = False  # it has begun, so neither load nor a cordon may turn it away
    admitted: bool = False  # a retry, or a further choice, of a request that was let in. It still needs room
    one_worker: bool = False
    answering: bool = False  # the client has tokens, so the request must stay on its version
    background: bool = False
    waits: bool = True  # for room
    own_only: bool = False  # it may not overflow from its tenant's reserved workers
    in_flood: bool = False  # others are sure to follow, so no worker needs a backlog to stay busy

    @property
    def tenant(self) -> str:
        return self.prompt.tenant

    @property
    def is_new(self) -> bool:
        """Only these make a flood, and only these are turned away by one or by a full line."""
        return not (self.resumed or self.admitted or self.background)

    @property
    def reserved_tokens(self) -> int:
        return self.known_tokens + min(self.output_tokens, RESERVED_OUTPUT_TOKENS)


def is_short(worker: WorkerLoad, prompt_tokens: int) -> bool:
    return prompt_tokens <= _SHORT_PROMPT_STEPS * worker.offer.step_tokens


def wants_to_leave(worker: WorkerLoad) -> bool:
    """Of a stream: its worker is being drained, or now takes the large steps of the prefill pool."""
    return worker.offer.availability.sheds_streams or worker.offer.role is Role.PREFILL
