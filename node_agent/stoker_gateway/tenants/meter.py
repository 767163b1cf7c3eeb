"""Counts what each key uses, token by token, so that a stream that is cut short is billed for what it made."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from stoker_fleet.usage import Use
from stoker_gateway.backend import Backend, Delta, GenerationRequest, Usage
from stoker_gateway.prompt_count import PromptCount
from stoker_gateway.tenants.outbox import Outbox


def billed_tokens(request: GenerationRequest, usage: Usage) -> int:
    """A request's further choices share its first one's prompt."""
    return usage.completion_tokens + (0 if request.choice else usage.prompt_tokens)


class MeteredBackend:
    def __init__(self, inner: Backend, outbox: Outbox) -> None:
        self._inner = inner
        self._outbox = outbox

    def models(self) -> list[str]:
        return self._inner.models()

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        return self._inner.generate(request) if request.background else self._metered(request)

    def count_refusal(self, request: GenerationRequest) -> None:
        if request.model in self.models():  # clients must not mint labels
            self._use_of(request).limited_requests += 1

    async def _metered(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        prompt, output_tokens = PromptCount(partial(self._bill_prompt, request)), 0
        try:
            async with aclosing(self._inner.generate(request)) as deltas:
                async for delta in deltas:
                    prompt.note(delta)
                    self._use_of(request).output_tokens += delta.usage.completion_tokens - output_tokens
                    output_tokens = delta.usage.completion_tokens
                    yield delta
        finally:
            prompt.settle()

    def _bill_prompt(self, request: GenerationRequest, delta: Delta) -> None:
        if request.choice == 0:
            use = self._use_of(request)
            use.requests += 1
            use.affinity_requests += request.session is not None
            use.input_tokens += delta.usage.prompt_tokens
            use.cached_tokens += delta.usage.cached_tokens

    def _use_of(self, request: GenerationRequest) -> Use:
        return self._outbox.open_use(request.key, request.tenant, request.model)
