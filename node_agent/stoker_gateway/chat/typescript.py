"""Tool declarations in the TypeScript that Kimi K2.5 was trained on. What that form cannot say becomes `any`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_INDENT = "  "
_ROOT = "parameters"  # the name of a schema that refers to itself
_PLAIN_TYPES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare_in_typescript(declarations: Sequence[Mapping[str, Any]]) -> str:
    functions = "\n".join(_function(declaration["function"]) for declaration in declarations)
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


def _function(function: Mapping[str, Any]) -> str:
    schema = function.get("parameters") or {}
    inner = list(_objects_in(schema))
    text, arguments = "", _object(schema, "")
    if any(each.get("$ref") == "#" for each in inner):
        text, arguments = f"interface {_ROOT} {_object(schema | {'additionalProperties': None}, '')}\n", _ROOT
    for each in inner:
        for name, defined in (_mapping(each.get("$defs")) | _mapping(each.get("definitions"))).items():
            text += f"{_comment(_mapping(defined).get('description'), '')}interface {name} {_type(defined, '')}\n"
    return f"{text}{_comment(function.get('description'), '')}type {function['name']} = (_: {arguments}) => any;"


def _objects_in(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for each in schema:
            yield from _objects_in(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            yield from _objects_in(list(_mapping(value).values()) if keyword == "properties" else value)


def _type(schema: Any, indent: str) -> str:
    match schema:
        case False:
            return "null"
        case {"$ref": str(reference)}:
            return _ROOT if reference == "#" else reference.rpartition("/")[2]
        case {"anyOf": [_, *_] as choices} | {"oneOf": [_, *_] as choices} | {"allOf": [_] as choices}:
            return " | ".join(_type(choice, indent) for choice in choices)
        case {"enum": [_, *_] as values}:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
        case {"type": [*names]}:
            return " | ".join(_PLAIN_TYPES.get(str(name), str(name)) for name in names)
        case {"type": "object"} | {"properties": dict()}:
            return _object(schema, indent)
        case {"type": "array"}:
            items, deeper = schema.get("items"), indent + _INDENT
            if notes := _notes(items, deeper):
                return f"Array<\n{notes}{deeper}{_type(items, deeper)}\n{indent}>"
            return f"Array<{_type(items or True, indent)}>"
        case {"type": str(name)}:
            return _PLAIN_TYPES.get(name, name)
    return "any"


def _object(schema: Mapping[str, Any], indent: str) -> str:
    deeper, properties, required = indent + _INDENT, _mapping(schema.get("properties")), schema.get("required")
    optional = properties.keys() - {str(name) for name in (required if isinstance(required, list) else ())}
    fields = []
    for name in sorted(properties, key=lambda name: (name in optional, name)):
        notes, default = _notes(properties[name], deeper), _mapping(properties[name]).get("default")
        if default is not None:
            shown = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            notes += f"{deeper}// Default: {shown}\n"
        fields.append(f"{notes}{deeper}{name}{'?' * (name in optional)}: {_type(properties[name], deeper)}")
    if (others := schema.get("additionalProperties")) is not None:
        fields.append(f"{deeper}[k: string]: {'never' if others is False else _type(others, deeper)}")
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _notes(schema: Any, indent: str) -> str:
    schema = _mapping(schema)
    keywords = () if schema.keys() & {"$ref", "anyOf", "enum"} else _CONSTRAINTS.get(str(schema.get("type")), ())
    constraints = ", ".join(f"{keyword}: {schema[keyword]}" for keyword in keywords if keyword in schema)
    return _comment(schema.get("description"), indent) + _comment(constraints, indent)


def _comment(text: object, indent: str) -> str:
    lines = text.split("\n") if text and isinstance(text, str) else []
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
