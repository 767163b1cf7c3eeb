"""Takes an answer's tool calls apart from its text, as it is written."""

from stoker_gateway.backend import CallPiece, Chat
from stoker_gateway.chat.dialect import Dialect
from stoker_gateway.chat.reply import Reply
from stoker_gateway.chat.scanner import Scanner


class CallParser:
    def __init__(self, dialect: Dialect, chat: Chat, *, is_json: bool = False) -> None:
        self.reply = Reply(chat.tools, dialect.call_namer(chat.messages), trims=dialect.trims)
        self._scanner = Scanner()
        self._steps = dialect.read(self._scanner, self.reply, is_json=is_json)

    def feed(self, text: str, *, ended: bool) -> tuple[str, tuple[CallPiece, ...]]:
        """The text and the pieces of calls that are now certain."""
        self._scanner.feed(text, ended=ended)
        next(self._steps, None)
        return self.reply.take(ended=ended)
