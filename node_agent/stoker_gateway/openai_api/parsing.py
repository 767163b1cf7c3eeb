"""Turns a request body into a `GenerationRequest`, or raises a `RequestError` that names the field."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import msgspec

from stoker_core.protocol import Sampling
from stoker_gateway.backend import Chat, GenerationRequest, Prompt, RequestError
from stoker_gateway.openai_api.decoding import decode_body, invalid
from stoker_gateway.openai_api.schema import (
    SMALLEST_FLOAT32,
    ChatBody,
    CommonBody,
    CompletionBody,
    ContentPart,
    Message,
    StreamOptions,
)
from stoker_gateway.openai_api.unsupported import refuse_unsupported_fields, unsupported

DEFAULT_COMPLETION_TOKENS = 16
_GREEDY_BELOW_TEMPERATURE = 1e-5  # clients send such values to mean 0, and dividing by one can overflow the logits
_RESERVED_TEMPLATE_VARIABLES = ("messages", "add_generation_prompt", "tools", "documents")

_CHAT_DECODER = msgspec.json.Decoder(ChatBody)
_COMPLETION_DECODER = msgspec.json.Decoder(CompletionBody)


@dataclass(frozen=True)
class Call:
    """What to generate, and how the client wants it back."""

    generation: GenerationRequest
    stream: bool
    final_usage: bool  # a stream ends with a chunk that holds only usage
    continuous_usage: bool  # every chunk holds the usage so far
    client_params: Mapping[str, str]  # the backend's name for a field -> the name that this client used

    def in_client_terms(self, error: RequestError) -> RequestError:
        message = error.message
        for backend_name, client_name in self.client_params.items():
            message = message.replace(f"`{backend_name}`", f"`{client_name}`")
        param = error.param and self.client_params.get(error.param, error.param)
        return RequestError(error.status, message, code=error.code, param=param, retry_after_s=error.retry_after_s)


def parse_chat(raw_body: bytes, request_id: str, session: str | None) -> Call:
    body = decode_body(raw_body, _CHAT_DECODER)
    refuse_unsupported_fields(raw_body)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs `logprobs` to be true")
    variables = body.chat_template_kwargs or {}
    for name in _RESERVED_TEMPLATE_VARIABLES:
        if variables.pop(name, None) is not None:
            raise invalid(f"chat_template_kwargs.{name}", "the server sets this variable")
    messages = [_template_message(message, f"messages[{index}]") for index, message in enumerate(body.messages)]
    sampling = _sampling(body, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
    return _call(body, Chat(messages, variables), sampling, request_id, session, default_max_tokens=None)


def parse_completion(raw_body: bytes, request_id: str, session: str | None) -> Call:
    body = decode_body(raw_body, _COMPLETION_DECODER)
    refuse_unsupported_fields(raw_body)
    prompt, sampling = _single_prompt(body.prompt), _sampling(body, logprobs=body.logprobs)
    return _call(body, prompt, sampling, request_id, session, default_max_tokens=DEFAULT_COMPLETION_TOKENS)


def _call(
    body: CommonBody,
    prompt: Prompt,
    sampling: Sampling,
    request_id: str,
    session: str | None,
    *,
    default_max_tokens: int | None,
) -> Call:
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    generation = GenerationRequest(
        id=request_id,
        model=body.model,
        prompt=prompt,
        sampling=sampling,
        max_tokens=body.max_completion_tokens or body.max_tokens or default_max_tokens,
        stop=tuple(string for string in stop if string),
        ignore_eos=bool(body.ignore_eos),
        session=session,
    )
    client_params = {"prompt": "messages"} if isinstance(prompt, Chat) else {}
    if body.max_completion_tokens is not None:
        client_params["max_tokens"] = "max_completion_tokens"
    options = body.stream_options or StreamOptions()
    return Call(
        generation,
        stream=bool(body.stream),
        final_usage=bool(options.include_usage),
        continuous_usage=bool(options.continuous_usage_stats),
        client_params=client_params,
    )


def _sampling(body: CommonBody, logprobs: int | None) -> Sampling:
    for name, value in (("temperature", body.temperature), ("top_p", body.top_p)):
        if value and value < SMALLEST_FLOAT32:
            raise invalid(name, f"{value} is too close to 0 for a 32-bit float")
    temperature = 1.0 if body.temperature is None else body.temperature
    return Sampling(
        temperature=0.0 if temperature < _GREEDY_BELOW_TEMPERATURE else temperature,
        top_p=body.top_p or 1.0,
        top_k=max(body.top_k or 0, 0),
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        presence_penalty=body.presence_penalty or 0.0,
        frequency_penalty=body.frequency_penalty or 0.0,
        repetition_penalty=body.repetition_penalty or 1.0,
        logprobs=logprobs,
    )


def _single_prompt(prompt: str | list[int | str | list[int]]) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1 and not isinstance(prompt[0], int):
        return prompt[0]
    if set(map(type, prompt)) <= {int}:
        return cast(list[int], prompt)
    raise unsupported("prompt", "send one string or one list of token ids per request")


def _template_message(message: Message, path: str) -> dict[str, object]:
    if message.role in ("tool", "function"):
        raise unsupported(f"{path}.role", "tool results are not supported")
    for name in ("tool_calls", "function_call", "audio"):
        if getattr(message, name):
            raise unsupported(f"{path}.{name}", "messages can only hold text")
    # Templates test keys with `is defined`, so absent ones must stay absent. Few of them know `developer`.
    optional = {"name": message.name, "reasoning_content": message.reasoning_content}
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": _content_text(message.content, f"{path}.content"),
        **{name: value for name, value in optional.items() if value is not None},
    }


def _content_text(content: str | list[ContentPart] | None, path: str) -> str:
    if not isinstance(content, list):
        return content or ""
    texts = []
    for index, part in enumerate(content):
        if part.type != "text":
            raise unsupported(f"{path}[{index}].type", f"only text parts are supported, not {part.type!r}")
        if part.text is None:
            raise invalid(f"{path}[{index}].text", "it is required")
        texts.append(part.text)
    return "\n".join(texts)
