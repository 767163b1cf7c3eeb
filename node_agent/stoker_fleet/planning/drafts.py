"""What drafts add to a stream's step: tokens to check, and tokens won."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from stoker_core.speculation.settings import AUTO, MAX_DRAFT_TOKENS, SpeculationReport

_LONG_RUN_TOKENS = 4  # gaps shared by so many are far below the p90, so they need not be told apart


@dataclass(frozen=True)
class Drafts:
    """By position, the share of streams' steps that drafted, and that accepted, at least so far."""

    drafted: tuple[float, ...] = ()
    accepted: tuple[float, ...] = ()
    longest: int = 0  # that may be drafted from now on

    @classmethod
    def of(cls, reports: Sequence[SpeculationReport]) -> "Drafts":
        """Since the workers started, as the steps are that their cost is fitted to."""
        steps = sum(each.stream_steps for each in reports)
        if not steps:
            return cls()

        def shares(counts: Iterable[tuple[int, ...]]) -> tuple[float, ...]:
            return tuple(sum(each) / steps for each in zip_longest(*counts, fillvalue=0))

        orders = [MAX_DRAFT_TOKENS if each.order == AUTO else each.order for each in reports if not each.failed]
        drafted = shares(each.drafted_by_position for each in reports)
        return cls(drafted, shares(each.accepted_by_position for each in reports), max(orders, default=0))

    def within(self, room_tokens: float) -> "Drafts":
        """With so much room for each stream, on average."""
        room_tokens = min(room_tokens, self.longest)

        def cut(shares: tuple[float, ...]) -> tuple[float, ...]:
            kept = shares[: max(0, math.ceil(room_tokens))]
            return tuple(share * min(1.0, room_tokens - position) for position, share in enumerate(kept))

        return Drafts(cut(self.drafted), cut(self.accepted), self.longest)

    @property
    def tokens_per_step(self) -> float:
        return 1 + sum(self.accepted)

    def runs(self) -> list[tuple[float, float]]:
        """How many tokens a step may give at once, and the share of all tokens that come so."""
        reached = (1.0, *self.accepted, 0.0)[:_LONG_RUN_TOKENS]
        runs = [(float(tokens), here - further) for tokens, (here, further) in enumerate(pairwise(reached), 1)]
        if long_share := reached[-1]:
            runs.append((_LONG_RUN_TOKENS + sum(self.accepted[_LONG_RUN_TOKENS - 1 :]) / long_share, long_share))
        return [(tokens, tokens * share / self.tokens_per_step) for tokens, share in runs]


NO_DRAFTS = Drafts()
