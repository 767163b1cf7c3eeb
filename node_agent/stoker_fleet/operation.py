"""Changes to a whole fleet: what can be asked of the lead, and the record that it keeps of each."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_core.protocol import Role
from stoker_core.report import Progress
from stoker_fleet.stored import Version

Actor = Annotated[str, Meta(max_length=200)]  # `user@host` as the client states it, or one of the two below
AUTOPILOT = "autopilot"
LEAD = "lead"

_Count = Annotated[int, Meta(ge=0, le=10_000)]
_Seconds = Annotated[float, Meta(ge=1, le=86_400)]
_Text = Annotated[str, Meta(min_length=1, max_length=4096)]


class _Change(Struct, frozen=True, forbid_unknown_fields=True, tag_field="kind", tag=str.lower):
    model: _Text

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()


class Rebalance(_Change, frozen=True):
    """Any other workers become mixed."""

    prefill: _Count
    decode: _Count


class Scale(_Change, frozen=True):
    workers: _Count
    role: Role | None = None  # of those added or retired; by default, the pools keep their proportions


class Reload(_Change, frozen=True):
    source: _Text
    canary_share: Annotated[float, Meta(gt=0, lt=1)] | None = None
    canary_s: _Seconds = 60.0
    swap: bool = False  # even where the new weights would fit beside the old
    drain_s: _Seconds = 300.0  # a swap that still has streams after this is called off


class Rollback(_Change, frozen=True):
    """During a rollout, this calls it off."""

    drain_s: _Seconds = 300.0
    away_from: _Text | None = None  # refuse if this version has been withdrawn since


class Move(_Change, frozen=True):
    """Give `model` a worker of another model."""

    worker: _Text
    drain_s: _Seconds = 300.0


Change = Rebalance | Scale | Reload | Rollback | Move


class Submission(Struct, frozen=True, forbid_unknown_fields=True):
    change: Change
    actor: Actor
    confirm: str | None = None  # the preview's `name_to_type`, if it has one


class Cancellation(Struct, frozen=True, forbid_unknown_fields=True):
    actor: Actor


class OperationState(StrEnum):
    RUNNING = "running"
    UNDOING = "undoing"  # after a failure or a cancellation
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class StepState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    SKIPPED = "skipped"


class Step(Struct):
    subject: str  # a node's or a worker's id, or a model's name
    text: str
    state: StepState = StepState.WAITING
    progress: Progress | None = None  # while it runs
    note: str | None = None  # why it failed or was skipped
    phases_s: dict[str, float] = {}  # how long each phase of `progress` took


class Probe(Struct, frozen=True):
    """A version's greedy answer to one fixed prompt. No client's text is in it."""

    text: str = ""
    ended: bool = False  # by itself, before the probe's length limit
    error: str | None = None


class CanarySide(Struct, frozen=True):
    """One version's traffic during a canary."""

    version: str
    completed: int
    failed: int
    ttft_p90_s: float | None
    inter_token_p90_s: float | None
    mean_output_tokens: float | None
    cut_short_share: float | None  # of completed answers, those that ran into their length limit
    answered: int = 0  # those that have given a token; a long answer may outlast the canary
    probe: Probe | None = None  # None until it has answered
    malformed_calls: int = 0  # completed answers with a tool call that did not parse

    @property
    def malformed_share(self) -> float | None:
        return self.malformed_calls / self.completed if self.completed else None


class Operation(Struct):
    id: int
    change: Change
    models: list[str]  # that no other operation may touch meanwhile
    actor: str
    summary: str
    started_at: float  # Unix time
    reason: str | None = None  # why the autopilot or the lead began it
    state: OperationState = OperationState.RUNNING
    ended_at: float | None = None
    cause: str | None = None  # of a failure or a cancellation
    cancelled_by: str | None = None
    steps: list[Step] = []
    canary: list[CanarySide] = []  # the old version, then the new
    canary_fault: str | None = None  # what speaks against the new version so far

    def skip_the_rest(self) -> None:
        for step in self.steps:
            if step.state in (StepState.WAITING, StepState.RUNNING):
                step.note = "called off" if step.state is StepState.RUNNING else step.note
                step.state, step.progress = StepState.SKIPPED, None

    def end(self, state: OperationState, now: float) -> None:
        self.skip_the_rest()
        self.state, self.ended_at = state, now


class AutopilotMode(StrEnum):
    OFF = "off"
    ADVISE = "advise"
    ACT = "act"


class AutopilotSwitch(Struct, frozen=True, forbid_unknown_fields=True):
    mode: AutopilotMode
    actor: Actor


class Advice(Struct, frozen=True):
    change: Rebalance | Scale
    reason: str


class ModelStatus(Struct, frozen=True):
    name: str
    current: Version | None  # None until a worker has loaded it
    previous: Version | None = None
    candidate: Version | None = None
    advice: Advice | None = None
    autopilot_note: str | None = None  # why the autopilot has no advice, when that is not simply that all is well


class LeadStatus(Struct, frozen=True):
    autopilot: AutopilotMode
    models: list[ModelStatus]
    operations: list[Operation]  # those under way and the last few, oldest first
    error: str | None = None  # why it runs no operations
