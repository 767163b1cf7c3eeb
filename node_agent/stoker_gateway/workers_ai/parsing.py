"""Reads the input of `/ai/run`, by rewriting it as the OpenAI request that it amounts to."""

from dataclasses import replace
from typing import Any

import msgspec

from stoker_gateway.backend import Chat, RequestError
from stoker_gateway.chat.reply import json_object
from stoker_gateway.openai_api.decoding import decode_body
from stoker_gateway.openai_api.parsing import Call, parse_chat, parse_completion
from stoker_gateway.refusals import invalid, unsupported

_CLASSIC_DEFAULTS = {"max_tokens": 256, "temperature": 0.6}
_DECODER = msgspec.json.Decoder(dict[str, Any])


def answers_as_openai(model: str) -> bool:
    """On Workers AI the shape goes with the model: Kimi has OpenAI's, and the older ones `response`."""
    return "kimi" in model.lower()


def parse_input(raw_body: bytes, model: str, request_id: str, session: str | None) -> Call:
    fields = {name: value for name, value in decode_body(raw_body, _DECODER).items() if value is not None}
    if fields.get("lora"):
        raise RequestError(405, "Unsupported `lora`: this fleet serves no adapters.", code="lora_unsupported")
    if fields.get("image"):
        raise unsupported("image", "send it in `messages`, as an `image_url` part")
    if ("prompt" in fields) == ("messages" in fields):
        raise RequestError(400, "Send either `prompt` or `messages`.", code="invalid_json")
    prompt = fields.pop("prompt", None)
    if not isinstance(prompt, str | None):
        raise invalid("prompt", "it must be a string")
    is_raw = prompt is not None and fields.get("raw") is True
    if is_raw or not answers_as_openai(model):
        if fields.get("n", 1) != 1:
            raise unsupported("n", "this answer has room for one text; use `/ai/v1/chat/completions`")
        fields = _CLASSIC_DEFAULTS | fields
    fields["model"] = model
    _rewrite_format(fields)
    if is_raw:
        return parse_completion(_encode(fields | {"prompt": prompt}), request_id, session)
    _rewrite_tools(fields)
    if prompt is None:
        return parse_chat(_encode(fields), request_id, session)
    call = parse_chat(_encode(fields | {"messages": [{"role": "user", "content": prompt}]}), request_id, session)
    chat = call.generation.prompt
    assert isinstance(chat, Chat)
    generation = replace(call.generation, prompt=replace(chat, plain_text=prompt))
    client_params = {name: theirs for name, theirs in call.client_params.items() if name != "prompt"}
    return replace(call, generation=generation, client_params=client_params)


def _encode(fields: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(fields)
    except RecursionError:
        raise RequestError(400, "The request body is nested too deeply.", code="invalid_json") from None


def _rewrite_format(fields: dict[str, Any]) -> None:
    """Here `json_schema` is usually the schema itself."""
    match fields.get("response_format"):
        case {"json_schema": dict(described)} if not isinstance(described.get("schema"), dict):
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": described}}


def _rewrite_tools(fields: dict[str, Any]) -> None:
    """Tools and calls may come without the `function` around them, and a call as the assistant's text."""
    if isinstance(fields.get("tools"), list):
        fields["tools"] = list(map(_as_function, fields["tools"]))
    if fields.get("tool_choice") == "any":  # as Cloudflare's provider for the AI SDK spells it
        fields["tool_choice"] = "required"
    messages = fields["messages"] if isinstance(fields.get("messages"), list) else []
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        match message, following:
            case {"tool_calls": [_, *_] as calls}, _:
                message["tool_calls"] = list(map(_as_function, calls))
                if _only_repeats_a_call(message):
                    message["content"] = None
            case {"role": "assistant", "content": str(text)}, {"role": "tool", **result}:
                if (call := json_object(text)) and "name" in call:
                    call_id = result.get("tool_call_id")
                    message |= {"content": None, "tool_calls": [{"id": call_id, "function": call}]}


def _only_repeats_a_call(message: dict[str, Any]) -> bool:
    """That provider also sends a turn's last call as its text, and the model would learn to write each twice."""
    match message:
        case {"content": str(text), "tool_calls": [*_, {"function": {"name": name}}]}:
            call = json_object(text) or {}
            return call.keys() == {"name", "parameters"} and call["name"] == name
    return False


def _as_function(entry: object) -> object:
    if not isinstance(entry, dict) or "function" in entry or "name" not in entry:
        return entry
    return {"id": entry.get("id"), "function": {key: entry[key] for key in entry if key not in ("id", "type")}}
