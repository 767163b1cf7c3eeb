"""Families that announce JSON calls with a tag: Hermes and Qwen, Granite, and any model that knows no tools."""

import json
from itertools import groupby
from typing import ClassVar

from stoker_gateway.chat.dialect import NAME, Dialect, Layout, Message, calls_as_json, with_text
from stoker_gateway.chat.json_calls import read_json_calls
from stoker_gateway.chat.reply import Reply
from stoker_gateway.chat.scanner import Scanner, Step

OPEN, CLOSE, GRANITE_OPEN = "<tool_call>", "</tool_call>", "<|tool_call|>"
_BEFORE = f'{{"name": "{NAME}", "arguments": '
_BARE_FUNCTION: Message = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
_INSTRUCTION = """You can call these tools:
<tools>
{tools}
</tools>
To call one, write this, once for each call, and wait for its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


class Hermes(Dialect):
    openers: ClassVar[tuple[str, ...]] = (OPEN,)
    markers: ClassVar[tuple[str, ...]] = (OPEN, CLOSE)
    layout = Layout(OPEN, "\n", _BEFORE, "}", f"\n{CLOSE}\n{OPEN}\n", f"\n{CLOSE}")

    def write(self, messages: list[Message], declarations: list[Message]) -> tuple[list[Message], dict[str, object]]:
        """An empty list, since only the template for tools may know how to print earlier calls."""
        if "tool.description" in self._template:  # Hermes's own, which fails on a tool that leaves these out
            declarations = [each | {"function": _BARE_FUNCTION | each["function"]} for each in declarations]
        return super().write(messages, declarations)[0], {"tools": declarations}

    def read(self, scanner: Scanner, reply: Reply, *, is_json: bool) -> Step[None]:
        if self.begins_bare and not is_json and (yield from scanner.take("[")):
            scanner.start_record("[")
            yield from read_json_calls(scanner, reply, announced=False, listed=True)
        opener = yield from (scanner.take(*self.openers) if is_json else scanner.until(self.openers, reply.say))
        while opener:
            scanner.start_record(opener)
            calls_before = reply.call_count
            yield from scanner.spaces()
            yield from read_json_calls(scanner, reply, announced=True, listed=bool((yield from scanner.take("["))))
            if reply.call_count > calls_before or not reply.malformed:
                yield from scanner.spaces()
                yield from scanner.take(CLOSE)
            opener = yield from scanner.until(self.openers, reply.say)
        yield from scanner.until((), reply.say)


class Granite(Hermes):
    openers = (GRANITE_OPEN, OPEN)  # the smaller models often spell out the second, or write neither
    markers = (GRANITE_OPEN, OPEN, CLOSE)
    layout = Layout(GRANITE_OPEN, "[", _BEFORE, "}", ", ", "]")
    begins_bare = True

    @property
    def call_token_id(self) -> None:
        return None

    def write(self, messages: list[Message], declarations: list[Message]) -> tuple[list[Message], dict[str, object]]:
        """Its templates print each message's role and content, and nothing else."""
        written = []
        for message in messages:
            if "tool_calls" in message:
                written.append(with_text(message, after=f"{GRANITE_OPEN}[{', '.join(calls_as_json(message))}]"))
            else:
                written.append(message | {"role": "tool_response"} if message["role"] == "tool" else message)
        return written, {"tools": declarations or None}


class Instructed(Hermes):
    """For a template that has no tools, or has them in a format that is not parsed here: all goes in the text."""

    @property
    def call_token_id(self) -> None:
        return None

    def write(self, messages: list[Message], declarations: list[Message]) -> tuple[list[Message], dict[str, object]]:
        written: list[Message] = []
        for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
            turns = list(group)
            written += [_results_turn(turns)] if are_results else map(_with_calls_in_text, turns)
        if declarations:
            tools = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in declarations)
            instruction = _INSTRUCTION.format(tools=tools)
            if written[0]["role"] == "system":
                written[0] = with_text(written[0], after=f"\n\n{instruction}")
            else:
                written.insert(0, {"role": "system", "content": instruction})
        return written, {}


def _with_calls_in_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = "\n".join(f"{OPEN}\n{call}\n{CLOSE}" for call in calls_as_json(message))
    return with_text(message, after=f"\n{calls}" if message["content"] else calls)


def _results_turn(results: list[Message]) -> Message:
    """One turn for all, since many templates insist that the roles alternate."""
    contents = [with_text(result, "<tool_response>\n", "\n</tool_response>")["content"] for result in results]
    if all(isinstance(content, str) for content in contents):
        return {"role": "user", "content": "\n".join(contents)}
    lists = ([{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents)
    return {"role": "user", "content": [part for parts in lists for part in parts]}
