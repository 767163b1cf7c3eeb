"""What a drafter knows of the request in each slot."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from stoker_core.scheduling.plan import Joined, Plan, StepResult
from stoker_core.speculation.proposer import Ask
from stoker_engine.batch import Batch


class Kept(NamedTuple):
    """The positions of one stream that a step has computed for good.

    token_ids  |-- earlier --|-- known --|-- guessed right --|next|
                          `start`                           `end`
    """

    slot: int
    token_ids: list[int]  # at least to `end`, that included
    start: int
    end: int
    first_row: int  # in the target's batch
    stays: bool  # as in `Work`


class Streams:
    def __init__(self) -> None:
        self._in_slot: dict[int, Joined] = {}  # with the tokens that have come since

    def ask(self, slot: int, count: int) -> Ask:
        known = self._in_slot[slot]
        return Ask(slot, known.request_id, known.token_ids, count, known.sampling)

    def follow(self, plan: Plan, batch: Batch, result: StepResult) -> Iterator[Kept]:
        for joined in plan.joined:
            self._in_slot[joined.slot] = replace(joined, token_ids=list(joined.token_ids))
        row = 0
        for work in batch.work:
            token_ids = self._in_slot[work.slot].token_ids
            end = work.start + len(work.token_ids) - work.drafted
            if sampled := result.get(work.slot):
                token_ids[end:] = sampled.token_ids
                end = len(token_ids) - 1
            yield Kept(work.slot, token_ids, work.start, end, row, work.stays)
            row += len(work.token_ids)
