"""Takes an answer's reasoning apart from the rest. It goes by tokens, so a tag that is spelled out is only text."""

from stoker_gateway.chat.thinking import Thinking
from stoker_gateway.text.codec import TextCodec
from stoker_gateway.text.stream import TextStream


class Thought:
    def __init__(self, codec: TextCodec, thinking: Thinking, *, may_call: bool) -> None:
        self._thinking = thinking
        self._call_token_id = codec.dialect.call_token_id if may_call else None
        self._trims = codec.dialect.trims
        self._stream = TextStream(codec, [], (), list(codec.dialect.marker_ids.values()))
        self._inside = thinking.begun
        self._may_begin = not thinking.begun
        self._text = ""
        self._any_taken = False
        self._trims_answer = False
        self.token_count = 0

    def claims(self, token_id: int) -> bool:
        """Whether the answer's next token belongs to the reasoning."""
        if self._may_begin:
            self._may_begin, self._inside = False, token_id == self._thinking.open_id
        elif not self._inside:
            return False
        elif token_id == self._thinking.close_id or self._begins_calls(token_id):
            self._text += self._stream.flush()
            self._inside, self._trims_answer = False, self._trims
            self.token_count += token_id == self._thinking.close_id
            return token_id == self._thinking.close_id
        elif token_id != self._thinking.open_id:
            self._text += self._stream.push(token_id)
        self.token_count += self._inside
        return self._inside

    def _begins_calls(self, token_id: int) -> bool:
        """A model may go straight to its calls. Where a tag has its own line, one within a line is only spoken of."""
        at_line_start = self._text.endswith("\n") or not (self._text or self._any_taken)
        return token_id == self._call_token_id and (at_line_start or not self._trims)

    def take(self, *, ended: bool) -> str:
        """The reasoning that is new."""
        text = self._text + self._stream.flush() if ended else self._text
        if self._trims and not self._any_taken:
            text = text.lstrip("\n")
        taken = text.rstrip("\n") if self._trims else text
        self._text = text[len(taken) :]
        self._any_taken |= bool(taken)
        return taken

    def trim(self, answer_text: str) -> str:
        """Drop the newlines that part the answer from the reasoning."""
        if self._trims_answer:
            answer_text = answer_text.lstrip("\n")
            self._trims_answer = not answer_text
        return answer_text
