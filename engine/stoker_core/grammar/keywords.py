"""Reduces a JSON Schema to the keywords that constrain an answer, or says which one cannot be enforced.

llguidance sees only the result, so no client can set its options, point it at a URL or overflow its stack.
"""

from collections import deque
from typing import Any
from urllib.parse import unquote

from stoker_core.errors import StokerError

MAX_DEPTH = 32  # of schemas within schemas
MAX_PARTS = 4096  # schemas, required names and enum values
MAX_PATTERN_PROPERTIES = 16  # llguidance compares every pair, at each use and beyond its own limits on work
MAX_REF_DEPTH = 400  # llguidance follows references by recursion, and a chain of them can end the process

Json = Any

_ONE = {"items", "additionalItems", "additionalProperties"}
_LISTED = {"anyOf", "oneOf", "allOf", "prefixItems"}
_NAMED = {"properties", "patternProperties"}
_LOWER, _UPPER = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_PLAIN = {"type", "pattern", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Each with the values at which it asks for nothing; schema libraries write those.
_UNENFORCED: dict[str, tuple[Json, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
}
_KIND_NAMES: dict[type, str] = {list: "an array", dict: "an object", str: "a string"}
_LARGEST = 2**53 - 1  # llguidance holds bounds as doubles


class SchemaError(StokerError):
    """A schema or grammar that no worker could follow."""


def reduce_schema(root: dict[str, Json]) -> dict[str, Json]:
    reducer = _Reducer()
    reduced, definitions = reducer.reduce(root, "#", 1), {}
    while reducer.unvisited:
        name, ref = reducer.unvisited.popleft()
        definitions[name] = reducer.reduce(_resolve(root, ref), ref, 1)
    if reduced is False:
        raise SchemaError("no value satisfies the schema")
    assert isinstance(reduced, dict)
    return reduced | {"$defs": definitions} if definitions else reduced


class _Reducer:
    def __init__(self) -> None:
        self._parts = self._pattern_properties = 0
        self._names: dict[str, str] = {}
        self._ref_depths: dict[str, int] = {}  # a chain passes each reference once, so their sum bounds it
        self.unvisited: deque[tuple[str, str]] = deque()

    def reduce(self, schema: Json, path: str, depth: int) -> dict[str, Json] | bool:
        self._count(1)
        if depth > MAX_DEPTH:
            raise SchemaError(f"the schema nests more than {MAX_DEPTH} levels deep")
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise _at(path, "a schema must be an object or a boolean")
        if schema.get("not") in (True, {}):  # how zod writes `undefined`
            return False
        reduced = {}
        for keyword, value in schema.items():
            if keyword in _UNENFORCED and value not in _UNENFORCED[keyword]:
                raise _at(path, f"`{keyword}` cannot be enforced")
            if (kept := self._keep(keyword, value, f"{path}/{keyword}", depth)) is not None or keyword == "const":
                reduced[keyword] = kept
        least = reduced.get("minProperties")
        if isinstance(least, int | float) and least > len(reduced.get("required", ())) + 1:
            raise _at(path, "`minProperties` cannot be enforced this far past `required`, since keys may repeat")
        return reduced

    def _keep(self, keyword: str, value: Json, path: str, depth: int) -> Json:
        """None for an annotation."""
        if keyword in _LISTED or (keyword == "items" and isinstance(value, list)):
            return [self.reduce(each, f"{path}/{at}", depth + 1) for at, each in enumerate(_as(list, value, path))]
        if keyword in _ONE:
            return self.reduce(value, path, depth + 1)
        if keyword in _NAMED:
            named = _as(dict, value, path)
            self._pattern_properties += len(named) if keyword == "patternProperties" else 0
            if self._pattern_properties > MAX_PATTERN_PROPERTIES:
                raise SchemaError(f"the schema has more than {MAX_PATTERN_PROPERTIES} patterns in `patternProperties`")
            return {name: self.reduce(each, f"{path}/{name}", depth + 1) for name, each in named.items()}
        if keyword == "$ref":
            return self._refer(_as(str, value, path), path, depth)
        if keyword in ("const", "enum", "required"):
            self._count_values(value if keyword == "const" else _as(list, value, path), depth)
            return value
        if keyword in _LOWER or keyword in _UPPER:
            return _bound(keyword, value, path)
        if keyword == "multipleOf":
            if not isinstance(value, int | float) or isinstance(value, bool) or value <= 0:
                raise _at(path, "it must be a number above 0")
            return value
        if keyword == "format":  # the standard makes any other an annotation
            return value if value in _FORMATS else None
        return value if keyword in _PLAIN else None

    def _refer(self, ref: str, path: str, depth: int) -> str:
        if not ref.startswith("#"):
            raise _at(path, f"{ref[:100]!r} is remote, and only references within the schema are followed")
        if ref not in self._names:
            self._names[ref] = f"d{len(self._names)}"
            self.unvisited.append((self._names[ref], ref))
        if depth > self._ref_depths.get(ref, 0):
            self._ref_depths[ref] = depth
            if sum(self._ref_depths.values()) > MAX_REF_DEPTH:
                raise SchemaError(f"the depths of the schema's distinct `$ref`s add up to more than {MAX_REF_DEPTH}")
        return f"#/$defs/{self._names[ref]}"

    def _count_values(self, value: Json, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise SchemaError(f"the schema nests more than {MAX_DEPTH} levels deep")
        if isinstance(value, int) and abs(value) > _LARGEST:
            raise SchemaError("an integer past 2**53 in `const` or `enum` cannot be enforced")
        if isinstance(value, list | dict):
            self._count(len(value))
            for each in value.values() if isinstance(value, dict) else value:
                self._count_values(each, depth + isinstance(each, list | dict))

    def _count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MAX_PARTS:
            raise SchemaError(f"the schema has more than {MAX_PARTS} parts: subschemas, required names and enum values")


def _bound(keyword: str, value: Json, path: str) -> Json:
    """A type's own limit, such as 2**63, is drawn in: whatever obeys the nearer bound obeys that one too."""
    if not isinstance(value, int | float):  # or a boolean, as in draft 4
        raise _at(path, "it must be a number")
    value = max(value, -_LARGEST) if keyword in _LOWER else min(value, _LARGEST)
    if abs(value) > _LARGEST:
        raise _at(path, "a bound past 2**53 cannot be enforced")
    return value


def _resolve(root: dict[str, Json], ref: str) -> Json:
    if ref != "#" and not ref.startswith("#/"):
        raise SchemaError(f"the `$ref` {ref[:100]!r} is an anchor; write it as a pointer, such as '#/$defs/name'")
    target = root
    for step in unquote(ref).split("/")[1:]:
        try:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(f"the `$ref` {ref[:100]!r} points at nothing") from None
    return target


def _as(kind: type, value: Json, path: str) -> Json:
    if not isinstance(value, kind):
        raise _at(path, f"it must be {_KIND_NAMES[kind]}")
    return value


def _at(path: str, problem: str) -> SchemaError:
    return SchemaError(f"at {path[-200:]}: {problem}")
