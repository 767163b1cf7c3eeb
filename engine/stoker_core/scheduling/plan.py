"""What the scheduler asks of the model in one step, and what comes back. Plain data, so that it can cross ranks."""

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
    images: tuple[Image, ...] = ()


class Work(Struct, gc=False):
    """Compute `token_ids`, which stand at positions `start` and on. With a chunked cache, they are all of one chunk."""

    slot: int
    start: int
    token_ids: list[int]
    new_blocks: Blocks | None  # to append to the slot's block tables; a chunked group's begin at a chunk's start
    samples: bool  # False in the middle of a prompt


class Plan(Struct):
    joined: list[Joined]
    work: list[Work]
    trial_of: str | None = None  # the request that this step runs alone


class Sampled(Struct, gc=False):
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None


StepResult = dict[int, Sampled]  # by slot
