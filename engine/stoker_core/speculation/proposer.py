"""Where drafts come from. A wrong draft costs time, and never changes an answer."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from stoker_core.protocol import Sampling

log = logging.getLogger(__name__)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ask:
    """One stream's wish for a draft.

    token_ids  |-- KV written --|last|-- draft, `count` at most --|
                                `start`

    The slot has blocks for positions up to `start + count`, and with a chunked cache they lie in one chunk.
    """

    slot: int
    request_id: str
    token_ids: Sequence[int]  # prompt and output so far; for reading only
    count: int  # 1 or more
    sampling: Sampling
    tenant: str = ""
    prompt_length: int = 0

    @property
    def start(self) -> int:
        return len(self.token_ids) - 1


class Proposer(Protocol):
    @property
    def name(self) -> str: ...

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        """A draft for each, which may be short or empty. It blocks, and is called just before the step that checks."""


class Fuse:
    """After a proposer's first exception, it is never called again."""

    def __init__(self) -> None:
        self.failure: str | None = None

    def call(self, action: Callable[[], Result]) -> Result | None:
        if self.failure is None:
            try:
                return action()
            except Exception as error:
                log.exception("the proposer failed, and is switched off")
                self.failure = f"the proposer failed: {type(error).__name__}: {error}"[:300]
        return None
