"""Several answers to one prompt, as one stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from msgspec import structs

from stoker_gateway.backend import Backend, Delta, GenerationRequest, Memo, Usage
from stoker_gateway.tracing.trace import Trace


def generate_choices(backend: Backend, request: GenerationRequest, count: int) -> AsyncGenerator[Delta, None]:
    """Each delta has the usage of all choices so far, with the prompt counted once. One failure ends them all."""
    return backend.generate(request) if count == 1 else _interleave(backend, replace(request, memo=Memo()), count)


async def _interleave(backend: Backend, request: GenerationRequest, count: int) -> AsyncGenerator[Delta, None]:
    arrivals: asyncio.Queue[Delta | Exception | None] = asyncio.Queue(count)

    async def run(choice: int) -> None:
        try:
            async with aclosing(backend.generate(_choice_of(request, choice))) as deltas:
                async for delta in deltas:
                    await arrivals.put(replace(delta, choice=choice))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    tasks, ended = [asyncio.create_task(run(0))], 0
    usages: dict[int, Usage] = {}
    try:
        while ended < len(tasks):
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            if arrival is None:
                ended += 1
                continue
            if not usages:  # only now, so that the others find the prompt cached
                tasks += [asyncio.create_task(run(choice)) for choice in range(1, count)]
            usages[arrival.choice] = arrival.usage
            yield replace(arrival, usage=_total(usages))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _choice_of(request: GenerationRequest, choice: int) -> GenerationRequest:
    if choice == 0:
        return request
    # A large odd stride, so that a client's next seed is not this request's next choice.
    seed = (request.sampling.seed + choice * 0x9E3779B97F4A7C15) % 2**63
    sampling = structs.replace(request.sampling, seed=seed)
    return replace(request, id=f"{request.id}-{choice}", choice=choice, sampling=sampling, trace=Trace())


def _total(usages: dict[int, Usage]) -> Usage:
    reasoning = [usage.reasoning_tokens for usage in usages.values() if usage.reasoning_tokens is not None]
    completion_tokens = sum(usage.completion_tokens for usage in usages.values())
    return replace(
        usages[0], completion_tokens=completion_tokens, reasoning_tokens=sum(reasoning) if reasoning else None
    )
