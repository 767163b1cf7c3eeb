"""Turns a request body into a `GenerationRequest`, or raises a `RequestError` that names the field."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import msgspec

from stoker_core.protocol import Sampling
from stoker_gateway.backend import Chat, GenerationRequest, Prompt, RequestError
from stoker_gateway.chat.thinking import SWITCHES
from stoker_gateway.openai_api.decoding import decode_body
from stoker_gateway.openai_api.messages import read_messages
from stoker_gateway.openai_api.schema import SMALLEST_FLOAT32, ChatBody, CommonBody, CompletionBody, StreamOptions
from stoker_gateway.openai_api.tools import read_format, read_tools
from stoker_gateway.openai_api.unsupported import refuse_unsupported_fields
from stoker_gateway.refusals import check_nesting, invalid, unsupported

DEFAULT_COMPLETION_TOKENS = 16
_GREEDY_BELOW_TEMPERATURE = 1e-5  # clients send such values to mean 0, and dividing by one can overflow the logits
_RESERVED_TEMPLATE_VARIABLES = ("messages", "add_generation_prompt", "tools", "tools_ts_str", "documents")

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
    choices: int = 1

    def in_client_terms(self, error: RequestError) -> RequestError:
        message = error.message
        for backend_name, client_name in self.client_params.items():
            message = message.replace(f"`{backend_name}`", f"`{client_name}`")
        param = error.param and self.client_params.get(error.param, error.param)
        return RequestError(error.status, message, code=error.code, param=param, retry_after_s=error.retry_after_s)


def parse_chat(raw_body: bytes, request_id: str, session: str | None) -> Call:
    body = decode_body(raw_body, _CHAT_DECODER)
    refuse_unsupported_fields(raw_body, is_chat=True)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "it needs `logprobs` to be true")
    sampling = _sampling(body, logprobs=(body.top_logprobs or 0) if body.logprobs else None)
    return _call(body, read_chat(body), sampling, request_id, session, default_max_tokens=None)


def read_chat(body: ChatBody) -> Chat:
    variables = body.chat_template_kwargs or {}
    for name in _RESERVED_TEMPLATE_VARIABLES:
        if variables.pop(name, None) is not None:
            raise invalid(f"chat_template_kwargs.{name}", "the server sets this variable")
    messages, images = read_messages(body.messages)
    if images:  # every value is then searched for placeholders
        check_nesting(variables, "chat_template_kwargs")
    return Chat(messages, variables, images=images, tools=read_tools(body), thinking=_thinking(body))


def parse_completion(raw_body: bytes, request_id: str, session: str | None) -> Call:
    body = decode_body(raw_body, _COMPLETION_DECODER)
    refuse_unsupported_fields(raw_body, is_chat=False)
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
        waits=not (isinstance(body.options, dict) and body.options.get("rejectIfBusy") is True),
        schema=read_format(body.response_format),
        seeded=body.seed is not None,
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
        choices=body.n or 1,
    )


def _thinking(body: ChatBody) -> bool | None:
    """Clients say it in three ways. No model here has degrees of effort."""
    for switch in SWITCHES:
        if isinstance(value := (body.chat_template_kwargs or {}).get(switch), bool):
            return value
    match body.thinking:
        case bool(value):
            return value
        case {"type": "enabled" | "disabled" as kind}:
            return bool(kind == "enabled")
    return None if body.reasoning_effort is None else body.reasoning_effort not in ("none", "minimal")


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
        logit_bias=tuple((body.logit_bias or {}).items()),
        min_tokens=body.min_tokens or 0,
    )


def _single_prompt(prompt: str | list[int | str | list[int]]) -> str | list[int]:
    if isinstance(prompt, str):
        return prompt
    if len(prompt) == 1 and not isinstance(prompt[0], int):
        return prompt[0]
    if set(map(type, prompt)) <= {int}:
        return cast(list[int], prompt)
    raise unsupported("prompt", "send one string or one list of token ids per request")
