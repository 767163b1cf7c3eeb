"""Asks each version in a canary the same question, so that a person can read the two answers side by side."""

import asyncio
from contextlib import aclosing

from stoker_core.errors import StokerError
from stoker_fleet.operation import Probe
from stoker_fleet.sources import RequestSource
from stoker_fleet.trial import Trial

PROMPT = "What is the capital of France? Answer in one word."
MAX_TOKENS = 48
_MOST_CHARS = 200
_TRIES, _RETRY_S = 3, 1.0  # a gateway may not have reached the new workers yet


async def probe(requests: RequestSource, model: str, version_id: str) -> Probe:
    raw, problem = False, ""
    for _ in range(_TRIES):
        try:
            return await _ask(requests, Trial(model, PROMPT, MAX_TOKENS, raw, version_id))
        except StokerError as error:
            problem = str(error)
        raw |= "chat template" in problem  # a base model has none
        await asyncio.sleep(_RETRY_S)
    return Probe(error=problem[:_MOST_CHARS])


async def _ask(requests: RequestSource, trial: Trial) -> Probe:
    async with aclosing(requests.try_prompt(trial)) as stream:
        deltas = [delta async for delta in stream]
    return Probe("".join(delta.text for delta in deltas)[:_MOST_CHARS], deltas[-1].finish_reason == "stop")
