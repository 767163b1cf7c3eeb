"""What a full plan leaves over may go to guesses at its streams' next tokens."""

from collections.abc import Mapping
from typing import Protocol

from stoker_core.scheduling.plan import Plan, Work
from stoker_core.scheduling.sequence import Sequence


class Lookahead(Protocol):
    def widen(self, plan: Plan, streams: list[tuple[Work, Sequence]], spare_tokens: int) -> None:
        """May reserve drafts of `spare_tokens` in all, and set `plan.drafting`. There is at least one stream."""


def offer_leftovers(
    lookahead: Lookahead, plan: Plan, in_slot: Mapping[int, Sequence], token_budget: int, most_logit_rows: int
) -> None:
    """Background streams draft only in a step that is all theirs."""
    rows = plan.work[: len(plan.work) - plan.background_rows] or plan.work
    joined = {each.slot for each in plan.joined}
    pairs = [(work, in_slot[work.slot]) for work in rows if work.slot not in joined]
    if streams := [(work, sequence) for work, sequence in pairs if sequence.is_plain_stream(work)]:
        for work, _ in streams:
            work.stays = True
        tokens, logit_rows = sum(len(work.token_ids) for work in plan.work), sum(work.samples for work in plan.work)
        lookahead.widen(plan, streams, max(0, min(token_budget - tokens, most_logit_rows - logit_rows)))
