"""What the scheduler asks of the model in one step, and what comes back. Plain data, so that it can cross ranks."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from stoker_core.images import Image
from stoker_core.protocol import Logprobs, Sampling
from stoker_core.scheduling.cache import Blocks

AWAITED = -1  # as a token: the one that the slot's previous plan samples


class Joined(Struct):
    """A request takes over a slot. Sent once; later plans carry only what changed."""

    slot: int
    sampling: Sampling
    token_ids: list[int]
    prompt_length: int
    stop_token_ids: frozenset[int] = frozenset()
    request_id: str = ""


class Work(Struct, gc=False):
    """Compute `token_ids`, which stand at positions `start` and on. With a chunked cache, they are all of one chunk."""

    slot: int
    start: int
    token_ids: list[int]
    new_blocks: Blocks | None  # to append to the slot's block tables; a chunked group's begin at a chunk's start
    samples: bool  # False in the middle of a prompt
    images: tuple[Image, ...] = ()  # those with a token among `token_ids`
    drafted: int = 0  # of `token_ids`, at their end: guesses, each of which is sampled after too
    stays: bool = False  # no hand-off follows this step, so a drafter may put off its KV for a block that is not full

    @property
    def draft(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.drafted :]


Masks = dict[int, bytes]  # by `mask_key`: a bit for each token that may be drawn, lowest first, in whole 32-bit words


def mask_key(slot: int, guesses: int) -> int:
    """For the token after so many of a draft's. With none, it is the slot."""
    return slot + (guesses << 20)


class Guidance(Protocol):
    def masks(self, awaited_token: Callable[[int], int] | None = None) -> Masks:
        """Once for each plan, and in their order. It blocks. `awaited_token` gives what `AWAITED` is in a slot."""

    def fit(self, work: Work, draft: list[int], most_tokens: int) -> list[int]:
        """Before `masks`: as much of the draft as the row's grammar allows, and then what it forces. It blocks."""


class Drafting(Protocol):
    def fill(self, plan: "Plan") -> None:
        """Append drafts to the plan's streams. Once for each plan, in their order, before all else. It blocks."""


class Plan(Struct):
    joined: list[Joined]
    work: list[Work]
    trial_of: str | None = None  # the request that this step runs alone
    background_rows: int = 0  # at the end of `work`
    guidance: Guidance | None = None  # for rows with a grammar; it cannot cross ranks
    masks: Masks | None = None  # what it gave, for a sampler in another process
    drafting: Drafting | None = None  # nor can this cross ranks


class Sampled(Struct, gc=False):
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None


StepResult = dict[int, Sampled]  # by slot
