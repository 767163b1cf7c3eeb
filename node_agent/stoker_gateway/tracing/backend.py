"""Enters every request in the book, and stops one when an operator asks."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from stoker_fleet.tracing import Outcome
from stoker_gateway.backend import Backend, Delta, GenerationRequest, OperatorCancelError, RequestError
from stoker_gateway.prompt_count import PromptCount
from stoker_gateway.tracing.book import LiveRequest, RequestBook

_BY_OPERATOR = "an operator cancelled it"
_BY_CLIENT = "the client went away"
_MAX_ERROR_CHARS = 300


class TracedBackend:
    def __init__(self, inner: Backend, book: RequestBook) -> None:
        self._inner = inner
        self._book = book

    def models(self) -> list[str]:
        return self._inner.models()

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        book, now_s, task = self._book, self._book.now_s, asyncio.current_task()
        assert task
        live = book.open(request, request.model if request.model in self.models() else "")
        deltas = self._inner.generate(replace(request, trace=live.trace))
        prompt = PromptCount(partial(self._count_prompt, live))
        closing: list[asyncio.Future[None]] = []
        live.cancel = partial(self._interrupt, live, task, deltas, closing)
        try:
            async for delta in deltas:
                waited_s = now_s() - (live.waiting_since_s or 0.0)
                if waited_s > live.longest_wait_s:
                    live.longest_wait_s = waited_s
                live.output_tokens, live.waiting_since_s = delta.usage.completion_tokens, None
                live.cached_tokens = delta.usage.cached_tokens
                if live.ttft_s is None:
                    live.ttft_s = waited_s
                prompt.note(delta)
                if delta.finish_reason:
                    book.close(live, Outcome.COMPLETED, None)
                yield delta
                if live.cancelled:
                    raise OperatorCancelError
                live.waiting_since_s = now_s()
        except asyncio.CancelledError:
            if live.cancelled and task.uncancel() == 0:  # else the client has gone as well
                raise OperatorCancelError from None
            raise
        except Exception as error:
            outcome = outcome_of(error, started=live.ttft_s is not None)
            book.close(live, outcome, _describe(error, outcome))
            raise
        finally:
            prompt.settle()
            book.close(live, Outcome.CANCELLED, _BY_CLIENT)
            await (closing[0] if closing else deltas.aclose())

    def _count_prompt(self, live: LiveRequest, delta: Delta) -> None:
        self._book.count_computed(live.tenant, delta.usage.prompt_tokens - delta.usage.cached_tokens)

    def _interrupt(
        self,
        live: LiveRequest,
        task: asyncio.Task[object],
        deltas: AsyncGenerator[Delta, None],
        closing: list[asyncio.Future[None]],
    ) -> None:
        self._book.close(live, Outcome.CANCELLED, _BY_OPERATOR)
        if live.waiting_since_s is not None:
            task.cancel()
        else:  # its task is writing to a client, which may take long to read; the workers must not wait for that
            closing.append(asyncio.ensure_future(deltas.aclose()))


def outcome_of(error: Exception, *, started: bool) -> Outcome:
    if isinstance(error, OperatorCancelError):
        return Outcome.CANCELLED
    if started or not isinstance(error, RequestError):
        return Outcome.FAILED
    if error.status in (429, 503):
        return Outcome.REJECTED
    return Outcome.INVALID if error.status < 500 else Outcome.FAILED


def _describe(error: Exception, outcome: Outcome) -> str:
    """The words for a client's mistake, or for a bug, may quote the prompt."""
    if not isinstance(error, RequestError):
        return f"500 internal error ({type(error).__name__}); see the gateway's log"
    if outcome is Outcome.INVALID:
        return f"{error.status} {error.code or 'invalid request'}"
    return f"{error.status} {error.message}"[:_MAX_ERROR_CHARS]
