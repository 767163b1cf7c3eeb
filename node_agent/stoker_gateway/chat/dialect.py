"""What a family of models must say about its tool calls."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from stoker_gateway.backend import Chat
from stoker_gateway.chat.reply import CallNamer, Reply, json_object
from stoker_gateway.chat.scanner import Scanner, Step

Message = dict[str, Any]

NAME, NUMBER = "\0name\0", "\0number\0"


@dataclass(frozen=True)
class Layout:
    """How calls are written when a grammar writes them: opener, start, (before, arguments, after)..., end."""

    opener: str
    start: str
    before: str  # with `NAME` for the tool's, and perhaps `NUMBER` for any number
    after: str
    separator: str
    end: str


class Dialect(ABC):
    openers: ClassVar[tuple[str, ...]]  # what ends the text and begins the calls
    markers: ClassVar[tuple[str, ...]]  # all that the parser must see, even where they are special tokens
    layout: ClassVar[Layout]
    begins_bare: ClassVar[bool] = False  # whether an answer may begin with calls that no opener announces
    trims: ClassVar[bool] = True  # whether whitespace next to calls and reasoning is the template's

    def __init__(self, added_tokens: Mapping[str, int], template: str) -> None:
        self._template = template
        self.marker_ids = {marker: added_tokens[marker] for marker in self.markers if marker in added_tokens}

    @property
    def call_token_id(self) -> int | None:
        """The token without which the model makes no call, if it has one."""
        return self.marker_ids.get(self.layout.opener)

    def prepare(self, chat: Chat) -> Chat:
        """As this family's templates take it."""
        # Declarations come early in a prompt, so they stay if calls can be ruled out another way: the cache holds.
        hidden = chat.tools.choice == "none" and self.call_token_id is None
        declarations = [] if hidden else [tool.declaration for tool in chat.tools.offered]
        if not declarations and not any("tool_calls" in message for message in chat.messages):
            return chat
        messages, variables = self.write(chat.messages, declarations)
        return replace(chat, messages=messages, template_variables=chat.template_variables | variables)

    def write(self, messages: list[Message], declarations: list[Message]) -> tuple[list[Message], dict[str, object]]:
        """The messages, and the template variables that declare the tools."""
        return list(map(with_argument_objects, messages)), {"tools": declarations or None}

    def call_namer(self, history: list[Message]) -> CallNamer:
        return lambda _name, _written_id: f"call_{secrets.token_hex(12)}"

    @abstractmethod
    def read(self, scanner: Scanner, reply: Reply, *, is_json: bool) -> Step[None]:
        """Parse an answer. One that `is_json` is calls or a JSON text, in whose strings a marker means nothing."""


def calls_as_json(message: Message) -> list[str]:
    """For templates that leave calls out."""
    functions = (call["function"] for call in with_argument_objects(message)["tool_calls"])
    return [json.dumps(function, ensure_ascii=False) for function in functions]


def with_text(message: Message, before: str = "", after: str = "") -> Message:
    """Without its calls, and with more text around its content."""
    content = message["content"]
    if isinstance(content, str):
        content = before + content + after
    else:
        content = [{"type": "text", "text": before}, *content, {"type": "text", "text": after}]
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def with_argument_objects(message: Message) -> Message:
    """Templates print arguments with `tojson`, which would quote a string a second time."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        written = call["function"]["arguments"]
        arguments = json_object(written)
        calls.append(call | {"function": call["function"] | {"arguments": written if arguments is None else arguments}})
    return message | {"tool_calls": calls}
