"""Turns one request's tokens into deltas: reasoning, text and tool calls."""

from collections.abc import Sequence

from stoker_core.protocol import Finish, Logprobs
from stoker_gateway.backend import CallPiece, Chat, Delta, FinishReason, GenerationRequest, TokenLogprob, Usage, joined
from stoker_gateway.chat.parser import CallParser
from stoker_gateway.chat.thinking import Thinking
from stoker_gateway.dispatch.flight import Tokens
from stoker_gateway.text.codec import TextCodec
from stoker_gateway.text.stream import TextStream
from stoker_gateway.text.thought import Thought


def thinking_of(codec: TextCodec, request: GenerationRequest, prompt: Sequence[int]) -> Thinking | None:
    return codec.thinking.after(prompt) if codec.thinking and isinstance(request.prompt, Chat) else None


class Answer:
    def __init__(self, codec: TextCodec, request: GenerationRequest, prompt: Sequence[int]) -> None:
        chat = request.prompt if isinstance(request.prompt, Chat) else None
        self._codec = codec
        self._prompt_tokens = len(prompt)
        self._completion_tokens = 0
        self._min_tokens = request.sampling.min_tokens
        self._calls = None
        if chat and chat.tools.allowed:
            self._calls = CallParser(codec.dialect, chat, is_json=request.schema is not None)
        # A chat's answer starts afresh; a plain prompt's continues it, leading space included.
        markers = list(codec.dialect.marker_ids.values()) if self._calls else []
        self._text = TextStream(codec, [] if chat else prompt, request.stop, markers)
        thinking = thinking_of(codec, request, prompt)
        self._thought = Thought(codec, thinking, may_call=bool(self._calls)) if thinking else None
        self._reasoning_tokens = 0 if chat and codec.thinking else None

    def extend(self, tokens: Tokens) -> Delta:
        """Several tokens at once give what they would one by one, so the answer may end among them."""
        if len(tokens.token_ids) <= 1:
            return self._advance(tokens)
        deltas = []
        for token in tokens.one_by_one():
            deltas.append(self._advance(token))
            if deltas[-1].finish_reason:
                break
        return joined(deltas)

    def _advance(self, tokens: Tokens) -> Delta:
        piece = self._read(tokens)
        cut_short = tokens.finish is Finish.LENGTH and not self._text.stopped
        ended, reasoning, malformed = tokens.finish is not None or self._text.stopped, "", False
        if thought := self._thought:
            piece, reasoning = thought.trim(piece), thought.take(ended=ended)
            self._reasoning_tokens = thought.token_count
        finish_reason: FinishReason | None = "length" if cut_short else "stop" if ended else None
        calls: tuple[CallPiece, ...] = ()
        if self._calls:
            (piece, calls), reply = self._calls.feed(piece, ended=ended), self._calls.reply
            if reply.call_count and (finish_reason == "stop" or (reply.complete and not cut_short)):
                finish_reason = "tool_calls"
            malformed = reply.malformed and finish_reason in ("stop", "tool_calls")
        logprobs = tuple(map(self._describe, tokens.token_ids, tokens.logprobs or ()))
        usage = Usage(self._prompt_tokens, tokens.cached_tokens, self._completion_tokens, self._reasoning_tokens)
        return Delta(piece, usage, tokens.placement, logprobs, finish_reason, reasoning, calls, malformed)

    def _read(self, tokens: Tokens) -> str:
        """The text outside the reasoning, of one token or none."""
        text, thought, piece = self._text, self._thought, ""
        for token_id in tokens.token_ids:
            self._completion_tokens += 1
            # The end-of-turn token counts, but is no text.
            if tokens.finish is not Finish.STOP and not (thought and thought.claims(token_id)):
                piece = text.push(token_id, may_stop=self._completion_tokens > self._min_tokens)
        return piece + text.flush() if tokens.finish and not text.stopped else piece

    def _describe(self, token_id: int, logprobs: Logprobs) -> TokenLogprob:
        token_bytes = self._codec.token_bytes
        top = tuple((token_bytes(other), logprob) for other, logprob in logprobs.top)
        return TokenLogprob(token_bytes(token_id), logprobs.chosen, top)
