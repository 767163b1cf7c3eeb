"""The JSON of an answer, whole or in chunks, in the chat and the completions shape."""

import codecs
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from stoker_gateway.backend import Delta, TokenLogprob, Usage
from stoker_gateway.openai_api.parsing import Call

Json = dict[str, object]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Answer(ABC):
    """One request's answer. Call `whole` once, or `chunk` for each delta in order."""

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

    def whole(self, delta: Delta) -> Json:
        """`delta` holds the entire output."""
        choices = [self._choice(self._whole_text(delta.text), delta)]
        return {**self._chunk_head, "object": self.whole_object, "choices": choices, "usage": _usage(delta.usage)}

    def chunk(self, delta: Delta) -> Json:
        chunk = {**self._chunk_head, "choices": [self._choice(self._chunk_text(delta.text), delta)]}
        if self._call.continuous_usage:
            chunk["usage"] = _usage(delta.usage)
        return chunk

    def usage_chunk(self, usage: Usage) -> Json:
        return {**self._chunk_head, "choices": [], "usage": _usage(usage)}

    def _choice(self, text_fields: Json, delta: Delta) -> Json:
        logprobs = self._logprobs(delta.logprobs) if self._has_logprobs else None
        return {"index": 0, **text_fields, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json: ...


class ChatAnswer(Answer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._role_sent = False

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        if self._role_sent:
            return {"delta": {"content": text}}
        self._role_sent = True
        return {"delta": {"role": "assistant", "content": text}}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        content = [
            {**_chat_token(entry.token, entry.logprob), "top_logprobs": [_chat_token(*other) for other in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}


class CompletionAnswer(Answer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset_chars = 0

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    def _chunk_text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, entries: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset_chars)
            self._offset_chars += len(self._utf8.decode(entry.token))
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


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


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
