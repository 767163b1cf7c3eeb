"""A request's way to the workers of one version, whichever engine they run."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple

from stoker_gateway.backend import Delta, GenerationRequest, Memo
from stoker_gateway.dispatch.admission import SupersededError
from stoker_gateway.dispatch.directory import Directory
from stoker_gateway.dispatch.dispatcher import Dispatcher
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.dispatch.tally import Tally
from stoker_gateway.refusals import unavailable

_MAX_VERSIONS_TRIED = 8


class Attempt(NamedTuple):
    job: Job
    deltas: AsyncGenerator[
        Delta, None
    ]  # not yet begun. It may raise `SupersededError`, and closing it frees the workers


class WorkerBackend(ABC):
    def __init__(self, names: Sequence[str], directory: Directory, dispatcher: Dispatcher, tally: Tally) -> None:
        self._names = list(names)
        self._directory = directory
        self._dispatcher = dispatcher
        self._tally = tally

    def models(self) -> list[str]:
        return self._names

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[Delta, None]:
        self._directory.require_open_to(request.model, request.cache_tenant)
        shape, memo = None, request.memo or Memo()
        for _ in range(_MAX_VERSIONS_TRIED):
            job, deltas = await self._prepare(request, memo)
            shape = shape or self._tally.arrival(job)
            with (
                suppress(SupersededError),
                self._tally.attempt(job, shape, in_canary=request.version is None) as progress,
            ):
                async with aclosing(deltas):
                    async for delta in deltas:
                        progress.note(delta)
                        if delta.finish_reason:
                            break
                        yield delta
                yield delta  # after the workers are released, so that a stop string ends their work at once
                return
        raise unavailable(f"its version changed {_MAX_VERSIONS_TRIED} times while this request waited")

    @abstractmethod
    async def _prepare(self, request: GenerationRequest, memo: Memo) -> Attempt:
        """Chooses a version, and reads the prompt for it."""
