"""The JSON that servers answer with. What the gateway has no use for is passed over."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker_gateway.backend import FinishReason

FINISH_REASONS: dict[str, FinishReason] = {"stop": "stop", "length": "length", "tool_calls": "tool_calls"}
Count = Annotated[int, Meta(ge=0, le=2**31)]
_Timed = Annotated[int, Meta(le=2**31)]
_MAX_MESSAGE_CHARS = 1000


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class CallChunk(Struct):
    index: Count | None = None
    id: str | None = None
    function: _Function | None = None


class _Said(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name
    tool_calls: list[CallChunk] | None = None


class Token(Struct):
    token: str
    logprob: float | None = None
    utf8: list[Annotated[int, Meta(ge=0, le=255)]] | None = msgspec.field(default=None, name="bytes")
    top_logprobs: "list[Token] | None" = None


class Logprobs(Struct):
    content: list[Token] | None = None  # in a chat, and in every answer of llama.cpp
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class Choice(Struct):
    text: str | None = None
    delta: _Said | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: Count | None = None


class _CompletionDetails(Struct):
    reasoning_tokens: Count | None = None


class Counts(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None
    reasoning_tokens: Count | None = None  # SGLang's place for them

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens) or 0


class Timings(Struct):
    """llama.cpp's. It gives -1 for what it has yet to count."""

    cache_n: _Timed = 0
    prompt_n: _Timed = 0  # computed
    predicted_n: _Timed = 0


class Chunk(Struct):
    """Or a whole answer."""

    choices: list[Choice] | None = None
    usage: Counts | None = None
    timings: Timings | None = None
    kv_transfer_params: dict[str, Any] | None = None
    error: Any = None
    object: Any = None  # "error", where the error's fields are the chunk's own

    @property
    def choice(self) -> Choice:
        return self.choices[0] if self.choices else Choice()


_DECODER = msgspec.json.Decoder(Chunk)


class ServerError(Exception):
    """A server refused a request, or gave no sound answer. Only `detail` may quote the prompt."""

    def __init__(self, what: str, status: int = 502, detail: str = "", worker_id: str = "") -> None:
        super().__init__(what)
        self.status = status
        self.detail = detail
        self.worker_id = worker_id


def read_chunk(data: bytes) -> Chunk:
    try:
        chunk = _DECODER.decode(data)
    except (ValueError, RecursionError):
        raise ServerError("sent something that is not an OpenAI answer") from None
    if chunk.error is not None or chunk.object == "error":
        raise read_error(data)
    return chunk


def read_error(data: bytes, status: int | None = None) -> ServerError:
    """Inside a stream there is no `status`, but for what the error itself says."""
    try:
        body = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        body = data.decode(errors="replace")
    if isinstance(body, dict):
        body = body.get("error") or body
    fields = body if isinstance(body, dict) else {"message": body}
    code = fields.get("code")
    status = status or (code if isinstance(code, int) and 400 <= code <= 599 else 500)
    detail = str(fields.get("message") or fields.get("detail") or "")[:_MAX_MESSAGE_CHARS]
    return ServerError(f"answered with status {status}", status, detail)
