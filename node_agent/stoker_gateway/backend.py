"""The seam between the client APIs and whatever generates: requests and text, with no workers in sight."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

from stoker_core.protocol import Sampling
from stoker_fleet.routes import RouteRecord
from stoker_gateway.tracing.trace import Trace

ANONYMOUS = "anonymous"

Result = TypeVar("Result")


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


@dataclass(frozen=True)
class Caller:
    """Labels for reports, never secrets."""

    tenant: str = ANONYMOUS
    key: str = ""  # its id

    @property
    def cache_tenant(self) -> str:
        """Requests share cached blocks and images only if this is the same."""
        return "" if self.tenant == ANONYMOUS else self.tenant


@dataclass(frozen=True)
class ImageUrl:
    url: str
    param: str  # where the client put it, for errors
    low_detail: bool = False


@dataclass(frozen=True)
class Schema:
    """A JSON Schema."""

    value: dict[str, Any]
    param: str


@dataclass(frozen=True)
class Tool:
    name: str
    declaration: dict[str, Any]  # in OpenAI's shape, which templates take
    arguments: Schema
    strict: bool = False  # its arguments must follow their schema, even in a call that the model chose to make


@dataclass(frozen=True)
class Tools:
    offered: tuple[Tool, ...] = ()
    choice: Literal["none", "auto", "required"] = "auto"
    only: frozenset[str] | None = None  # the names that may be called, if not all
    parallel: bool = True

    @property
    def allowed(self) -> list[Tool]:
        offered = () if self.choice == "none" else self.offered
        return [tool for tool in offered if self.only is None or tool.name in self.only]


@dataclass(frozen=True)
class Chat:
    # As a chat template takes them. `content` is one string, or with an image a list of "text" and "image" parts.
    # `tool_calls` are in OpenAI's shape, and each result has the `tool_call_id` of a call before it.
    messages: list[dict[str, Any]]
    template_variables: dict[str, object] = field(default_factory=dict)
    plain_text: str | None = None  # to continue instead, if the model has no chat template
    images: tuple[ImageUrl, ...] = ()  # one for each "image" part, in order
    tools: Tools = Tools()
    thinking: bool | None = None  # None leaves it to the template


class BareText(str):
    """A prompt to which the tokenizer adds nothing, not even its start token."""

    __slots__ = ()


Prompt = Chat | str | list[int]


class Memo:
    """What has been worked out from one prompt, so that it is not done again for each choice."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    async def once(self, key: Hashable, work: Callable[[], Awaitable[Result]]) -> Result:
        if key not in self._results:
            self._results[key] = await work()
        result: Result = self._results[key]
        return result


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
    choice: int = 0  # which of several answers to one prompt it is; only the first pays for the prompt
    schema: Schema | None = None  # the answer's text is JSON that follows it
    seeded: bool = False  # the client chose `sampling.seed`
    memo: Memo | None = field(default=None, compare=False, repr=False)  # that several choices share

    @property
    def cache_tenant(self) -> str:
        return Caller(self.tenant).cache_tenant

    @property
    def affinity(self) -> bytes:
        """Requests with the same one take the same side of a split or a canary: a session's, and all choices."""
        first_choice_id = self.id.removesuffix(f"-{self.choice}") if self.choice else self.id
        return (self.session or first_choice_id).encode(errors="replace")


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
    reasoning_tokens: int | None = None  # among `completion_tokens`; None for a model that never reasons


@dataclass(frozen=True)
class Placement:
    """Worker ids. They are the same when one worker does both jobs."""

    prefill: str
    decode: str
    record: RouteRecord | None = field(default=None, compare=False)  # why; in one delta only


@dataclass(frozen=True)
class CallPiece:
    """Of a tool call. Only its first piece has an id and a name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Delta:
    text: str  # may be empty, while a character or a possible stop string is incomplete
    usage: Usage  # so far. Another engine may tell a count late, but none ever falls
    placement: Placement
    logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: FinishReason | None = None  # on the last delta, and only there
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    malformed_call: bool = False  # on the last delta: the model ended by itself, and a call of its does not parse
    choice: int = 0
    provisional: bool = False  # another engine may yet tell more of the prompt's counts


def joined_calls(pieces: Sequence[CallPiece]) -> tuple[CallPiece, ...]:
    """One piece for each call."""
    by_call: dict[int, list[CallPiece]] = {}
    for piece in pieces:
        by_call.setdefault(piece.index, []).append(piece)
    return tuple(replace(call[0], arguments="".join(piece.arguments for piece in call)) for call in by_call.values())


def joined(deltas: Sequence[Delta]) -> Delta:
    """One answer's deltas, as if all had come at once."""
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        placement=deltas[0].placement,
        logprobs=tuple(entry for delta in deltas for entry in delta.logprobs),
        reasoning="".join(delta.reasoning for delta in deltas),
        calls=joined_calls([piece for delta in deltas for piece in delta.calls]),
    )


class Backend(Protocol):
    def models(self) -> list[str]:
        """The names that clients may ask for."""

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        """Yield at least one delta, or raise `RequestError`. Closing the generator stops the work at once."""


class Vocabulary(Protocol):
    async def tokenize(self, model: str, prompt: Chat | str, cache_tenant: str) -> tuple[list[int], int]:
        """The ids that a worker would be given, and how many tokens fit."""

    async def spell(self, model: str, token_ids: Sequence[int]) -> list[bytes]:
        """Each token's share of the text, special tokens included."""
