"""Time to first token: recent prompts, replayed step by step through the workers that would take them."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stoker_core.cost import CostModel
from stoker_fleet.planning.workload import Prompt


class Station(NamedTuple):
    """Like workers, as a prompt finds them."""

    workers: int
    cost: CostModel
    step_tokens: int  # that their streams leave
    overhead_s: float  # of each step: its fixed cost, and its streams
    entry_s: float  # the wait for a step of streams to end


@dataclass(slots=True)
class _Step:
    start_s: float
    end_s: float
    room: int


class Replay(NamedTuple):
    ttft_p90_s: float
    ttft_p50_s: float
    shares: list[float]  # of the prompt tokens, for each station


def replay(prompts: Sequence[Prompt], stations: Sequence[Station]) -> Replay:
    """Each goes to the worker that is free first, and shares a step that has not begun."""
    idle = [station.workers for station in stations]
    busy: list[tuple[float, int, int, _Step]] = []  # each worker's last step
    taken = [0] * len(stations)
    endings = []
    for number, (at_s, tokens, pairs) in enumerate(prompts):
        while busy and busy[0][0] <= at_s:
            idle[heapq.heappop(busy)[2]] += 1
        if any(idle):
            index = _first_idle(idle, number)
            idle[index] -= 1
            step = _Step(at_s, at_s + stations[index].entry_s, 0)
        else:
            _, _, index, step = heapq.heappop(busy)
        _, cost, step_tokens, overhead_s, _ = stations[index]
        token_s = cost.prompt_token_s + cost.prompt_pair_s * pairs / tokens
        shared = min(tokens, step.room) if step.start_s > at_s else 0
        step.room -= shared
        step.end_s += shared * token_s
        if rest := tokens - shared:
            steps = math.ceil(rest / step_tokens)
            last_tokens = rest - (steps - 1) * step_tokens
            end_s = step.end_s + steps * overhead_s + rest * token_s
            step = _Step(end_s - overhead_s - last_tokens * token_s, end_s, step_tokens - last_tokens)
        heapq.heappush(busy, (step.end_s, number, index, step))
        taken[index] += tokens
        # A short prompt passes long ones: it waits for the step under way, and is in the next.
        passes_s = 2 * (overhead_s + step_tokens * token_s) if 2 * tokens <= step_tokens else math.inf
        endings.append((at_s, step, passes_s))
    waits_s = sorted(min(step.end_s - at_s, passes_s) for at_s, step, passes_s in endings)
    p90_s, p50_s = (waits_s[math.ceil(share * len(waits_s)) - 1] for share in (0.9, 0.5))
    return Replay(p90_s, p50_s, [tokens / sum(taken) for tokens in taken])


def _first_idle(idle: list[int], number: int) -> int:
    """Any idle worker is as likely as another, with no chance involved: a forecast can be repeated."""
    if len(idle) == 1:
        return 0
    place = int(number * 0.6180339887 % 1 * sum(idle))
    for index, count in enumerate(idle):
        if (place := place - count) < 0:
            return index
    raise AssertionError("no worker is idle")
