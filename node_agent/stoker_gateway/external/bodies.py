"""What each engine is sent. A body is built anew, so no field of the client's, such as a hand-off's, gets through."""

import base64
from collections.abc import Mapping
from typing import Any

import msgspec

from stoker_core.protocol import MAX_MESSAGE_BYTES, Engine, ExternalOffer
from stoker_gateway.backend import BareText, Chat, GenerationRequest, ImageUrl, RequestError, Schema, Tool, Tools
from stoker_gateway.chat.thinking import SWITCHES
from stoker_gateway.refusals import check_nesting, invalid, unsupported

Body = dict[str, Any]

_LLAMA_SEEDS = 2**32 - 1  # the last one means "random"
_MAX_BODY_BYTES = MAX_MESSAGE_BYTES - 2**20  # a larger message would end the connection, and every stream on it
_SERVERS_OWN_VARIABLES = ("chat_template", "tokenize")  # an engine takes these as orders, not as variables


def require_sendable(request: GenerationRequest, fetched: Mapping[str, bytes]) -> None:
    prompt = request.prompt
    if prompt == []:
        raise RequestError(400, "The prompt is empty.", param="prompt")
    if isinstance(prompt, Chat):
        check_nesting(prompt.template_variables, "chat_template_kwargs")
        for name in _SERVERS_OWN_VARIABLES:
            if name in prompt.template_variables:
                raise invalid(f"chat_template_kwargs.{name}", "the server sets this variable")
        _require_fit(sum(len(fetched.get(image.url, b"")) for image in prompt.images) * 4 // 3)  # before it is built


def encoded(body: Body) -> bytes:
    data = msgspec.json.encode(body)
    _require_fit(len(data))
    return data


def _require_fit(body_bytes: int) -> None:
    if body_bytes > _MAX_BODY_BYTES:
        message = f"With its images in base64, the request is over {_MAX_BODY_BYTES >> 20} MiB."
        raise RequestError(413, message, code="request_too_large")


def path_for(request: GenerationRequest) -> str:
    return "/v1/chat/completions" if isinstance(request.prompt, Chat) else "/v1/completions"


def body_for(request: GenerationRequest, server: ExternalOffer, fetched: Mapping[str, bytes]) -> Body:
    """Always for a stream. `fetched` has the remote images, so that no server dials a URL of a client's."""
    sampling, prompt = request.sampling, request.prompt
    body: Body = {
        "model": server.served_name,
        "stream": True,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }
    wished = {
        "max_tokens": request.max_tokens,
        "stop": list(request.stop),
        "ignore_eos": request.ignore_eos,
        "logit_bias": {str(token_id): bias for token_id, bias in sampling.logit_bias},
        "response_format": request.schema and _response_format(request.schema),
    }
    body |= {name: value for name, value in wished.items() if value}
    body |= _chat_fields(prompt, server.engine, fetched) if isinstance(prompt, Chat) else {"prompt": _plain(prompt)}
    if sampling.logprobs is not None:
        count = max(1, sampling.logprobs)  # llama.cpp takes 0 for none at all
        body |= {"logprobs": True, "top_logprobs": count} if isinstance(prompt, Chat) else {"logprobs": count}
    return body | (_llama_fields(request) if server.engine is Engine.LLAMA_CPP else _vllm_fields(request, server))


def _plain(prompt: str | list[int]) -> str | list[int]:
    return prompt if isinstance(prompt, list) else "".join(prompt)  # msgspec encodes no subclass of `str`


def _vllm_fields(request: GenerationRequest, server: ExternalOffer) -> Body:
    """SGLang's are the same. Each sampler is named, or the model's own defaults would apply."""
    sampling = request.sampling
    fields: Body = {
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "top_k": sampling.top_k or -1,
        "repetition_penalty": sampling.repetition_penalty,
    }
    if request.seeded:  # a seed costs vLLM its batched sampler
        fields["seed"] = sampling.seed
    if sampling.min_tokens:
        fields["min_tokens"] = sampling.min_tokens
    if request.cache_tenant:
        fields["cache_salt"] = request.cache_tenant
    if isinstance(request.prompt, BareText) and server.engine is Engine.VLLM:
        fields["add_special_tokens"] = False
    return fields


def _llama_fields(request: GenerationRequest) -> Body:
    sampling = request.sampling
    if sampling.min_tokens:
        raise unsupported("min_tokens", "this model runs on llama.cpp, which lacks it")
    return {
        "stream_options": {"include_usage": True},
        "timings_per_token": True,  # its only count of tokens before the end
        "top_k": sampling.top_k,
        "min_p": 0,
        "repeat_penalty": sampling.repetition_penalty,
        "seed": sampling.seed % _LLAMA_SEEDS,
    }


def _response_format(schema: Schema) -> Body:
    if schema.value == {"type": "object"}:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema.value}}


def _chat_fields(chat: Chat, engine: Engine, fetched: Mapping[str, bytes]) -> Body:
    images = (_image_part(image, fetched) for image in chat.images)
    messages = [
        message | {"content": [part if "text" in part else next(images) for part in message["content"]]}
        if isinstance(message["content"], list)
        else message
        for message in chat.messages
    ]
    variables = (dict.fromkeys(SWITCHES, chat.thinking) if chat.thinking is not None else {}) | chat.template_variables
    fields: Body = {"messages": messages, **({"chat_template_kwargs": variables} if variables else {})}
    return fields | _tool_fields(chat.tools, engine) if chat.tools.offered else fields


def _image_part(image: ImageUrl, fetched: Mapping[str, bytes]) -> Body:
    file = fetched.get(image.url)
    # Every engine reads the format from the file itself.
    url = image.url if file is None else f"data:image/png;base64,{base64.b64encode(file).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tool_fields(tools: Tools, engine: Engine) -> Body:
    """Leaving a tool out changes the prompt, and so misses the cache. It is done only where no choice says the same."""
    offered, allowed = list(tools.offered), tools.allowed
    choice: object = tools.choice
    if tools.choice == "required" and tools.only and len(allowed) == 1 and engine is not Engine.LLAMA_CPP:
        choice = {"type": "function", "function": {"name": allowed[0].name}}
    elif tools.only:
        offered = allowed
    return {"tools": list(map(_declaration, offered)), "tool_choice": choice, "parallel_tool_calls": tools.parallel}


def _declaration(tool: Tool) -> Body:
    strict = {"strict": True} if tool.strict else {}
    return tool.declaration | {"function": tool.declaration["function"] | strict}
