"""Drafts with an EAGLE-3 head.

position   0   1   2   3    4       the target has run on t0..t2, and has chosen t3
state      f0  f1  f2  y2   y3      f from the target's features, y from the head's position before
token      t1  t2  t3  d1   d2
guess              d1  d2   d3

So a block's last entry depends on the token after the block, and that token enters the block's name.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from stoker_core.scheduling.plan import Plan, StepResult, Work
from stoker_core.speculation.proposer import Ask
from stoker_engine.batch import Batch, Integers
from stoker_engine.bus import upload
from stoker_engine.models.eagle import EagleHead
from stoker_engine.models.tap import Tap
from stoker_engine.speculation.batches import DraftBatches
from stoker_engine.speculation.guesser import Guesser
from stoker_engine.speculation.streams import Kept, Streams
from stoker_kernels.interface import LayerCache


class EagleDrafter:
    """Implements `Drafter`. A stream is asked about only after a step here, so nothing but KV need travel.

    A stream's latest features are held until it drafts or has `held_rows` of them, which is so at each block's end.
    Most steps that draft nothing therefore cost one copy.
    """

    name = "eagle3"

    def __init__(
        self,
        head: EagleHead,
        tap: Tap,
        caches: Sequence[LayerCache],
        batches: DraftBatches,
        guesser: Guesser,
        last_outputs: Tensor,
        held_rows: int,
    ) -> None:
        """`last_outputs` has room for one of the head's for each slot."""
        self._head, self._tap, self._caches, self._batches, self._guesser = head, tap, caches, batches, guesser
        self.streams = Streams()
        self._last_outputs, self._held_rows = last_outputs, held_rows
        self._held = tap.features.new_empty(len(last_outputs) * held_rows, tap.features.shape[1])
        self._unwritten: dict[int, Kept] = {}  # by slot: the positions whose features are held

    def begin(self, plan: Plan) -> None:
        self._batches.take_blocks(plan)
        for joined in plan.joined:
            self._unwritten.pop(joined.slot, None)

    def observe(self, plan: Plan, batch: Batch, result: StepResult) -> None:
        """Features cannot be had later, so each kept position is held, or written over whatever a draft left there."""
        holding, due, size = list[Kept](), list[Kept](), self._held_rows
        for kept in self.streams.follow(plan, batch, result):
            (holding if kept.stays and kept.end <= kept.start - kept.start % size + size else due).append(kept)
        if holding:
            rows = [_rows_in_batch(holding), self._rows_held(holding)]
            sources, places = upload(rows, self._held.device)
            self._held.index_copy_(0, places, self._tap.features.index_select(0, sources))
        for kept in holding:
            self._unwritten[kept.slot] = kept._replace(start=self._unwritten.get(kept.slot, kept).start)
        self._write_held([each.slot for each in holding if each.end % size == 0] + [each.slot for each in due])
        self._write(due, self._tap.features, _rows_in_batch)

    def _write_held(self, slots: Sequence[int]) -> None:
        due = [self._unwritten.pop(slot) for slot in slots if slot in self._unwritten]
        at_once = max(1, len(self._tap.features) // self._held_rows)  # no more rows than a step has
        for first in range(0, len(due), at_once):
            self._write(due[first : first + at_once], self._held, self._rows_held)

    def _rows_held(self, spans: Sequence[Kept]) -> Integers:
        size = self._held_rows
        return np.array([each.slot * size + at % size for each in spans for at in range(each.start, each.end)])

    def _write(self, spans: Sequence[Kept], features: Tensor, rows_of: Callable[[Sequence[Kept]], Integers]) -> None:
        if not spans:
            return
        spans = sorted(spans, key=lambda each: each.end - each.start)  # as a builder for latents would
        work = [Work(one.slot, one.start, one.token_ids[one.start + 1 : one.end + 1], None, True) for one in spans]
        rows, slots = upload([rows_of(spans), np.array([each.slot for each in spans])], features.device)
        own = self._batches.build(Plan([], work))
        assert own.sample_rows is not None
        outputs = self._head.step(self._head.states_of(features.index_select(0, rows)), own, self._caches)
        self._last_outputs.index_copy_(0, slots, outputs.index_select(0, own.sample_rows))

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        drafts = {ask.slot: list[int]() for ask in asks}
        self._write_held(list(drafts))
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


def _rows_in_batch(spans: Sequence[Kept]) -> Integers:
    return np.concatenate([np.arange(each.end - each.start) + each.first_row for each in spans])
