"""Rank 0's stand-in for the drafter of a worker with several ranks."""

from collections.abc import Callable, Sequence

from stoker_core.checkpoint.draft import Draft
from stoker_core.scheduling.plan import Plan
from stoker_core.speculation.proposer import Ask
from stoker_engine.ranks.messages import Wish
from stoker_engine.speculation.eagle import EagleDrafter
from stoker_engine.speculation.model import ModelDrafter


class SamplingRankProposer:
    """Implements `Proposer`. The first stage needs a plan's drafts, so they are asked for before any rank gets it."""

    def __init__(self, draft: Draft, ask_rank: Callable[[list[Wish]], list[list[int]]]) -> None:
        self.name = (EagleDrafter if draft.eagle else ModelDrafter).name
        self._ask_rank = ask_rank
        self._plan = Plan([], [])

    def begin(self, plan: Plan) -> None:
        self._plan = plan

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        new_blocks = {work.slot: work.new_blocks for work in self._plan.work}
        return self._ask_rank([Wish(ask.slot, ask.count, new_blocks[ask.slot]) for ask in asks])
