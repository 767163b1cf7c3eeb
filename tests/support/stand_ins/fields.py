"""The request fields that each engine declares for text, with their types. The engines have more, for other uses."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Temperature = Annotated[float, Meta(ge=0)]
TopP = Annotated[float, Meta(gt=0, le=1)]
Object = dict[str, Any]


class DepartureError(Exception):
    """The caller did what the documented exchange does not."""


class _StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _Called(Struct, forbid_unknown_fields=True):
    name: str
    arguments: str


class _Call(Struct, forbid_unknown_fields=True):
    id: str
    type: Literal["function"]
    function: _Called


class _Part(Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class _Message(Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Function(Struct, forbid_unknown_fields=True):
    name: str
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class _Tool(Struct, forbid_unknown_fields=True):
    type: Literal["function"]
    function: _Function


_BOTH = {
    "model": str,
    "stream": bool,
    "stream_options": _StreamOptions | None,
    "n": Literal[1],
    "seed": Int64 | None,
    "stop": str | list[Annotated[str, Meta(min_length=1)]] | None,
    "stop_token_ids": list[int] | None,
    "logit_bias": dict[str, float] | None,
    "min_tokens": Count,
    "ignore_eos": bool,
    "skip_special_tokens": bool,
    "response_format": Object | None,
    "return_token_ids": bool,
    "user": str | None,
    "priority": int,
    "cache_salt": Annotated[str, Meta(min_length=1, max_length=1024)] | None,
}
_SAMPLING = {"temperature": Temperature, "top_p": TopP, "min_p": float, "repetition_penalty": float}
_PENALTIES = {"frequency_penalty": Penalty, "presence_penalty": Penalty}
_CHAT = {
    "messages": Annotated[list[_Message], Meta(min_length=1)],
    "max_tokens": Positive | None,
    "max_completion_tokens": Positive | None,
    "logprobs": bool,
    "top_logprobs": Count | None,
    "tools": Annotated[list[_Tool], Meta(min_length=1)] | None,
    "tool_choice": Literal["none", "auto", "required"] | _Tool,
    "parallel_tool_calls": bool,
    "reasoning_effort": str | None,
    "chat_template_kwargs": Object | None,
    "continue_final_message": bool,
}
_COMPLETION = {"prompt": str | list[Count], "max_tokens": Positive, "logprobs": Count | None, "echo": Literal[False]}


def _nullable(fields):
    return {name: kind | None for name, kind in fields.items()}


_VLLM = _BOTH | _nullable(_SAMPLING | _PENALTIES | {"top_k": Annotated[int, Meta(ge=-1)], "kv_transfer_params": Object})
_VLLM |= {"include_stop_str_in_output": bool, "structured_outputs": Object | None, "request_id": str}
_SGLANG = _BOTH | _PENALTIES | {"top_k": int, "no_stop_trim": bool, "regex": str | None, "rid": str | None}
_SGLANG |= {
    "bootstrap_host": str,
    "bootstrap_port": Positive,
    "bootstrap_room": Annotated[int, Meta(ge=0, le=2**63 - 1)],
}

# By whether the route is chat's.
VLLM_FIELDS = {
    True: _VLLM | _CHAT | {"add_generation_prompt": bool},
    False: _VLLM | _COMPLETION | {"max_tokens": Positive | None},
}
SGLANG_FIELDS = {True: _SGLANG | _CHAT | _nullable(_SAMPLING), False: _SGLANG | _COMPLETION | _SAMPLING}


def check_fields(body, fields, *required):
    require(isinstance(body, dict), "the body is not a JSON object")
    for name in required:
        require(name in body, f"{name} is missing")
    for name, value in body.items():
        require(name in fields, f"{name} is not a field here")
        try:
            msgspec.convert(value, fields[name])
        except msgspec.ValidationError as error:
            raise DepartureError(f"{name}: {error}") from None


def require(holds, otherwise):
    if not holds:
        raise DepartureError(otherwise)
