"""Each key's rate limits. They count this gateway's traffic, and whatever it is told of the others'."""

import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from stoker_fleet.api_keys import MAX_KEYS, KeyTerms
from stoker_gateway.backend import Backend, Chat, Delta, GenerationRequest, Prompt, RequestError
from stoker_gateway.tenants.meter import billed_tokens

_MINUTE_S = 60
_CHARS_PER_TOKEN = 4


class Allowance:
    """A bucket that holds a minute's worth, and refills evenly. What is taken beyond it is a debt."""

    def __init__(self, per_minute: int, now_s: float) -> None:
        self.per_minute = per_minute
        self._left = float(per_minute)
        self._at_s = now_s

    def take(self, amount: int, now_s: float) -> None:
        """A negative amount is given back."""
        refilled = min(self.per_minute, self._left + (now_s - self._at_s) * self.per_minute / _MINUTE_S)
        self._left, self._at_s = min(self.per_minute, refilled - amount), now_s

    def wait_s(self, now_s: float) -> float:
        """Until there is one to take."""
        self.take(0, now_s)
        return max(0.0, round((1 - self._left) * _MINUTE_S / self.per_minute, 6))


class LimitedBackend:
    def __init__(
        self,
        inner: Backend,
        terms_of: Callable[[str], KeyTerms | None],
        on_refusal: Callable[[GenerationRequest], None],
        now_s: Callable[[], float] = time.monotonic,
        on_spend: Callable[[str, str, int], None] = lambda key_id, unit, amount: None,
    ) -> None:
        self._inner = inner
        self._terms_of = terms_of
        self._on_refusal = on_refusal
        self._now_s = now_s
        self._on_spend = on_spend
        self._allowances: dict[str, dict[str, Allowance]] = {}  # by key id, and then by unit

    def models(self) -> list[str]:
        return self._inner.models()

    def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        allowances = None if request.background else self._allowances_of(request.key)
        return self._within(allowances, request) if allowances else self._inner.generate(request)

    def charge(self, key_id: str, unit: str, amount: int) -> None:
        """For what another gateway has let the key use."""
        if allowance := self._allowances_of(key_id).get(unit):
            allowance.take(amount, self._now_s())

    def _allowances_of(self, key_id: str) -> dict[str, Allowance]:
        terms = self._terms_of(key_id)
        if terms is None or not (terms.requests_per_minute or terms.tokens_per_minute):
            return {}
        if key_id not in self._allowances:
            if len(self._allowances) >= 2 * MAX_KEYS:  # then half are of keys that the lead has dropped
                self._allowances = {key: each for key, each in self._allowances.items() if self._terms_of(key)}
            limits = {"requests": terms.requests_per_minute, "tokens": terms.tokens_per_minute}
            self._allowances[key_id] = {unit: Allowance(n, self._now_s()) for unit, n in limits.items() if n}
        return self._allowances[key_id]

    async def _within(
        self, allowances: dict[str, Allowance], request: GenerationRequest
    ) -> AsyncGenerator[Delta, None]:
        """A guess at the prompt is held until its length is known, or a burst of long ones would all get in."""
        held = used = guess = 0

        def hold(count: int) -> None:
            nonlocal held
            if tokens := allowances.get("tokens"):
                tokens.take(count - held, self._now_s())
                self._on_spend(request.key, "tokens", count - held)
            held = count

        if request.choice == 0:
            self._admit(allowances, request)
            hold(guess := _guess_tokens(request.prompt))
        try:
            async with aclosing(self._inner.generate(request)) as deltas:
                async for delta in deltas:
                    hold(used := billed_tokens(request, delta.usage) + (0 if delta.usage.prompt_tokens else guess))
                    yield delta
        finally:
            hold(used)

    def _admit(self, allowances: dict[str, Allowance], request: GenerationRequest) -> None:
        now_s = self._now_s()
        wait_s, unit = max((allowance.wait_s(now_s), unit) for unit, allowance in allowances.items())
        if wait_s:
            self._on_refusal(request)
            retry_after_s, limit = math.ceil(wait_s), allowances[unit].per_minute
            message = f"The key {request.key} is over its limit of {limit:,} {unit} a minute. Try in {retry_after_s} s."
            raise RequestError(429, message, code="rate_limit_exceeded", retry_after_s=retry_after_s)
        if requests := allowances.get("requests"):
            requests.take(1, now_s)
            self._on_spend(request.key, "requests", 1)


def _guess_tokens(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(len(str(message.get("content") or "")) for message in prompt.messages) // _CHARS_PER_TOKEN
    return len(prompt) if isinstance(prompt, list) else len(prompt) // _CHARS_PER_TOKEN
