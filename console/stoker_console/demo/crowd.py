"""The demo's clients. Each waits for its answer, and takes up a new habit between two requests."""

import asyncio
import math
import random
import statistics
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from stoker_console.demo.fleet import BATCH_STREAMS
from stoker_console.load.profiles import Profile, Scale, converse
from stoker_console.load.reply import Failure, Reply
from stoker_console.load.schedule import Request

Ask = Callable[[Request], Awaitable[Reply]]

_LOOK_S = 0.25
_PAUSE_AFTER_ERROR_S = 2.0
_DOCUMENT_SCALE = Scale(0.2, 0.2)  # of one that is followed to disk
_TIMED_PROMPTS = 4
_STORY_S = 6.0  # so that a wait for a place in the batch is well over the target
_PROFILE_STORY_TOKENS = 256
_LONGEST_STORY_SCALE = 0.95  # a full batch of these still fits the KV pool


@dataclass(frozen=True)
class Habit:
    clients: int
    profile: Profile
    scale: Scale
    think_s: float  # at most


READING = Habit(2, Profile.SUMMARIZE, Scale(0.1, 0.2), 0.2)
# Too many for one decode worker. With two, a place is left for the user's own request.
WRITING = Habit(2 * BATCH_STREAMS - 1, Profile.WRITE, Scale(0.05, 0.5), 0.2)
CHATTING = Habit(2, Profile.AGENT, Scale(), 6.0)
AWAY = replace(READING, clients=0)


class Crowd:
    def __init__(self, ask: Ask, chance: random.Random) -> None:
        self.habit = AWAY
        self.in_flight = 0
        self.last_failure: Failure | None = None
        self._ask, self._chance = ask, chance
        self._story_scale = WRITING.scale
        self._steps_s: deque[float] = deque(maxlen=_TIMED_PROMPTS)

    async def run(self) -> None:
        """Until cancelled."""
        await asyncio.gather(*map(self._be_a_client, range(WRITING.clients)))

    def new_document(self) -> Request:
        return next(converse(READING.profile, self._chance, _DOCUMENT_SCALE))

    async def ask(self, request: Request) -> Reply:
        self.in_flight += 1
        try:
            reply = await self._ask(request)
        finally:
            self.in_flight -= 1
        self.last_failure = reply.failure or self.last_failure
        if reply.first_token_s and (computed := (reply.prompt_tokens or 0) - (reply.cached_tokens or 0)):
            self._steps_s.append(reply.first_token_s / math.ceil(computed / BATCH_STREAMS))
        return reply

    async def _be_a_client(self, rank: int) -> None:
        while True:
            if rank >= (habit := self.habit).clients:
                await asyncio.sleep(_LOOK_S)
                continue
            if habit is WRITING:
                await asyncio.sleep(self._story_s() * rank / habit.clients)
            while self.habit is habit:
                await self._converse(habit)

    def _story_s(self) -> float:
        """Writers join over this long. All at once, they would come in waves, which a forecast takes for bursts."""
        return min(self._steps_s, default=0.0) * WRITING.scale.output * _PROFILE_STORY_TOKENS

    async def _converse(self, habit: Habit) -> None:
        for request in converse(habit.profile, self._chance, self._story_scale if habit is WRITING else habit.scale):
            await asyncio.sleep(self._chance.uniform(0, habit.think_s))
            if self.habit is not habit:
                return
            reply = await self.ask(request)
            if reply.failure:
                await asyncio.sleep(_PAUSE_AFTER_ERROR_S)
                return
            if habit is WRITING and any(reply.gaps_s):
                self._fit_stories(statistics.fmean(reply.gaps_s))

    def _fit_stories(self, gap_s: float) -> None:
        """A fast machine gets longer ones. A slow one gets no shorter ones, or their prompts would be the load."""
        wanted = _STORY_S / gap_s / _PROFILE_STORY_TOKENS
        self._story_scale = replace(WRITING.scale, output=max(WRITING.scale.output, min(wanted, _LONGEST_STORY_SCALE)))
