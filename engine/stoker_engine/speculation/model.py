"""Drafts with a smaller model of the same vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from stoker_core.scheduling.plan import Plan, StepResult, Work
from stoker_core.speculation.proposer import Ask
from stoker_engine.batch import Batch
from stoker_engine.forward import Forward
from stoker_engine.models.decoder import Decoder
from stoker_engine.speculation.batches import DraftBatches
from stoker_engine.speculation.guesser import Guesser
from stoker_engine.speculation.streams import Kept, Streams


class _Written(NamedTuple):
    """The tokens, right or wrong, whose KV the latest draft left from `start` on."""

    start: int
    token_ids: list[int]


class ModelDrafter:
    """Implements `Drafter`.

    A full block has its KV by the end of the step that filled it. A stream's last block is caught up only for a draft,
    on whichever worker has the stream by then, so steps that draft nothing cost one pass for each block.
    """

    name = "draft model"

    def __init__(
        self, model: Decoder, forward: Forward, batches: DraftBatches, guesser: Guesser, block_size: int, most_rows: int
    ) -> None:
        self._model, self._forward, self._batches, self._guesser = model, forward, batches, guesser
        self._block_size, self._most_rows = block_size, most_rows
        self.streams = Streams()
        self._written: dict[int, _Written] = {}

    def begin(self, plan: Plan) -> None:
        self._batches.take_blocks(plan)
        for joined in plan.joined:
            self._written.pop(joined.slot, None)

    def observe(self, plan: Plan, batch: Batch, result: StepResult) -> None:
        due = []
        for kept in self.streams.follow(plan, batch, result):
            end = kept.end - kept.end % self._block_size
            if end > kept.start and (first := self._first_unwritten(kept)) < end:
                due.append(Work(kept.slot, first, kept.token_ids[first:end], None, False))
        self._write(due)

    def propose(self, asks: Sequence[Ask]) -> list[list[int]]:
        work = []
        for ask in asks:
            first = min(self._first_unwritten(ask), ask.start)
            work.append(Work(ask.slot, first, list(ask.token_ids[first:]), None, True))
        written = {each.slot: _Written(each.start, list(each.token_ids)) for each in work}
        if sum(len(each.token_ids) for each in work) > self._most_rows:
            self._write([Work(each.slot, each.start, each.token_ids[:-1], None, False) for each in work])
            work = [Work(ask.slot, ask.start, [ask.token_ids[-1]], None, True) for ask in asks]
        by_slot, drafts = {ask.slot: ask for ask in asks}, {ask.slot: list[int]() for ask in asks}
        step = 0
        while work:
            batch, logits = self._run(work)
            assert logits is not None
            drafting, work = [by_slot[each.slot] for each in batch.sampling], []
            for ask, token_id in zip(drafting, self._guesser.pick(logits, drafting, step), strict=True):
                drafts[ask.slot].append(token_id)
                if step + 1 < ask.count:
                    work.append(Work(ask.slot, ask.start + step + 1, [token_id], None, True))
                    written[ask.slot].token_ids.append(token_id)
            step += 1
        self._written |= written
        return list(drafts.values())

    def _first_unwritten(self, stream: Ask | Kept) -> int:
        """Never before the block of its `start`, since earlier ones may be shared."""
        block_start, written = stream.start - stream.start % self._block_size, self._written.get(stream.slot)
        if written is None:
            return block_start
        position = written.start
        known = stream.token_ids[position : position + len(written.token_ids)]
        for had, due in zip(written.token_ids, known, strict=False):
            if had != due:
                break
            position += 1
        return max(block_start, position)

    def _write(self, due: list[Work]) -> None:
        """In passes of about `most_rows`."""
        work, rows = list[Work](), 0
        for each in due:
            if work and rows + len(each.token_ids) > self._most_rows:
                self._run(work)
                work, rows = [], 0
            if each.token_ids:
                work.append(each)
                rows += len(each.token_ids)
        if work:
            self._run(work)

    def _run(self, work: list[Work]) -> tuple[Batch, Tensor | None]:
        plan = Plan([], work)
        batch = self._batches.build(plan, self._forward.padded_rows(plan))
        return batch, self._forward(self._model.inputs(batch), batch)
