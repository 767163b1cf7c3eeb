"""Turns a server's chunks into deltas."""

import secrets
from dataclasses import replace

import msgspec

from stoker_gateway.backend import CallPiece, Delta, FinishReason, Placement, TokenLogprob, Usage
from stoker_gateway.external.chunks import FINISH_REASONS, CallChunk, Chunk, Logprobs, ServerError, Token


class Answer:
    """Servers tell some counts only at the end. Until then a delta's usage has less, and never more."""

    def __init__(self, placement: Placement, top_logprobs: int, cached_tokens: int | None = None) -> None:
        """`cached_tokens` are the prefill server's, where the decode server would count the transfer as a hit."""
        self._placement = placement
        self._top_logprobs = top_logprobs
        self._cached_tokens = cached_tokens
        self._usage = Usage(0, 0, 0)
        self._pieces = 0  # they stand in for tokens until the server counts, though one token may make several
        self._is_counted = False
        self._calls: dict[int, list[str]] = {}  # the pieces of their arguments, by the server's index
        self._finish_reason: FinishReason = "stop"

    def take(self, chunk: Chunk) -> Delta | None:
        """None if it says nothing. The finish is held back, since the usage follows it."""
        choice = chunk.choice
        self._finish_reason = FINISH_REASONS.get(choice.finish_reason or "", self._finish_reason)
        said = choice.delta
        text = choice.text or (said and said.content) or ""
        reasoning = (said and (said.reasoning_content or said.reasoning)) or ""
        calls = tuple(filter(None, map(self._piece, (said and said.tool_calls) or ())))
        logprobs = self._logprobs(choice.logprobs) if choice.logprobs else ()
        says = bool(text or reasoning or calls or logprobs)
        self._pieces += says
        self._count(chunk)
        if not says:
            return None
        return Delta(text, self._usage, self._placement, logprobs, reasoning=reasoning, calls=calls, provisional=True)

    def end(self) -> Delta:
        reason = "tool_calls" if self._calls and self._finish_reason == "stop" else self._finish_reason
        malformed = reason != "length" and not all(_parses("".join(pieces)) for pieces in self._calls.values())
        return Delta("", self._usage, self._placement, finish_reason=reason, malformed_call=malformed)

    def _count(self, chunk: Chunk) -> None:
        usage, prompt, cached, output, reasoning = self._usage, 0, 0, 0, None
        if timings := chunk.timings:
            cached, output = max(0, timings.cache_n), timings.predicted_n
            prompt = cached + timings.prompt_n if timings.prompt_n > 0 else 0
        if counts := chunk.usage:
            prompt, output = counts.prompt_tokens or prompt, counts.completion_tokens or output
            cached, details = counts.cached_tokens or cached, counts.completion_tokens_details
            reasoning = (details and details.reasoning_tokens) or counts.reasoning_tokens
        prompt = max(prompt, usage.prompt_tokens)
        cached = cached if self._cached_tokens is None else self._cached_tokens
        self._is_counted |= output > 0
        self._usage = Usage(
            prompt,
            min(prompt, max(cached, usage.cached_tokens)),
            max(output if self._is_counted else self._pieces, usage.completion_tokens),
            reasoning or usage.reasoning_tokens,
        )

    def _piece(self, call: CallChunk) -> CallPiece | None:
        index, function = call.index or 0, call.function
        name, arguments = (function and function.name) or "", (function and function.arguments) or ""
        is_first = index not in self._calls
        if is_first and not name:
            if arguments:
                raise ServerError("sent a tool call with no name")
            return None
        self._calls.setdefault(index, []).append(arguments)
        piece = CallPiece(list(self._calls).index(index), arguments)
        return replace(piece, id=call.id or f"call_{secrets.token_hex(12)}", name=name) if is_first else piece

    def _logprobs(self, logprobs: Logprobs) -> tuple[TokenLogprob, ...]:
        tokens = logprobs.content
        if tokens is None:
            texts = logprobs.tokens or []
            rows = zip(texts, logprobs.token_logprobs or (), logprobs.top_logprobs or [None] * len(texts), strict=False)
            tokens = [
                Token(text, logprob, top_logprobs=[Token(*other) for other in (top or {}).items()])
                for text, logprob, top in rows
            ]
        return tuple(TokenLogprob(*_pair(token), self._likeliest(token.top_logprobs or [])) for token in tokens)

    def _likeliest(self, tokens: list[Token]) -> tuple[tuple[bytes, float], ...]:
        return tuple(sorted(map(_pair, tokens), key=lambda pair: -pair[1])[: self._top_logprobs])


def _pair(token: Token) -> tuple[bytes, float]:
    spelling = token.token.encode(errors="replace") if token.utf8 is None else bytes(token.utf8)
    return spelling, float("-inf") if token.logprob is None else token.logprob


def _parses(arguments: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(arguments or "{}"), dict)
    except (ValueError, RecursionError):
        return False
