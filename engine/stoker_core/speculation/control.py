"""One worker's speculation: who drafts how much in a step, and what came of it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import index

from stoker_core.scheduling.plan import Plan, Sampled, StepResult, Work
from stoker_core.scheduling.sequence import Sequence
from stoker_core.speculation.proposer import Ask, Fuse, Proposer
from stoker_core.speculation.settings import AUTO, MAX_DRAFT_TOKENS, DraftLength, SpeculationReport
from stoker_core.speculation.tuner import Outcome, Ratio, Tuner


@dataclass
class _StepDrafts:
    rows: list[tuple[Work, Ask]]
    propose: Callable[[list[Ask]], list[list[int]]]
    clock: Callable[[], float]
    proposing_s: float = 0.0

    def fill(self, plan: Plan) -> None:
        began_s = self.clock()
        drafts = self.propose([ask for _, ask in self.rows])
        self.proposing_s = self.clock() - began_s
        for (work, ask), proposed in zip(self.rows, drafts, strict=False):
            draft = plan.guidance.fit(work, proposed, ask.count) if plan.guidance else proposed
            work.token_ids, work.drafted = work.token_ids + draft, len(draft)


def _ask(sequence: Sequence, count: int) -> Ask:
    request = sequence.request
    return Ask(
        sequence.slot, sequence.id, sequence.token_ids, count, request.sampling, request.tenant, request.prompt_length
    )


def _outcome(work: Work, ask: Ask, sampled: Sampled) -> Outcome:
    """Once the request has taken its tokens: guesses past a stop token win nothing. An aborted one takes none."""
    taken = len(ask.token_ids) - work.start - 1
    return Outcome(ask.count, work.drafted, (taken or len(sampled.token_ids)) - 1)


class Speculation:
    """A scheduler's `Lookahead`. It is for a cadence that plans nothing on a token before it is known."""

    def __init__(
        self,
        proposer: Proposer,
        order: DraftLength,
        vocab_size: int,
        fuse: Fuse | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.order = order
        self._proposer, self._vocab_size, self._clock = proposer, vocab_size, clock
        self._fuse = fuse or Fuse()
        self._tuner = Tuner()
        self._streams, self._room_tokens = 1, MAX_DRAFT_TOKENS  # of the latest plan with streams; the room is each's
        self._stream_steps = 0
        self._drafted, self._accepted = [0] * MAX_DRAFT_TOKENS, [0] * MAX_DRAFT_TOKENS
        self._tokens_per_step = Ratio()

    def widen(self, plan: Plan, streams: list[tuple[Work, Sequence]], spare_tokens: int) -> None:
        self._streams, self._room_tokens = len(streams), min(MAX_DRAFT_TOKENS, spare_tokens // len(streams))
        if self._fuse.failure:
            return
        if self.order == AUTO:
            length = self._tuner.next_length(self._streams, self._room_tokens)
        else:
            length = min(self.order, self._room_tokens)
        rows = [
            (work, _ask(sequence, count))
            for work, sequence in (streams if length else ())
            if (count := sequence.reserve_draft(work, length))
        ]
        plan.drafting = _StepDrafts(rows, self._propose, self._clock)

    def record(self, plan: Plan, result: StepResult, step_s: float) -> None:
        if not isinstance(drafts := plan.drafting, _StepDrafts):
            return
        outcomes = [_outcome(work, ask, result[work.slot]) for work, ask in drafts.rows]
        for outcome in outcomes:
            for position in range(outcome.drafted):
                self._drafted[position] += 1
                self._accepted[position] += position < outcome.accepted
        streams = sum(len(work.token_ids) - work.drafted == 1 for work in plan.work)
        self._stream_steps += streams
        self._tokens_per_step.add(streams + sum(each.accepted for each in outcomes), streams)
        self._tuner.add_outcomes(outcomes)
        if streams == len(plan.work):
            self._tuner.add_timing(streams, outcomes, step_s, drafts.proposing_s if outcomes else 0.0)

    def report(self, *, idle: bool = False) -> SpeculationReport:
        """An idle worker gives what it would do with one stream."""
        streams, room_tokens = (1, MAX_DRAFT_TOKENS) if idle else (self._streams, self._room_tokens)
        failure = self._fuse.failure
        wanted = self._tuner.best(streams, room_tokens) if self.order == AUTO else self.order
        length = 0 if failure else min(wanted, room_tokens)
        gains, positions = self._tuner.gains(streams, length), sum(map(bool, self._drafted))
        return SpeculationReport(
            proposer=self._proposer.name,
            order=self.order,
            drafted_tokens=sum(self._drafted),
            accepted_tokens=sum(self._accepted),
            stream_steps=self._stream_steps,
            drafted_by_position=tuple(self._drafted[:positions]),
            accepted_by_position=tuple(self._accepted[:positions]),
            length=length,
            tokens_per_step=round(self._tokens_per_step.value, 3) if self._stream_steps and not failure else None,
            net_gain=round(gains[-1], 3) if gains else None,
            off_reason=None if length else failure or self._why_off(room_tokens, is_timed=bool(gains)),
            failed=failure is not None,
        )

    def _why_off(self, room_tokens: int, *, is_timed: bool) -> str:
        if self.order == 0:
            return "the draft length is set to 0"
        if not room_tokens:
            return "steps are full without drafts"
        return "drafts would cost more than they win" if is_timed else "no draft has been timed at this load yet"

    def _propose(self, asks: list[Ask]) -> list[list[int]]:
        return (self._fuse.call(lambda: self._checked_drafts(asks)) if asks else None) or []

    def _checked_drafts(self, asks: list[Ask]) -> list[list[int]]:
        """A token that the model lacks would fail the step that others share."""
        pairs = zip(asks, self._proposer.propose(asks), strict=True)
        drafts = [[index(token_id) for token_id in draft[: ask.count]] for ask, draft in pairs]
        if any(not 0 <= token_id < self._vocab_size for draft in drafts for token_id in draft):
            raise ValueError(f"it drafted a token outside the vocabulary of {self._vocab_size}")
        return drafts
