"""Which draft length pays best, by what drafts have lately won and steps have lately cost."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_core.speculation.settings import MAX_DRAFT_TOKENS

WORTHWHILE_GAIN = 1.03
PROBING_SHARE = 0.015  # of the time, which may be lost on timing the choice that seems worse
_AS_GOOD = 0.98  # of the best gain: the longest such length is taken, or later positions would never be tried again
_PROBE_TOKENS = 2
_MOST_CREDIT_STEPS = 3.0
_PLAIN_STEPS_NEEDED = 3
_MOST_AGE_STEPS = 8  # that a mean forgets at once
_MEMORY = 0.95  # of a mean, at each step that adds to it
_PRIOR_WEIGHT = 1.0  # in drafts: a position that was seldom tried is taken to do as the one before it
_MOST_SLOWDOWN = 2.0  # of a step against the usual: the rest is a hiccup of the host


class Outcome(NamedTuple):
    """Of one stream in one step."""

    asked: int
    drafted: int
    accepted: int


@dataclass
class Ratio:
    """Of two sums that forget."""

    above: float = 0.0
    below: float = 0.0

    def add(self, above: float, below: float, age_steps: int = 1) -> None:
        if below:
            kept = _MEMORY ** min(age_steps, _MOST_AGE_STEPS)
            self.above, self.below = self.above * kept + above, self.below * kept + below

    @property
    def value(self) -> float:
        return self.above / self.below if self.below else 0.0

    def leaning_to(self, prior: float) -> float:
        return (self.above + _PRIOR_WEIGHT * prior) / (self.below + _PRIOR_WEIGHT)


@dataclass
class _Costs:
    """Of steps with about the same number of streams, and no prompt."""

    plain_steps: int = 0
    steps_since_plain: int = 0
    plain_s: Ratio = field(default_factory=Ratio)
    checking_s: Ratio = field(default_factory=Ratio)  # on top, for each drafted token
    proposing_s: Ratio = field(default_factory=Ratio)  # for each position asked for


def _best_of(gains: list[float]) -> int:
    if (most := max(gains, default=0.0)) < WORTHWHILE_GAIN:
        return 0
    return max(length for length, gain in enumerate(gains) if gain >= _AS_GOOD * most)


class Tuner:
    def __init__(self) -> None:
        # By position: how often a draft that came so far went on, and how often one that was right so far won one more.
        self._goes_on = [Ratio() for _ in range(MAX_DRAFT_TOKENS)]
        self._wins = [Ratio() for _ in range(MAX_DRAFT_TOKENS)]
        self._costs: dict[int, _Costs] = defaultdict(_Costs)
        self._credit_steps = _MOST_CREDIT_STEPS  # what probes may still lose; those that win pay for more

    def best(self, streams: int, longest: int) -> int:
        return _best_of(self.gains(streams, longest))

    def next_length(self, streams: int, longest: int) -> int:
        """The best, but for the steps that keep the figures of the other choice fresh."""
        costs = self._costs_at(streams)
        if costs.plain_steps < _PLAIN_STEPS_NEEDED:
            return 0
        gains = self.gains(streams, longest)
        if length := _best_of(gains):
            # A small gain may be only a host that has got faster, and then a plain step costs little.
            return length if costs.steps_since_plain * PROBING_SHARE < 1 - 1 / gains[length] else 0
        return min(_PROBE_TOKENS, longest) if self._credit_steps > 0 else 0

    def gains(self, streams: int, longest: int) -> list[float]:
        """Tokens/s over those with no draft, for each length from 0. Empty until both kinds of step were timed."""
        costs = self._costs_at(streams)
        if not (costs.plain_s.value and costs.checking_s.below):
            return []
        gains, tokens, seconds = [1.0], 1.0, costs.plain_s.value
        goes_on, wins, drafted, right = 1.0, 0.5, 1.0, 1.0
        for position in range(longest):
            goes_on = self._goes_on[position].leaning_to(goes_on)
            wins = self._wins[position].leaning_to(wins)
            drafted, right = drafted * goes_on, min(right * wins, drafted * goes_on)
            tokens += right
            seconds += costs.proposing_s.value + streams * drafted * max(0.0, costs.checking_s.value)
            gains.append(tokens * costs.plain_s.value / seconds)
        return gains

    def add_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """After every step that has streams."""
        for position in range(max((each.asked for each in outcomes), default=0)):
            asked = [each for each in outcomes if each.asked > position and each.drafted >= position]
            self._goes_on[position].add(sum(each.drafted > position for each in asked), len(asked))
            right = [each for each in asked if each.accepted >= position]
            self._wins[position].add(sum(each.accepted > position for each in right), len(right))

    def add_timing(self, streams: int, outcomes: Sequence[Outcome], step_s: float, proposing_s: float) -> None:
        """Of a step with no prompt. `step_s` includes `proposing_s`."""
        costs, target_s = self._costs_at(streams), step_s - proposing_s
        costs.proposing_s.add(proposing_s, max((each.asked for each in outcomes), default=0))
        plain_s = costs.plain_s.value
        self._settle(costs, streams, outcomes)
        if drafted := sum(each.drafted for each in outcomes):
            costs.steps_since_plain += 1
            if plain_s:
                usual_s = plain_s + drafted * max(0.0, costs.checking_s.value) if costs.checking_s.below else target_s
                costs.checking_s.add(min(target_s, _MOST_SLOWDOWN * usual_s) - plain_s, drafted)
            return
        if target_s * _MOST_SLOWDOWN < plain_s:  # the earlier ones were the hiccups, or had far longer contexts
            costs.plain_s = Ratio()
        usual_s = min(target_s, _MOST_SLOWDOWN * plain_s) if plain_s else target_s
        costs.plain_s.add(usual_s, 1, age_steps=1 + costs.steps_since_plain)
        costs.plain_steps, costs.steps_since_plain = costs.plain_steps + 1, 0

    def _settle(self, costs: _Costs, streams: int, outcomes: Sequence[Outcome]) -> None:
        """At the usual costs, so that a hiccup of the host stops no probing."""
        if plain_s := costs.plain_s.value:
            spent_s = costs.proposing_s.value * max((each.asked for each in outcomes), default=0)
            spent_s += max(0.0, costs.checking_s.value) * sum(each.drafted for each in outcomes)
            won_steps = sum(each.accepted for each in outcomes) / streams
            balance = self._credit_steps + PROBING_SHARE + won_steps - spent_s / plain_s
            self._credit_steps = max(-_MOST_CREDIT_STEPS, min(_MOST_CREDIT_STEPS, balance))

    def _costs_at(self, streams: int) -> _Costs:
        return self._costs[round(4 * math.log2(streams))]
