"""A request's tools, and the schemas in it."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from stoker_gateway.backend import Schema, Tool, Tools
from stoker_gateway.openai_api.schema import ChatBody, ResponseFormat, ToolChoice, ToolEntry
from stoker_gateway.refusals import check_nesting, invalid, invalid_schema, unsupported

MAX_TOOLS_BYTES = 2**20  # they are walked on the event loop, and templates print them at many times their size
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def read_tools(body: ChatBody) -> Tools:
    with suppress(RecursionError):  # which `check_nesting` names
        if (size_bytes := len(msgspec.json.encode(body.tools))) > MAX_TOOLS_BYTES:
            raise invalid("tools", f"they take {size_bytes:,} bytes as JSON, and the limit is {MAX_TOOLS_BYTES:,}")
    offered: dict[str, Tool] = {}
    for index, entry in enumerate(body.tools or ()):
        tool = _tool(entry, f"tools[{index}]")
        if offered.setdefault(tool.name, tool) is not tool:
            raise invalid(f"tools[{index}].function.name", f"another tool is named {tool.name!r}")
    tools, choice, parallel = tuple(offered.values()), body.tool_choice or "auto", body.parallel_tool_calls is not False
    if not tools:
        if choice not in ("none", "auto"):
            raise invalid("tool_choice", "it asks for a call, but there are no `tools`")
        return Tools()
    if not isinstance(choice, ToolChoice):
        return Tools(tools, choice, None, parallel)
    if allowed := choice.allowed_tools:
        only = frozenset(_chosen_name(entry, offered) for entry in allowed.tools)
        return Tools(tools, allowed.mode, only, parallel)
    return Tools(tools, "required", frozenset([_chosen_name(choice, offered)]), parallel=False)


def read_format(response_format: ResponseFormat | None) -> Schema | None:
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return Schema({"type": "object"}, "response_format")
    param, described = "response_format.json_schema.schema", response_format.json_schema
    if described is None or described.schema is None:
        raise invalid(param, "it is required")
    check_nesting(described.schema, param)
    return Schema(described.schema, param)


def _tool(entry: ToolEntry, path: str) -> Tool:
    if entry.type not in (None, "function"):
        raise unsupported(f"{path}.type", f"only function tools are supported, not {entry.type!r}")
    if entry.function is None:
        raise invalid(f"{path}.function", "it is required")
    function = {key: value for key, value in entry.function.items() if value is not None}
    name, strict = function.get("name"), function.pop("strict", False)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise invalid(f"{path}.function.name", "it must be 1 to 128 letters, digits or characters of `_.:/-`")
    check_nesting(function, f"{path}.function")
    schema = Schema(function.get("parameters", _NO_ARGUMENTS), f"{path}.function.parameters")
    if not isinstance(schema.value, dict) or schema.value.get("type", "object") != "object":
        raise invalid_schema(schema.param, "it must be the JSON Schema of an object")
    _check_outline(schema.value, schema.param)
    return Tool(name, {"type": "function", "function": function}, schema, strict is True)


def _check_outline(schema: Any, param: str) -> None:
    """Only what no draft of JSON Schema allows. A schema that has to be enforced is checked in full later."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise invalid_schema(param, "a schema in it is not an object")
    types = schema.get("type") or []
    for name in types if isinstance(types, list) else [types]:
        if name not in _TYPES:
            raise invalid_schema(param, f"{str(name)[:40]!r} is not a type of JSON Schema")
    for keyword, kind in (("properties", dict), ("$defs", dict), ("anyOf", list), ("oneOf", list), ("allOf", list)):
        inner = schema.get(keyword) or kind()
        if not isinstance(inner, kind):
            raise invalid_schema(param, f"`{keyword}` must be {'an object' if kind is dict else 'a list'}")
        for each in inner.values() if isinstance(inner, dict) else inner:
            _check_outline(each, param)
    if isinstance(items := schema.get("items"), dict):
        _check_outline(items, param)


def _chosen_name(entry: ToolEntry, offered: dict[str, Tool]) -> str:
    name = (entry.function or {}).get("name")
    if not isinstance(name, str):
        raise invalid("tool_choice", "it must have a `function` with a `name`")
    if name not in offered:
        raise invalid("tool_choice", f"`tools` has no function named {name[:128]!r}")
    return name
