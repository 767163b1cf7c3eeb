"""Calls that are written as `{"name": ..., "arguments": ...}`: one, several in a row, or a list."""

import json

from stoker_gateway.chat.reply import Reply
from stoker_gateway.chat.scanner import Scanner, Step

_ARGUMENT_KEYS = ("arguments", "parameters")


def read_json_calls(scanner: Scanner, reply: Reply, *, announced: bool, listed: bool) -> Step[None]:
    """Read from just after the `[` of a list, or from the first call. The scanner must be recording.

    Unless a marker `announced` them, only an offered tool's name with arguments makes an object a call.
    """
    yield from scanner.spaces()
    if announced and listed and (yield from scanner.take("]")):
        scanner.end_record()
        return
    while True:
        call = _Call(scanner, reply, announced)
        whole = yield from call.read()
        written = scanner.end_record()
        if not call.opened:
            (reply.reject if announced else reply.say)(written)
            return
        reply.close_call(whole=whole)
        yield from scanner.spaces()
        if listed and (yield from scanner.take("]")):
            return
        separator = yield from scanner.take(",", ";")
        yield from scanner.spaces()
        if (yield from scanner.peek()) != "{":
            if separator and listed:
                yield from scanner.take("]")
            return
        scanner.start_record()


class _Call:
    def __init__(self, scanner: Scanner, reply: Reply, announced: bool) -> None:
        self._scanner = scanner
        self._reply = reply
        self._announced = announced
        self._name = ""
        self._arguments: list[str] | None = None  # what of them has to wait for the name
        self._strays: list[str] = []  # its other fields, as written
        self.opened = False

    def read(self) -> Step[bool]:
        """Say whether the object closed."""
        whole = yield from self._read_fields()
        if self.opened and self._strays and self._arguments is None:  # the model put them beside the name
            self._reply.add_arguments("{" + "".join(self._strays) + "}" * whole)
        return whole

    def _read_fields(self) -> Step[bool]:
        scanner = self._scanner
        mark = yield from scanner.take("{")
        while mark in ("{", ","):
            yield from scanner.spaces()
            key = yield from scanner.string()
            yield from scanner.spaces()
            if key is None or not (yield from scanner.take(":")):
                return False
            yield from scanner.spaces()
            if not (yield from self._read_field(key)):
                return False
            yield from scanner.spaces()
            mark = yield from scanner.take(",", "}")
        return mark == "}"

    def _read_field(self, key: str) -> Step[bool]:
        scanner = self._scanner
        if key == "name" and not self._name:
            name = yield from scanner.string()
            if not name or not (self._announced or name in self._reply.tool_names):
                return False
            self._name = name
            self._pass_on()
            return True
        if key in _ARGUMENT_KEYS and self._arguments is None:
            return (yield from self._read_arguments())
        if key in ("type", "id") and (self._announced or self.opened or key == "type"):
            return (yield from scanner.value(lambda _: None))
        if not (self._announced or self.opened):
            return False
        self._strays.append(f"{', ' * bool(self._strays)}{json.dumps(key, ensure_ascii=False)}: ")
        return (yield from scanner.value(self._strays.append))

    def _read_arguments(self) -> Step[bool]:
        self._arguments = []
        self._pass_on()
        if (yield from self._scanner.take("null")):
            return True
        if (yield from self._scanner.peek()) != '"':
            return (yield from self._scanner.value(self._add_arguments))
        encoded = yield from self._scanner.string()  # as OpenAI's own answers have them
        self._add_arguments(encoded or "")
        return encoded is not None

    def _add_arguments(self, text: str) -> None:
        assert self._arguments is not None
        self._arguments.append(text)
        self._pass_on()

    def _pass_on(self) -> None:
        if not self.opened and self._name and (self._announced or self._arguments is not None):
            self._reply.open_call(self._name)
            self.opened = True
        if self.opened and self._arguments:
            self._reply.add_arguments("".join(self._arguments))
            self._arguments.clear()
