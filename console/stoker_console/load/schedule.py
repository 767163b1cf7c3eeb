"""What to send and when. Whatever makes a `Schedule` needs to know nothing of HTTP or of measuring."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Message:
    role: str
    content: str


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...]
    max_tokens: int
    session: str | None = None  # sent as x-session-affinity
    token_ids: bytes | None = None  # the prompt of a completion, in place of `messages`; a byte is an id


@dataclass(frozen=True)
class Arrival:
    at_s: float  # from the start of the run
    request: Request


@dataclass(frozen=True)
class Phase:
    """The arrivals from `start_s` up to, but not including, `end_s`."""

    name: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Schedule:
    arrivals: Iterable[Arrival]  # in order; read once, as the run goes, so that a long run holds few prompts
    phases: tuple[Phase, ...]  # back to back from 0

    @property
    def duration_s(self) -> float:
        return self.phases[-1].end_s
