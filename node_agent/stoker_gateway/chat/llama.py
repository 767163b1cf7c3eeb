"""Llama 3 and 4, whose calls are the whole answer, as JSON or as a Python list, with or without a marker."""

from dataclasses import replace

from stoker_gateway.chat.dialect import NAME, Dialect, Layout, Message
from stoker_gateway.chat.json_calls import read_json_calls
from stoker_gateway.chat.python_calls import read_python_calls
from stoker_gateway.chat.reply import Reply
from stoker_gateway.chat.scanner import Scanner, Step

_START, _CLOSE = "<|python_start|>", "<|python_end|>"


class Llama4(Dialect):
    openers = ("<|python_tag|>", _START)
    markers = (*openers, _CLOSE)
    layout = Layout("", "", f'{{"name": "{NAME}", "parameters": ', "}", "", "")
    begins_bare = True

    def read(self, scanner: Scanner, reply: Reply, *, is_json: bool) -> Step[None]:
        reply.say((yield from scanner.spaces()))
        if (yield from scanner.peek()) in ("{", "["):
            yield from _read_calls(scanner, reply, "")
        while opener := (yield from scanner.until(() if is_json else self.openers, reply.say)):
            yield from _read_calls(scanner, reply, opener)


class Llama3(Llama4):
    layout = replace(Llama4.layout, separator="; ")

    def write(self, messages: list[Message], declarations: list[Message]) -> tuple[list[Message], dict[str, object]]:
        """Its templates take one call in a turn, so each gets its own, just before its result."""
        turns: list[Message] = []
        waiting: list[Message] = []
        for message in messages:
            if message["role"] == "tool":
                ids = [turn["tool_calls"][0]["id"] for turn in waiting]
                due = ids.index(message["tool_call_id"]) + 1 if message["tool_call_id"] in ids else 0
            else:
                due = len(waiting)
            turns += waiting[:due]
            del waiting[:due]
            if "tool_calls" in message:
                waiting = [message | {"tool_calls": [call]} for call in message["tool_calls"]]
            else:
                turns.append(message)
        return super().write(turns + waiting, declarations)


def _read_calls(scanner: Scanner, reply: Reply, opener: str) -> Step[None]:
    scanner.start_record(opener)
    calls_before = reply.call_count
    yield from scanner.spaces()
    if opener == _START and (yield from scanner.peek()) not in ("{", "["):  # the text, which the calls follow
        scanner.end_record()
        yield from scanner.until((_CLOSE,), reply.say)
        scanner.start_record()
        yield from scanner.spaces()
    listed = bool((yield from scanner.take("[")))
    yield from scanner.spaces()
    if listed and (yield from scanner.peek()) != "{":
        yield from read_python_calls(scanner, reply, announced=bool(opener))
    else:
        yield from read_json_calls(scanner, reply, announced=bool(opener), listed=listed)
    if reply.call_count > calls_before:
        yield from scanner.spaces()
        yield from scanner.take(_CLOSE)
