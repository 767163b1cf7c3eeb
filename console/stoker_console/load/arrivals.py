"""A profile as Poisson arrivals. It reads no clock, and a seed fixes every time and every prompt."""

import random
from collections import deque
from collections.abc import Iterator

from stoker_console.load.profiles import Conversation, Profile, Scale, converse, next_turn
from stoker_console.load.schedule import Arrival, Phase, Request, Schedule

TURN_GAP_S = 5.0  # the least time between two turns of a conversation


def poisson_schedule(
    profile: Profile, rate_per_s: float, duration_s: float, seed: int, scale: Scale | None = None
) -> Schedule:
    count = len(profile.phases)
    phases = tuple(
        Phase(phase.value, duration_s * index / count, duration_s * (index + 1) / count)
        for index, phase in enumerate(profile.phases)
    )
    return Schedule(_arrivals(phases, rate_per_s, seed, scale or Scale()), phases)


def _arrivals(phases: tuple[Phase, ...], rate_per_s: float, seed: int, scale: Scale) -> Iterator[Arrival]:
    # Apart, so that changing the lengths leaves the times as they were.
    timing, content = random.Random(f"timing {seed}"), random.Random(f"content {seed}")
    at_s = 0.0  # so that no run is empty
    for phase in phases:
        resting: deque[tuple[float, Conversation, Request]] = deque()  # each with its next turn, and when that is due
        while at_s < phase.end_s:
            if resting and resting[0][0] <= at_s:
                _, conversation, request = resting.popleft()
            else:
                conversation = converse(Profile(phase.name), content, scale)
                request = next(conversation)
            yield Arrival(at_s, request)
            if following := next_turn(conversation):
                resting.append((at_s + TURN_GAP_S, conversation, following))
            at_s += timing.expovariate(rate_per_s)
