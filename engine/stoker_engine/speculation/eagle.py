"""Drafts with an EAGLE-3 head.

position   0   1   2   3    4       the target has run on t0..t2, and has chosen t3
state      f0  f1  f2  y2   y3      f from the target's features, y from the head's position before
token      t1  t2  t3  d1   d2
guess              d1  d2   d3

So a block's last entry depends on the token after the block, and that token enters the block's name.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from stoker_core.scheduling.plan import Plan, StepResult, Work
from stoker_core.speculation.proposer import Ask
from stoker_engine.batch import Batch
from stoker_engine.bus import upload
from stoker_engine.models.eagle import EagleHead
from stoker_engine.models.tap import Tap
from stoker_engine.speculation.batches import DraftBatches
from stoker_engine.speculation.guesser import Guesser
from stoker_engine.speculation.streams import Streams
from stoker_kernels.interface import LayerCache


class EagleDrafter:
    """Implements `Drafter`. A stream is asked about only after a step here, so nothing but KV need travel."""

    name = "eagle3"

    def __init__(
        self,
        head: EagleHead,
        tap: Tap,
        caches: Sequence[LayerCache],
        batches: DraftBatches,
        guesser: Guesser,
        last_outputs: Tensor,
    ) -> None:
        """`last_outputs` has room for one of the head's for each slot."""
        self._head, self._tap, self._caches, self._batches, self._guesser = head, tap, caches, batches, guesser
        self.streams = Streams()
        self._last_outputs = last_outputs

    def begin(self, plan: Plan) -> None:
        self._batches.take_blocks(plan)

    def observe(self, plan: Plan, batch: Batch, result: StepResult) -> None:
        """Features cannot be had later, so every kept position is written now, over whatever a draft left there."""
        # In the order that a builder for latents would put them in.
        kept = sorted(self.streams.follow(plan, batch, result), key=lambda each: each.end - each.start)
        work = [Work(each.slot, each.start, each.token_ids[each.start + 1 : each.end + 1], None, True) for each in kept]
        rows = np.concatenate([np.arange(each.end - each.start) + each.first_row for each in kept])
        own_rows, slots = upload([rows, np.array([each.slot for each in kept])], self._last_outputs.device)
        own = self._batches.build(Plan([], work))
        assert own.sample_rows is not None
        outputs = self._head.step(self._head.states_of(self._tap.features.index_select(0, own_rows)), own, self._caches)
        self._last_outputs.index_copy_(0, slots, outputs.index_select(0, own.sample_rows))

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        drafts = {ask.slot: list[int]() for ask in asks}
        drafting = sorted(asks, key=lambda ask: -ask.count)  # those that go on are then the first rows
        (slots,) = upload([np.array([ask.slot for ask in drafting])], self._last_outputs.device)
        outputs = self._last_outputs.index_select(0, slots)
        for step in range(drafting[0].count):
            logits, states = self._head.read_out(outputs)
            for ask, token_id in zip(drafting, self._guesser.pick(logits, drafting, step), strict=True):
                drafts[ask.slot].append(token_id)
            if drafting := [ask for ask in drafting if step + 1 < ask.count]:
                work = [Work(ask.slot, ask.start + step, drafts[ask.slot][-1:], None, True) for ask in drafting]
                outputs = self._head.step(states[: len(work)], self._batches.build(Plan([], work)), self._caches)
        return list(drafts.values())
