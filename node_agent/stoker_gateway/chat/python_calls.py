"""Calls that are written as a Python list, `[f(a="x"), g(n=2)]`. They are parsed, never evaluated."""

import ast
import json
import re
import warnings

from stoker_gateway.chat.reply import Reply
from stoker_gateway.chat.scanner import Scanner, Step

_NAME = re.compile(r"[\w.:/$-]*")
_IN_LITERAL = re.compile(r"[^\"'()\[\]{},<]*")
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def read_python_calls(scanner: Scanner, reply: Reply, *, announced: bool) -> Step[None]:
    """Read from just after the `[`. The scanner must be recording."""
    while True:
        yield from scanner.spaces()
        name = yield from scanner.word(_NAME)
        is_call = name and (announced or name in reply.tool_names) and (yield from scanner.take("("))
        written = scanner.end_record()
        if not is_call:
            (reply.reject if announced else reply.say)(written)
            return
        reply.open_call(name)
        whole = yield from _read_keywords(scanner, reply)
        reply.close_call(whole=whole)
        if not whole:
            return
        yield from scanner.spaces()
        separator = yield from scanner.take(",")
        yield from scanner.spaces()
        if (yield from scanner.take("]")) or not separator:
            return
        scanner.start_record()
        announced = True


def _read_keywords(scanner: Scanner, reply: Reply) -> Step[bool]:
    """Each is passed on once it is whole. One that cannot be read stays in the arguments as it was written."""
    lead = "{"
    while True:
        yield from scanner.spaces()
        if (yield from scanner.take(")")):
            reply.add_arguments("{}" if lead == "{" else "}")
            return True
        scanner.start_record()
        key = yield from scanner.word(_NAME)
        yield from scanner.spaces()
        literal = (yield from _read_literal(scanner)) if key and (yield from scanner.take("=")) else None
        value, written = literal and _as_json(literal), scanner.end_record()
        if not value:
            reply.add_arguments(lead + written)
            return False
        reply.add_arguments(f"{lead}{json.dumps(key, ensure_ascii=False)}: {value}")
        lead = ", "
        yield from scanner.take(",")


def _read_literal(scanner: Scanner) -> Step[str | None]:
    pieces: list[str] = []
    depth = 0
    while True:
        yield from scanner.run(_IN_LITERAL, pieces.append)
        if quote := (yield from scanner.take('"""', "'''", '"', "'")):
            pieces.append(quote)
            while (mark := (yield from scanner.until((quote, "\\"), pieces.append))) == "\\":
                pieces += mark, (yield from scanner.character())
            pieces.append(mark)
            continue
        character = yield from scanner.peek()
        if character in ("", "<") or (depth == 0 and character in ",)]}"):
            return "".join(pieces) if character in (",", ")") else None
        depth += (character in "([{") - (character in ")]}")
        pieces.append((yield from scanner.character()))


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _as_json(literal: str) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as `\d`, which Python keeps as written
            value = ast.literal_eval(_JsonConstants().visit(ast.parse(literal.strip(), mode="eval")))
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
