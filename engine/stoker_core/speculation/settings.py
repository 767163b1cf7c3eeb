"""What an operator sets about speculation, and what a worker says of it."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

NGRAM: Final = "ngram"  # the proposer that needs no weights
AUTO: Final = "auto"
MAX_DRAFT_TOKENS = 15

DraftLength = Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)] | Literal["auto"]


class DraftOrder(Struct, frozen=True, forbid_unknown_fields=True):
    """The body of a worker's `PUT /v1/speculation`."""

    tokens: DraftLength


class SpeculationReport(Struct, frozen=True, omit_defaults=True):
    """Counts run from the worker's start. The last four figures follow the recent steps."""

    proposer: str  # "ngram", "draft model" or "eagle3"
    order: DraftLength
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    stream_steps: int = 0  # one for each stream in each step; it makes one token and those accepted
    drafted_by_position: tuple[int, ...] = ()  # drafts that were at least so long
    accepted_by_position: tuple[int, ...] = ()  # drafts that were accepted at least so far
    length: int = 0  # the most that a stream may draft at present
    tokens_per_step: float | None = None  # of one stream
    net_gain: float | None = None  # estimated tokens/s over those with no drafts; None until both kinds were timed
    off_reason: str | None = None  # why nothing is drafted at present
    failed: bool = False  # the proposer raised, and stays off until the worker is restarted

    @property
    def acceptance_by_position(self) -> list[float]:
        pairs = zip(self.accepted_by_position, self.drafted_by_position, strict=True)
        return [accepted / drafted for accepted, drafted in pairs]
