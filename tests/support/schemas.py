"""Seeded JSON Schemas that between them use every keyword that is enforced."""

import json
import random

from jsonschema import Draft202012Validator

from stoker_core.grammar.schema import json_rule

_NAMES = ["id", "name", "a b", 'say "x"', "größe", "名", "type", "$ref", "items", "x\\y", "", "line\nbreak"]
_VALUES = [None, True, 0, -7, 2.5, "", "red", "é\t✓", [1, "a"], {"k": None}]
_PATTERNS = ["^[a-f]{2,5}$", "^[A-Z][0-9]{3}-(x|yz)$", "^ab", "z$", "^(é|ß)+$"]
_FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "email"]
_TREE = {
    "type": "object",
    "properties": {"value": {"type": "boolean"}, "next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]}},
    "required": ["value", "next"],
    "additionalProperties": False,
}


def grammar_for(schema):
    return f"start: {json_rule(schema)}"


def assert_valid(text, schema):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    validator.validate(json.loads(text, parse_constant=refuse))


def varied_schemas(count):
    schemas, chance = {}, random.Random(0)
    while len(schemas) < count:
        schema = chance.choice([_object, _object, _array, _any])(chance, 3)
        schema["$defs"] = {"tree": _TREE, "a/leaf": _leaf(chance)} if "#/$defs" in json.dumps(schema) else {}
        schemas[json.dumps(schema)] = schema
    return list(schemas.values())


def _some(chance, **keywords):
    return {name: value for name, value in keywords.items() if chance.random() < 0.6}


def _leaf(chance):
    low = chance.randint(-1000, 1000)
    high = low + chance.randint(30, 500)
    return chance.choice(
        [
            {"type": "string", "description": "words", **_some(chance, minLength=chance.randint(0, 4), maxLength=9)},
            {"type": "string", "pattern": chance.choice(_PATTERNS)},
            {"type": "string", "format": chance.choice(_FORMATS)},
            {"type": "integer", "minimum": low, "maximum": high, **_some(chance, multipleOf=chance.randint(2, 9))},
            {"type": "integer", **_some(chance, exclusiveMinimum=low, maximum=2**63)},
            {"type": "number", **_some(chance, minimum=low / 8, exclusiveMaximum=high / 8)},
            {"type": chance.sample(["boolean", "null", "integer", "string"], 2)},
            {"enum": chance.sample(_VALUES, 3)},
            {"const": chance.choice(_VALUES)},
        ]
    )


def _object(chance, depth):
    names = chance.sample(_NAMES, chance.randint(1, 4))
    schema = {"type": "object", "properties": {name: _any(chance, depth - 1) for name in names}}
    schema["required"] = chance.sample(names, chance.randint(0, len(names)))
    return schema | chance.choice(
        [
            {"additionalProperties": False},
            {"additionalProperties": False, "minProperties": 1} if schema["required"] else {},
            {"additionalProperties": _leaf(chance), "maxProperties": 5, "required": names},
            {"additionalProperties": False, "patternProperties": {"^q_[a-c]$": _leaf(chance)}},
        ]
    )


def _array(chance, depth):
    first = [_leaf(chance) for _ in range(chance.randint(1, 2))]
    limits = _some(chance, minItems=chance.randint(0, 2), maxItems=chance.randint(2, 4), prefixItems=first)
    return {"type": "array", "items": _any(chance, depth - 1), **limits}


def _any(chance, depth):
    kind = chance.randrange(10) if depth > 0 else 9
    if kind < 2:
        return (_object, _array)[kind](chance, depth)
    if kind == 2:
        return {"anyOf": [_any(chance, depth - 1), _leaf(chance)]}
    if kind == 3:
        return {"oneOf": [{"type": "null"}, _array(chance, depth - 1)]}
    if kind == 4:
        return {"allOf": [{"type": "integer", "minimum": chance.randint(0, 50)}, {"maximum": 99}]}
    return {"$ref": chance.choice(["#/$defs/tree", "#/$defs/a~1leaf"])} if kind == 5 else _leaf(chance)
