"""Requests are scheduled in two lanes, and the background one gets only what a policy spares it."""

from collections import OrderedDict
from dataclasses import dataclass, field
from operator import add
from typing import Protocol

from stoker_core.scheduling.sequence import Sequence

QUIET_AFTER_S = 60.0
_SHARE_OF_A_STEP = 1 / 8
_STREAMS_FOR_A_TOKEN = 4  # each token in a step slows every stream in it


@dataclass
class Counters:
    steps: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0  # of new prompts
    hit_tokens: int = 0  # of those, on the device
    preemptions: int = 0

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*map(add, vars(self).values(), vars(other).values()))


@dataclass(eq=False)
class Lane:
    waiting: OrderedDict[str, Sequence] = field(default_factory=OrderedDict)
    running: dict[str, Sequence] = field(default_factory=dict)  # oldest first
    counters: Counters = field(default_factory=Counters)  # a step counts in the lane of its first row

    def find(self, request_id: str) -> Sequence | None:
        return self.running.get(request_id) or self.waiting.get(request_id)


class Leftovers(Protocol):
    def tokens(self, token_budget: int, foreground_streams: int, quiet_s: float) -> int:
        """For background work, in a step that no foreground prompt wants. `quiet_s`: since any foreground work."""


class ShortSteps:
    """A step cannot be interrupted, so whoever arrives waits for the background's part of one. That is kept small."""

    def tokens(self, token_budget: int, foreground_streams: int, quiet_s: float) -> int:
        share = 1 if quiet_s >= QUIET_AFTER_S else _SHARE_OF_A_STEP
        tokens = int(share * token_budget)
        if foreground_streams:
            tokens = min(tokens, foreground_streams // _STREAMS_FOR_A_TOKEN)
        return min(token_budget - foreground_streams, max(1, tokens))


SHORT_STEPS = ShortSteps()
