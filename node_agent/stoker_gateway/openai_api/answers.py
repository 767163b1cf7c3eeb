"""The JSON of an answer, whole or in chunks, in the chat and the completions shape."""

import codecs
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import ClassVar

from aiohttp import web

from stoker_gateway.backend import CallPiece, Delta, RequestError, Usage
from stoker_gateway.openai_api.errors import error_body, error_response
from stoker_gateway.openai_api.parsing import Call

Json = dict[str, object]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Answer(ABC):
    """One request's answer. Call `whole` once, or `chunk` for each delta in order and then `last_chunks`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call) -> None:
        self._call = call
        self._has_logprobs = call.generation.sampling.logprobs is not None
        self._chunk_head: Json = {
            "id": self.id_prefix + call.generation.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": call.generation.model,
        }
        if call.stream and call.final_usage:
            self._chunk_head["usage"] = None

    def whole(self, choices: Sequence[Delta], usage: Usage) -> Json:
        """Each delta holds one choice's entire output."""
        listed = [self._choice(self._whole_text(delta), delta) for delta in choices]
        return {**self._chunk_head, "object": self.whole_object, "choices": listed, "usage": usage_json(usage)}

    def chunk(self, delta: Delta) -> Json:
        chunk = {**self._chunk_head, "choices": [self._choice(self._chunk_text(delta), delta)]}
        if self._call.continuous_usage:
            chunk["usage"] = usage_json(delta.usage)
        return chunk

    def last_chunks(self, usage: Usage) -> list[Json]:
        return [{**self._chunk_head, "choices": [], "usage": usage_json(usage)}] if self._call.final_usage else []

    def error_chunk(self, error: RequestError) -> Json:
        return error_body(error)

    def error_response(self, error: RequestError) -> web.Response:
        return error_response(error)

    def _choice(self, text_fields: Json, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if self._has_logprobs else None
        return {"index": delta.choice, **text_fields, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatAnswer(Answer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._begun_choices: set[int] = set()

    def _whole_text(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": list(map(_call_json, delta.calls))}
        return {"message": message}

    def _chunk_text(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.choice not in self._begun_choices:
            self._begun_choices.add(delta.choice)
            fields["role"] = "assistant"
        # Clients take any `content` for the end of the reasoning.
        if delta.text or not (delta.reasoning or delta.calls):
            fields["content"] = delta.text
        if delta.reasoning:
            fields["reasoning_content"] = delta.reasoning
        if delta.calls:
            fields["tool_calls"] = [{"index": piece.index, **_call_json(piece)} for piece in delta.calls]
        return {"delta": fields}

    def _logprobs(self, delta: Delta) -> Json:
        content = [
            {**_chat_token(entry.token, entry.logprob), "top_logprobs": [_chat_token(*other) for other in entry.top]}
            for entry in delta.logprobs
        ]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._utf8 = defaultdict[int, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._offset_chars: Counter[int] = Counter()  # by choice, as is the decoder

    def _whole_text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _chunk_text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        entries, offsets = delta.logprobs, []
        for entry in entries:
            offsets.append(self._offset_chars[delta.choice])
            self._offset_chars[delta.choice] += len(self._utf8[delta.choice].decode(entry.token))
        return {
            "tokens": [_legacy_token(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            # This shape always lists the chosen token among the alternatives.
            "top_logprobs": [
                {
                    _legacy_token(token): _finite(logprob)
                    for token, logprob in (*entry.top, (entry.token, entry.logprob))
                }
                for entry in entries
            ],
            "text_offset": offsets,
        }


def usage_json(usage: Usage) -> Json:
    fields: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    if usage.reasoning_tokens is not None:
        fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return fields


def _call_json(piece: CallPiece) -> Json:
    if not piece.name:
        return {"function": {"arguments": piece.arguments}}
    return {"id": piece.id, "type": "function", "function": {"name": piece.name, "arguments": piece.arguments}}


def _chat_token(token: bytes, logprob: float) -> Json:
    return {"token": token.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(token)}


def _legacy_token(token: bytes) -> str:
    """Tokens are keys in this shape, so parts of characters must stay distinct."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB
