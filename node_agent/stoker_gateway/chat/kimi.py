"""Kimi K2 and K2.5. A call's id is all that names its tool: `functions.NAME:INDEX`."""

import re
from typing import Any

from stoker_gateway.chat.dialect import NAME, NUMBER, Dialect, Layout, Message, with_argument_objects
from stoker_gateway.chat.reply import CallNamer, Reply
from stoker_gateway.chat.scanner import Scanner, Step
from stoker_gateway.chat.typescript import declare_in_typescript

SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_ID_CHARACTERS = re.compile(r"[^<\s]*")
_INDEX = re.compile(r"[0-9]{1,9}")
_QUOTES_ARGUMENTS, _TAKES_TEXT = re.compile(r"arguments\W*tojson"), re.compile(r"arguments\W*is string")


class Kimi(Dialect):
    openers = (SECTION, _CALL)
    markers = (SECTION, _SECTION_END, _CALL, _ARGUMENTS, _CALL_END)
    layout = Layout(SECTION, "", f"{_CALL}functions.{NAME}:{NUMBER}{_ARGUMENTS}", _CALL_END, "", _SECTION_END)
    trims = False

    def write(self, messages: list[Message], declarations: list[Message]) -> tuple[list[Message], dict[str, object]]:
        """The model imitates the ids that it sees, so those from other servers are rewritten."""
        numbering, new_ids, written = _Numbering(), {}, []
        for message in messages:
            if "tool_calls" in message:
                calls = []
                for call in message["tool_calls"]:
                    new_ids[call["id"]] = numbering.name_call(call["function"]["name"], call["id"])
                    calls.append(call | {"id": new_ids[call["id"]]})
                written.append(message | {"tool_calls": calls})
            elif message["role"] == "tool":  # a `name` would take the place of the role
                result = {key: value for key, value in message.items() if key != "name"}
                written.append(result | {"tool_call_id": new_ids[message["tool_call_id"]]})
            else:
                written.append(message)
        if _QUOTES_ARGUMENTS.search(self._template) and not _TAKES_TEXT.search(self._template):  # as K2's first did
            written = list(map(with_argument_objects, written))
        if not declarations:
            return written, {}
        declarations = _with_sorted_keys(declarations)
        return written, {"tools": declarations, "tools_ts_str": declare_in_typescript(declarations)}

    def call_namer(self, history: list[Message]) -> CallNamer:
        numbering = _Numbering()
        for message in history:
            for call in message.get("tool_calls", ()):
                numbering.name_call(call["function"]["name"], call["id"])
        return numbering.name_call

    def read(self, scanner: Scanner, reply: Reply, *, is_json: bool) -> Step[None]:
        opener = yield from (scanner.take(*self.openers) if is_json else scanner.until(self.openers, reply.say))
        while opener:
            yield from _read_section(scanner, reply, opener)
            opener = yield from scanner.until(self.openers, reply.say)
        yield from scanner.until((), reply.say)


class _Numbering:
    def __init__(self) -> None:
        self._next = 0

    def name_call(self, name: str, written_id: str) -> str:
        """An index that only skips ahead is kept: the conversation was cut short, and the rest is still cached."""
        written_name, written_index = _parts_of(written_id)
        index = max(self._next, written_index if written_name == name else 0)
        self._next = index + 1
        return f"functions.{name}:{index}"


def _parts_of(call_id: str) -> tuple[str, int]:
    """The tool's name and the index."""
    text = call_id.removeprefix("functions.")
    name, colon, index = text.rpartition(":")
    return (name, int(index)) if colon and _INDEX.fullmatch(index) else (text, 0)


def _read_section(scanner: Scanner, reply: Reply, mark: str) -> Step[None]:
    scanner.start_record(mark)
    if mark == SECTION:
        yield from scanner.spaces()
        if not (mark := (yield from scanner.take(_CALL, _SECTION_END))):
            reply.reject(scanner.end_record())
    while mark == _CALL:
        yield from _read_call(scanner, reply)
        yield from scanner.spaces()
        mark = yield from scanner.take(_CALL, _SECTION_END)
        scanner.start_record(mark)
    scanner.end_record()


def _read_call(scanner: Scanner, reply: Reply) -> Step[None]:
    yield from scanner.spaces()
    written_id = yield from scanner.word(_ID_CHARACTERS)
    yield from scanner.spaces()
    name, _ = _parts_of(written_id)
    is_call = name and (yield from scanner.take(_ARGUMENTS))
    written = scanner.end_record()
    if not is_call:
        reply.reject(written)
        reply.say((yield from scanner.until((_CALL_END,), reply.say)))
        return
    reply.open_call(name, written_id)
    yield from scanner.spaces()
    yield from scanner.value(reply.add_arguments)
    yield from scanner.spaces()
    reply.close_call(whole=bool((yield from scanner.until((_CALL_END,), reply.add_arguments))))


def _with_sorted_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    return list(map(_with_sorted_keys, value)) if isinstance(value, list) else value
