"""Scales a trace's lengths to fit a server, and keeps which prompt shares which prefix."""

from collections.abc import Sequence
from dataclasses import dataclass

from stoker_console.load.prefix_reuse import KV_BLOCK_TOKENS
from stoker_console.load.trace_file import HASH_BLOCK_TOKENS, MAX_TOKENS, TraceRequest
from stoker_console.load.trace_prompts import NAME_TOKENS

# Longest first. The last two are for a small context: a KV block then holds two or four of the trace's blocks.
_BLOCK_CHOICES = (*range(HASH_BLOCK_TOKENS, 0, -KV_BLOCK_TOKENS), KV_BLOCK_TOKENS // 2, NAME_TOKENS)


@dataclass(frozen=True)
class Lengths:
    block_tokens: int  # that one hash id becomes
    output_scale: float
    limit_tokens: int  # on a prompt and its answer together; 2 or more

    @property
    def input_scale(self) -> float:
        return self.block_tokens / HASH_BLOCK_TOKENS

    def prompt_tokens(self, request: TraceRequest) -> int:
        """A last, partial block is rounded to whole KV blocks too, or no worker could ever reuse it."""
        if not request.hash_ids or self.block_tokens == HASH_BLOCK_TOKENS:
            return max(1, round(request.prompt_tokens * self.input_scale))
        whole, rest = divmod(request.prompt_tokens, HASH_BLOCK_TOKENS)
        step = min(self.block_tokens, KV_BLOCK_TOKENS)
        return whole * self.block_tokens + (step * max(1, round(rest * self.input_scale / step)) if rest else 0)

    def output_tokens(self, request: TraceRequest) -> int:
        return max(1, round(request.output_tokens * self.output_scale))

    def fits(self, request: TraceRequest) -> bool:
        return self.prompt_tokens(request) + self.output_tokens(request) <= self.limit_tokens

    def apply(self, request: TraceRequest) -> TraceRequest:
        """One that does not fit loses the end of its prompt, and of its answer if that takes over half the room."""
        prompt, output = self.prompt_tokens(request), self.output_tokens(request)
        output = min(output, max(self.limit_tokens - prompt, self.limit_tokens // 2))
        prompt = min(prompt, self.limit_tokens - output)
        return TraceRequest(request.at_s, prompt, output, request.hash_ids[: -(-prompt // self.block_tokens)])


def fit_lengths(
    requests: Sequence[TraceRequest],
    limit_tokens: int,
    mean_prompt_tokens: int | None = None,
    input_scale: float | None = None,
    output_scale: float | None = None,
) -> Lengths:
    """The longest with which every request fits, unless `input_scale` is given. Answers shrink as prompts do.

    `mean_prompt_tokens` is a wish, which never takes a block below one KV block.
    """

    def lengths(block_tokens: int) -> Lengths:
        return Lengths(block_tokens, output_scale or block_tokens / HASH_BLOCK_TOKENS, min(limit_tokens, MAX_TOKENS))

    if input_scale:
        wanted = input_scale * HASH_BLOCK_TOKENS
        aligned = max(1, round(wanted / KV_BLOCK_TOKENS)) * KV_BLOCK_TOKENS
        return lengths(min((aligned, *_BLOCK_CHOICES[-2:]), key=lambda tokens: abs(tokens - wanted)))
    longest = float(HASH_BLOCK_TOKENS)
    if mean_prompt_tokens:
        mean = max(1, sum(request.prompt_tokens for request in requests) / len(requests))
        longest = max(KV_BLOCK_TOKENS, HASH_BLOCK_TOKENS * mean_prompt_tokens / mean)
    longest_first = sorted(requests, key=lambda request: -request.prompt_tokens - request.output_tokens)
    choices = [lengths(tokens) for tokens in _BLOCK_CHOICES if tokens <= longest]
    return next((choice for choice in choices if all(map(choice.fits, longest_first))), choices[-1])
