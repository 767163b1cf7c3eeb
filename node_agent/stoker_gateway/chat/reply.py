"""Collects the text and the tool calls that a parser finds in one answer."""

from collections.abc import Callable

import msgspec

from stoker_gateway.backend import CallPiece, Tools, joined_calls

CallNamer = Callable[[str, str], str]  # from a tool's name and the id that the model wrote, if any, to the call's id


def json_object(text: str) -> dict[str, object] | None:
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None


class Reply:
    def __init__(self, tools: Tools, name_call: CallNamer, *, trims: bool) -> None:
        """With `trims`, the whitespace next to a call is layout, which the template will write again."""
        self.tool_names = frozenset(tool.name for tool in tools.allowed)
        self.call_count = 0
        self.malformed = False
        self.complete = False  # it has the one call that was allowed, and takes nothing more
        self._parallel = tools.parallel
        self._name_call = name_call
        self._trims = trims
        self._text = ""
        self._spaces = ""  # held back until it is clear that no call follows them
        self._after_call = False
        self._pieces: list[CallPiece] = []
        self._arguments: list[str] = []

    def say(self, text: str) -> None:
        if self.complete:
            return
        if not self._trims:
            self._text += text
            return
        text = text.lstrip() if self._after_call else self._spaces + text
        said = text.rstrip()
        self._text += said
        self._spaces = text[len(said) :]
        self._after_call &= not said

    def open_call(self, name: str, written_id: str = "") -> None:
        if not self.complete:
            self._pieces.append(CallPiece(self.call_count, "", self._name_call(name, written_id), name))
            self.call_count += 1
            self._spaces, self._after_call, self._arguments = "", True, []

    def add_arguments(self, text: str) -> None:
        if text and not self.complete:
            self._arguments.append(text)
            self._pieces.append(CallPiece(self.call_count - 1, text))

    def close_call(self, *, whole: bool) -> None:
        if self.complete:
            return
        if whole and not self._arguments:
            self.add_arguments("{}")
        self.malformed |= json_object("".join(self._arguments)) is None
        self.complete = not self._parallel

    def reject(self, text: str) -> None:
        """`text` began as a call and is none. The client gets it as it was written."""
        self.malformed |= not self.complete
        self.say(text)

    def take(self, *, ended: bool) -> tuple[str, tuple[CallPiece, ...]]:
        """What is new."""
        taken = self._text + self._spaces * ended, joined_calls(self._pieces) if self._pieces else ()
        self._text, self._pieces = "", []
        return taken
