"""The simulator's world behind the gateway's real tracing, with token ids in place of text."""

import asyncio
from contextlib import aclosing

from stoker_core.protocol import Sampling
from stoker_fleet.tracing import RequestsQuery
from stoker_gateway.backend import Delta, GenerationRequest, RequestError, Usage
from stoker_gateway.dispatch.flight import Job
from stoker_gateway.tracing.backend import TracedBackend
from stoker_gateway.tracing.book import RequestBook


class _TokenBackend:
    def __init__(self, dispatcher):
        self._dispatcher = dispatcher

    def models(self):
        return ["toy"]

    async def generate(self, request):
        job = Job(request.id, "toy", "toy", request.prompt, request.max_tokens, Sampling(), trace=request.trace)
        job.trace.prompt_tokens, sent = len(job.prompt), 0
        async with aclosing(self._dispatcher.run(job)) as stream:
            async for tokens in stream:
                sent += len(tokens.token_ids)
                usage = Usage(len(job.prompt), tokens.cached_tokens, sent)
                yield Delta("", usage, tokens.placement, finish_reason=tokens.finish and "length")


class Gateway:
    def __init__(self, world):
        self.phases = []
        self.book = RequestBook(
            "node-0", asyncio.get_running_loop().time, lambda _, phase, seconds: self.phases.append((phase, seconds))
        )
        self._world, self._backend = world, TracedBackend(_TokenBackend(world.dispatcher), self.book)

    def send(self, key, prompt_tokens=40, max_tokens=8, reading=None, **fields):
        """A task that gives "length" or the error's status. With `reading`, the client waits for it at each token."""

        async def consume():
            prompt = self._world.prompt(prompt_tokens)
            request = GenerationRequest(key, "toy", prompt, Sampling(), max_tokens, **fields)
            try:
                async with aclosing(self._backend.generate(request)) as deltas:
                    async for delta in deltas:
                        if reading and delta.usage.completion_tokens > 1:
                            await reading.wait()
            except RequestError as error:
                return error.status
            return delta.finish_reason

        return self._world.spawn(consume())

    def record(self, key):
        return next(iter(self.book.find(RequestsQuery(request_id=key))), None)

    async def until(self, key, condition):
        while not ((record := self.record(key)) and condition(record)):
            await asyncio.sleep(0.001)
        return record
