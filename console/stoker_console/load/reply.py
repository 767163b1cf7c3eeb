"""One streamed answer, put together from its events: its text, its token counts and when each part came."""

from array import array
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from stoker_core.sse import Event

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _PromptDetails(msgspec.Struct):
    cached_tokens: _Count | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass(frozen=True)
class Failure:
    kind: str  # as docs/bench.md lists them
    message: str  # may be the server's own words, so not yet fit for a terminal
    code: str | None = None  # OpenAI's `error.code`


@dataclass
class Reply:
    """Times are in seconds from the request's arrival. Without a `failure`, an ended reply has both of its times."""

    failure: Failure | None = None
    first_token_s: float | None = None
    finished_s: float | None = None
    gaps_s: "array[float]" = field(default_factory=lambda: array("f"))  # between chunks that carry output
    chunks: int = 0  # that carry output
    prompt_tokens: int | None = None  # these three are None unless the server reported them
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    prefill_worker: str | None = None  # as a Stoker gateway names them
    decode_worker: str | None = None

    @property
    def output_tokens(self) -> int:
        return self.completion_tokens or self.chunks


class ReplyReader:
    def __init__(self) -> None:
        self.reply = Reply()
        self.texts: list[str] = []
        self.ended = False  # nothing that follows matters
        self._last_chunk_s = 0.0

    def take(self, event: Event, now_s: float) -> None:
        """Raises `ValueError` for data that is no completion chunk."""
        data = event.data.strip()
        if event.name == b"error":
            self.fail(server_failure("error_event", data))
        elif data == b"[DONE]":
            self.ended = True
            self._finish(now_s)
        elif data and event.name in (b"", b"message"):  # others are pings and the like
            chunk = _decode_chunk(data)
            if chunk.error or chunk.object == "error":
                self.fail(server_failure("error_event", data))
                return
            if chunk.choices:
                self._take_choice(chunk.choices[0], now_s)
            if chunk.usage:
                self._take_usage(chunk.usage)

    def fail(self, failure: Failure) -> None:
        self.reply.failure, self.ended = failure, True

    def close(self) -> Reply:
        reply = self.reply
        if reply.failure is None and reply.finished_s is None:
            self.fail(Failure("cut_short", "the stream ended before its answer did"))
        elif reply.failure is None and not reply.output_tokens:
            self.fail(Failure("bad_response", "the stream held no output"))
        elif reply.first_token_s is None:  # tokens that have no text
            reply.first_token_s = reply.finished_s
        return reply

    def _take_choice(self, choice: _Choice, now_s: float) -> None:
        reply, delta = self.reply, choice.delta or _Delta()
        text = choice.text or delta.content
        if text:
            self.texts.append(text)
        if text or delta.reasoning_content or delta.reasoning:
            if reply.first_token_s is None:
                reply.first_token_s = now_s
            else:
                reply.gaps_s.append(now_s - self._last_chunk_s)
            reply.chunks += 1
            reply.finished_s, self._last_chunk_s = None, now_s  # it goes on, whatever an earlier chunk said
        if choice.finish_reason in ("error", "abort"):
            self.fail(Failure("error_event", f"the answer's finish_reason is {choice.finish_reason}"))
        elif choice.finish_reason:
            self._finish(now_s)

    def _take_usage(self, usage: _Usage) -> None:
        self.reply.prompt_tokens, self.reply.completion_tokens = usage.prompt_tokens, usage.completion_tokens
        if usage.prompt_tokens_details:
            self.reply.cached_tokens = usage.prompt_tokens_details.cached_tokens

    def _finish(self, now_s: float) -> None:
        if self.reply.finished_s is None:
            self.reply.finished_s = now_s


def server_failure(kind: str, body: bytes) -> Failure:
    """From an error in OpenAI's shape, in one of its near relatives, or in none."""
    text = body.decode(errors="replace").strip()
    try:
        error = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return Failure(kind, text)
    if isinstance(error, dict):
        error = error.get("error") or error
    if isinstance(error, dict):
        code = error.get("code")
        message = error.get("message") or error.get("detail") or text
        return Failure(kind, str(message), code if isinstance(code, str) else None)
    return Failure(kind, error if isinstance(error, str) else text)
