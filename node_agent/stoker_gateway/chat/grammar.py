"""The grammar that holds an answer to what was asked, in llguidance's Lark dialect."""

import json
import re
from dataclasses import replace

from stoker_core.grammar.schema import SchemaError, check_grammar, json_rule
from stoker_gateway.backend import Schema, Tool, Tools
from stoker_gateway.chat.dialect import NAME, NUMBER, Dialect
from stoker_gateway.chat.thinking import Thinking
from stoker_gateway.refusals import invalid_schema

_TERMINALS = [r"TEXT: /(?s:.*)/", r"PROSE: /([^{\[\s](?s:.*))?/", r"GAP: /\n{1,2}/", r"NUMBER: /[0-9]{1,6}/"]


def needs_grammar(tools: Tools, schema: Schema | None) -> bool:
    allowed = tools.allowed
    narrowed = tools.only is not None and len(allowed) < len(tools.offered)
    bound = tools.choice == "required" or narrowed or any(tool.strict for tool in allowed)
    return schema is not None or bool(allowed and bound)


def answer_grammar(dialect: Dialect, tools: Tools, schema: Schema | None, thinking: Thinking | None) -> str:
    """Blocks. Raises `RequestError` for a schema that cannot be enforced. Reasoning is left free."""
    grammar = _grammar(dialect, tools, schema, thinking)
    try:
        check_grammar(grammar)
    except SchemaError as error:
        # Schemas that can each be enforced may be too much together, and only the strict ones were promised.
        loose = tuple(
            tool if tool.strict else replace(tool, arguments=replace(tool.arguments, value={}))
            for tool in tools.offered
        )
        if loose != tools.offered:
            return answer_grammar(dialect, replace(tools, offered=loose), schema, thinking)
        raise invalid_schema(schema.param if schema and not tools.allowed else "tools", str(error)) from None
    return grammar


def _grammar(dialect: Dialect, tools: Tools, schema: Schema | None, thinking: Thinking | None) -> str:
    rules, answers = [], []
    if schema and tools.choice != "required":
        rules.append(f"value: {_rule_of(schema)}")
        answers.append("value")
    if tools.allowed:
        rules += _call_rules(dialect, tools)
        answers.append(f"{_spelled(dialect, dialect.layout.opener)} calls")
        if tools.choice == "auto" and not schema:
            answers += _text_first(dialect, rules)
    thought, gap = "", "GAP?" if dialect.trims else ""
    if thinking and thinking.begun:
        thought = f"TEXT <[{thinking.close_id}]> {gap} "
    elif thinking:
        thought = f"(<[{thinking.open_id}]> TEXT <[{thinking.close_id}]> {gap})? "
    return "\n".join([f"start: {thought}answer", f"answer: {' | '.join(answers)}", *rules, *_TERMINALS, ""])


def _call_rules(dialect: Dialect, tools: Tools) -> list[str]:
    """`calls` is all that follows the opener."""
    layout, rules, calls = dialect.layout, [], []
    for number, tool in enumerate(tools.allowed):
        rules.append(f"arguments_{number}: {_arguments_rule(tool)}")
        calls.append(f"{_spelled(dialect, layout.before.replace(NAME, tool.name))} arguments_{number}")
    start, after, separator, end = (
        _spelled(dialect, text) for text in (layout.start, layout.after, layout.separator, layout.end)
    )
    more = f"({separator} call)*" if tools.parallel else ""
    return [f"calls: {start} call {more} {end}", f"call: ({' | '.join(calls)}) {after}", *rules]


def _text_first(dialect: Dialect, rules: list[str]) -> list[str]:
    """Any text, and calls as soon as it holds an opener, whether as a token or spelled out."""
    text = "PROSE" if dialect.begins_bare else "TEXT"
    answers = [text, "calls"] if dialect.begins_bare and dialect.layout.opener else [text]
    for number, opener in enumerate(dialect.openers):
        if opener in dialect.marker_ids:
            answers.append(f"{text} <[{dialect.marker_ids[opener]}]> calls")
        rules.append(f"spelled_{number}[lazy]: {text} {json.dumps(opener)}")
        answers.append(f"spelled_{number} calls")
    return answers


def _spelled(dialect: Dialect, text: str) -> str:
    """A marker that has a token must be that token."""
    symbols = {marker: f"<[{token_id}]>" for marker, token_id in dialect.marker_ids.items()} | {NUMBER: "NUMBER"}
    pieces = re.split(f"({'|'.join(map(re.escape, symbols))})", text)
    return " ".join(symbols.get(piece) or json.dumps(piece) for piece in pieces if piece)


def _arguments_rule(tool: Tool) -> str:
    try:
        return json_rule(tool.arguments.value | {"type": "object"})
    except SchemaError as error:
        if tool.strict:
            raise invalid_schema(tool.arguments.param, str(error)) from None
        return json_rule({"type": "object"})  # the client asked for a call, and made no such demand of its arguments


def _rule_of(schema: Schema) -> str:
    try:
        return json_rule(schema.value)
    except SchemaError as error:
        raise invalid_schema(schema.param, str(error)) from None
