"""The seam between the client APIs and whatever generates: requests and text, with no workers in sight."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Literal, Protocol

from stoker_core.protocol import Sampling
from stoker_fleet.routes import RouteRecord
from stoker_gateway.tracing.trace import Trace

ANONYMOUS = "anonymous"


class RequestError(Exception):
    """Why a request cannot be served, in a form that each API renders in its own error shape."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s


class OperatorCancelError(RequestError):
    def __init__(self) -> None:
        # Client libraries retry 408, 409, 429 and 5xx, which would undo the cancel.
        super().__init__(499, "An operator of the fleet cancelled this request.", code="request_cancelled")


def too_long(detail: str, param: str = "prompt") -> RequestError:
    return RequestError(400, f"The request is too long: {detail}.", code="context_length_exceeded", param=param)


@dataclass(frozen=True)
class Caller:
    """Labels for reports, never secrets."""

    tenant: str = ANONYMOUS
    key: str = ""  # its id


@dataclass(frozen=True)
class ImageUrl:
    url: str
    param: str  # where the client put it, for errors


@dataclass(frozen=True)
class Chat:
    # As a chat template takes them. `content` is one string, or with an image a list of "text" and "image" parts.
    messages: list[dict[str, object]]
    template_variables: dict[str, object] = field(default_factory=dict)
    plain_text: str | None = None  # to continue instead, if the model has no chat template
    images: tuple[ImageUrl, ...] = ()  # one for each "image" part, in order


Prompt = Chat | str | list[int]


@dataclass(frozen=True)
class GenerationRequest:
    id: str
    model: str
    prompt: Prompt
    sampling: Sampling
    max_tokens: int | None  # None: as many as fit
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    session: str | None = None  # requests that share one prefer the same workers
    public_id: str = ""  # as the client knows it, if that is not `id`
    version: str | None = None  # of the model, and then no other will do
    tenant: str = ANONYMOUS  # a label for reports, never a secret
    trace: Trace = field(default_factory=Trace, compare=False, repr=False)
    key: str = ""  # the id of the API key that it came with
    background: bool = False  # queued work: it gives way to every other request, and the queue bills it
    waits: bool = True  # for room, if there is none

    @property
    def cache_tenant(self) -> str:
        """Requests share cached blocks only if this is the same."""
        return "" if self.tenant == ANONYMOUS else self.tenant


@dataclass(frozen=True)
class TokenLogprob:
    token: bytes  # may be part of a character
    logprob: float
    top: tuple[tuple[bytes, float], ...]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Placement:
    """Worker ids. They are the same when one worker does both jobs."""

    prefill: str
    decode: str
    record: RouteRecord | None = field(default=None, compare=False)  # why; only with the first token


@dataclass(frozen=True)
class Delta:
    text: str  # may be empty, while a character or a possible stop string is incomplete
    usage: Usage  # so far
    placement: Placement
    logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: Literal["stop", "length"] | None = None  # on the last delta, and only there


class Backend(Protocol):
    def models(self) -> list[str]:
        """The names that clients may ask for."""

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        """Yield at least one delta, or raise `RequestError`. Closing the generator stops the work at once."""
