"""A request's messages, in the form that chat templates take."""

from collections.abc import Sequence
from typing import Any

import msgspec

from stoker_gateway.backend import ImageUrl
from stoker_gateway.images.errors import refusal
from stoker_gateway.openai_api.schema import MAX_CALLS, MAX_IMAGES, ContentPart, ImageSource, Message, ToolCall
from stoker_gateway.refusals import check_nesting, invalid, unsupported


def read_messages(messages: Sequence[Message]) -> tuple[list[dict[str, Any]], tuple[ImageUrl, ...]]:
    reader = _Reader()
    return [reader.read(message, f"messages[{index}]") for index, message in enumerate(messages)], tuple(reader.images)


class _Reader:
    def __init__(self) -> None:
        self.images: list[ImageUrl] = []
        self._call_ids: set[str] = set()
        self._call_count = 0
        self._unanswered: list[str] = []  # of the last turn that made calls

    def read(self, message: Message, path: str) -> dict[str, Any]:
        if message.role == "function":
            raise unsupported(f"{path}.role", "send a tool's result with the role `tool`")
        if message.function_call:
            raise unsupported(f"{path}.function_call", "send calls in `tool_calls`")
        if message.audio:
            raise unsupported(f"{path}.audio", "messages can only hold text and images")
        reasoning = message.reasoning if isinstance(message.reasoning, str) else None
        # Templates test keys with `is defined`, so absent ones must stay absent. Few of them know `developer`.
        optional = {
            "name": message.name,
            "reasoning_content": reasoning if message.reasoning_content is None else message.reasoning_content,
            "tool_calls": self._calls(message, path) if message.tool_calls else None,
            "tool_call_id": self._answered_id(message, path) if message.role == "tool" else None,
        }
        return {
            "role": "system" if message.role == "developer" else message.role,
            "content": self._content(message.content, f"{path}.content"),
            **{name: value for name, value in optional.items() if value is not None},
        }

    def _calls(self, message: Message, path: str) -> list[dict[str, Any]]:
        if message.role != "assistant":
            raise invalid(f"{path}.tool_calls", "only the assistant makes calls")
        self._call_count += len(message.tool_calls or ())
        if self._call_count > MAX_CALLS:
            raise invalid(f"{path}.tool_calls", f"the messages have more than {MAX_CALLS:,} calls")
        calls = [self._call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(message.tool_calls or ())]
        self._unanswered = [call["id"] for call in calls]
        return calls

    def _call(self, call: ToolCall, path: str) -> dict[str, Any]:
        call_id, arguments = call.id or f"call_{len(self._call_ids)}", call.function.arguments or "{}"
        self._call_ids.add(call_id)
        if not isinstance(arguments, str):
            check_nesting(arguments, f"{path}.function.arguments")
            arguments = msgspec.json.encode(arguments).decode()
        return {"id": call_id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}

    def _answered_id(self, message: Message, path: str) -> str:
        """A result without an id answers the next call that has none yet."""
        call_id = message.tool_call_id or next(iter(self._unanswered), None)
        if call_id is None or call_id not in self._call_ids:
            which = f"the id {call_id[:100]!r}" if call_id else "a call that still needs a result"
            raise invalid(f"{path}.tool_call_id", f"this is a tool's result, but no earlier `tool_calls` has {which}")
        if call_id in self._unanswered:
            self._unanswered.remove(call_id)
        return call_id

    def _content(self, content: str | list[ContentPart] | None, path: str) -> str | list[dict[str, str]]:
        if not isinstance(content, list):
            return content or ""
        parts = [self._part(part, f"{path}[{index}]") for index, part in enumerate(content)]
        return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts

    def _part(self, part: ContentPart, path: str) -> dict[str, str]:
        if part.type not in ("text", "refusal", "image_url"):
            raise unsupported(f"{path}.type", f"only text and image_url parts are supported, not {part.type!r}")
        value = getattr(part, part.type)
        if value is None:
            raise invalid(f"{path}.{part.type}", "it is required")
        if part.type != "image_url":
            return {"type": "text", "text": value}
        if len(self.images) == MAX_IMAGES:
            raise refusal(f"{path}.image_url", "too_many_images", f"is past the limit of {MAX_IMAGES} in a request")
        source = ImageSource(value) if isinstance(value, str) else value
        self.images.append(ImageUrl(source.url, f"{path}.image_url", source.detail == "low"))
        return {"type": "image"}
