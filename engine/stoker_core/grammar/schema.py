"""Turns a JSON Schema into a rule of a grammar, and checks grammars without a tokenizer.

Both functions block, mostly without the GIL, and remember their answers. They are safe to call from any thread.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stoker_core.grammar.keywords import MAX_DEPTH, SchemaError, reduce_schema
from stoker_core.protocol import MAX_GRAMMAR_CHARACTERS
from stoker_core.recent import Recent

__all__ = ["MAX_SCHEMA_BYTES", "PARSER_LIMITS", "SchemaError", "cause_of", "check_grammar", "json_rule"]

MAX_SCHEMA_BYTES = 256 * 1024  # as compact JSON, descriptions included
PARSER_LIMITS = LLParserLimits(verbose_errors=False)  # its defaults bound the work of a compilation and of each mask

# Once between any two parts of a value: enough for an indented layout, and too little to get lost in.
_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,20}"}}
_CAUSE_CHARACTERS = 300
_PLAINER = {
    "oneOf constraints are not supported": "`oneOf` cannot be enforced where its choices may overlap; use `anyOf`",
    "Current row has": "it has too many alternatives at one point",
    "NoExtension": "nothing satisfies it from here on",
}

_answers: Recent[str | SchemaError] = Recent(most_entries=4096, most_size=32 * 2**20)


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right-hand side of a Lark rule that matches the schema's values, with no whitespace before or after."""
    try:
        text = msgspec.json.encode(dict(schema))
    except RecursionError:
        raise SchemaError(f"the schema nests more than {MAX_DEPTH} levels deep") from None
    except (TypeError, ValueError) as error:
        raise SchemaError(f"the schema is not JSON: {error}") from None
    if len(text) > MAX_SCHEMA_BYTES:
        raise SchemaError(f"the schema has {len(text)} bytes, and the limit is {MAX_SCHEMA_BYTES}")
    return _remembered(b"schema", text, lambda: _rule_for(dict(schema)))


def check_grammar(lark: str) -> None:
    """A worker may still refuse it, if it names tokens that the model lacks."""
    if len(lark) > MAX_GRAMMAR_CHARACTERS:
        raise SchemaError(f"the grammar has {len(lark)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}")
    try:
        text = lark.encode()
    except UnicodeEncodeError:
        raise SchemaError("the grammar is not valid Unicode") from None

    def check() -> str:
        if error := LLMatcher.validate_grammar(lark, limits=PARSER_LIMITS):
            raise SchemaError(cause_of(error))
        return ""

    _remembered(b"grammar", text, check)


def cause_of(error: str) -> str:
    """An error of llguidance, without its listing of a grammar that the client never saw."""
    cause = re.split(r"\n\s*(?:\d+ \||<non-verbose|<backtrace)", error)[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(cause.split()))
    return next((plain for written, plain in _PLAINER.items() if written in cause), cause[:_CAUSE_CHARACTERS])


def _remembered(kind: bytes, text: bytes, work: Callable[[], str]) -> str:
    key = hashlib.blake2b(text, person=kind).digest()
    if (answer := _answers.get(key)) is None:
        try:
            answer = work()
        except SchemaError as error:
            answer = SchemaError(str(error))  # without the traceback, which holds the schema
        _answers.put(key, answer, len(str(answer)))
    if isinstance(answer, SchemaError):
        raise SchemaError(str(answer))
    return answer


def _rule_for(schema: dict[str, Any]) -> str:
    rule = "%json " + msgspec.json.encode(reduce_schema(schema) | _OPTIONS).decode()
    matcher = LLMatcher(_bytes_only(), f"start: {rule}", log_level=0, limits=PARSER_LIMITS)
    matcher.compute_bitmask()  # which finds a schema that no value can begin to satisfy
    if matcher.is_error():
        raise SchemaError(cause_of(matcher.get_error()))
    return rule


@cache
def _bytes_only() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])
