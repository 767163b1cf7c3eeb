"""Executes plans on one rank. The same code runs on CPU and CUDA; only the kernels differ."""

import time
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice

import torch
from torch import Tensor

from stoker_core.parallel.overhead import SAMPLED_ROWS
from stoker_core.scheduling.plan import Masks, Plan, StepResult, Work
from stoker_core.speculation.proposer import Fuse
from stoker_core.speculation.verify import keep_agreed
from stoker_engine.batch import Batch, BatchBuilder
from stoker_engine.bus import Fence
from stoker_engine.drafter import Drafter
from stoker_engine.forward import Forward
from stoker_engine.kv_store import KvStore
from stoker_engine.models.decoder import Decoder
from stoker_engine.ranks.messages import Pulse, Wish
from stoker_engine.sampler import Drawn, Sampler


@dataclass(frozen=True)
class Launched:
    """A step that the device may still be working on."""

    slots: list[int]
    drawn: list[Drawn]
    expert_counts: Tensor | None
    layer_ends: list[Fence]
    fence: Fence
    began_s: float
    plan: Plan
    batch: Batch

    @cached_property
    def token_by_slot(self) -> dict[int, int]:
        """It waits for the device."""
        self.fence.wait()
        return dict(zip(self.slots, chain.from_iterable(each.read_token_ids() for each in self.drawn), strict=True))


class Runner:
    def __init__(
        self,
        model: Decoder,
        store: KvStore,
        batches: BatchBuilder,
        forward: Forward,
        sampler: Sampler | None,
        pulse: Pulse,
        drafter: Drafter | None = None,
    ) -> None:
        """Of a worker's ranks, only the one with the `sampler` has results."""
        self.model = model
        self.store = store
        self.pulse = pulse
        self.drafter, self.fuse = drafter, Fuse()
        self._batches, self._forward, self._sampler = batches, forward, sampler
        self._ended_s = 0.0
        self._latest: Launched | None = None
        self._drafted_slots = set[int]()  # whose plan is still to come, though the drafter has had its blocks

    def execute(self, plan: Plan) -> StepResult:
        return self.finish(self.launch(plan))

    @torch.inference_mode()
    def propose(self, wishes: list[Wish]) -> list[list[int]]:
        """On the sampling rank of several, between steps. After the drafter's failure, the drafts are empty."""
        began_s = time.monotonic()
        drafts = self.fuse.call(partial(self._propose, wishes))
        self.pulse.busy_s += time.monotonic() - began_s
        return drafts or [[] for _ in wishes]

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Launched:
        """With the Triton kernels and one rank, it never waits for this step. A grammar waits for the one before."""
        if self._sampler:
            for joined in plan.joined:
                self._sampler.join(joined)
        if self.drafter:
            rest = Plan(plan.joined, [work for work in plan.work if work.slot not in self._drafted_slots])
            self._drafted_slots.difference_update([work.slot for work in plan.work])
            self.fuse.call(partial(self.drafter.begin, rest))
        if plan.drafting:
            plan.drafting.fill(plan)
        batch = self._batches.build(plan, self._forward.padded_rows(plan))
        x = self.model.inputs(batch)
        began_s = time.monotonic()
        logits = self.model.pass_on(self._forward(x, batch))
        sampling = batch.sampling if self._sampler else []
        # Only now, so that a GPU has the forward pass to work on while the host makes the masks.
        masks = plan.guidance.masks(self._awaited_token) if plan.guidance else plan.masks
        sample = self._sample_drafts if any(work.drafted for work in sampling) else self._sample
        drawn = [] if logits is None else sample(logits, sampling, masks)
        expert_counts = self.model.tally.take_if_due() if self.model.tally else None
        slots, layer_ends = [work.slot for work in sampling], self.model.take_layer_ends()
        self._latest = Launched(slots, drawn, expert_counts, layer_ends, Fence(x.device), began_s, plan, batch)
        return self._latest

    def finish(self, step: Launched) -> StepResult:
        """In the order of the launches, from any one thread. The step's KV is written once it returns."""
        with self.pulse.waits(self.store.device.type == "cuda"):  # a GPU that stands in a collective shows only here
            for layer_end in step.layer_ends:
                layer_end.wait()
                self.pulse.device_layers += 1
            step.fence.wait()
        if self.model.tally and step.expert_counts is not None:
            self.model.tally.add(step.expert_counts)
        began_s, self._ended_s = max(step.began_s, self._ended_s), time.monotonic()
        self.pulse.busy_s += self._ended_s - began_s
        result = self._result(step)
        if self.drafter:
            with torch.inference_mode():
                self.fuse.call(partial(self.drafter.observe, step.plan, step.batch, result))
            Fence(self.store.device).wait()  # its KV is copied with the target's
            self.pulse.busy_s += time.monotonic() - self._ended_s
        self.pulse.steps += 1
        return result

    def _propose(self, wishes: list[Wish]) -> list[list[int]]:
        assert self.drafter
        self._drafted_slots.update(wish.slot for wish in wishes)
        self.drafter.begin(Plan([], [Work(wish.slot, 0, [], wish.new_blocks, True) for wish in wishes]))
        return self.drafter.propose([self.drafter.streams.ask(wish.slot, wish.count) for wish in wishes])

    def _result(self, step: Launched) -> StepResult:
        draws, sampling = chain.from_iterable(each.read() for each in step.drawn), step.batch.sampling
        if not self._sampler or not any(work.drafted for work in sampling):
            return dict(zip(step.slots, draws, strict=True))
        result = {work.slot: keep_agreed(work, list(islice(draws, 1 + work.drafted))) for work in sampling}
        with torch.inference_mode():
            self._sampler.keep(result)
        return result

    def _awaited_token(self, slot: int) -> int:
        """Two plans at most are in flight, so it comes from the launch before."""
        assert self._latest
        return self._latest.token_by_slot[slot]

    def _sample(self, logits: Tensor, sampling: list[Work], masks: Masks | None) -> list[Drawn]:
        drawn = []
        for first in range(0, len(sampling), SAMPLED_ROWS):
            assert self._sampler
            rows = slice(first, min(first + SAMPLED_ROWS, len(sampling)))
            slots = [work.slot for work in sampling[rows]]
            positions = [work.start + len(work.token_ids) for work in sampling[rows]]
            drawn.append(each := self._sampler.sample(logits[rows], slots, positions, masks))
            self._batches.note_sampled(each.slots, each.token_ids)
        return drawn

    def _sample_drafts(self, logits: Tensor, sampling: list[Work], masks: Masks | None) -> list[Drawn]:
        """After each row's last known token, and after each of its guesses."""
        assert self._sampler
        rows = [(work, count) for work in sampling for count in range(1 + work.drafted)]
        drawn = []
        for first in range(0, len(rows), SAMPLED_ROWS):
            own = rows[first : first + SAMPLED_ROWS]
            slots, guesses = [work.slot for work, _ in own], [work.draft[:count] for work, count in own]
            positions = [work.start + len(work.token_ids) - work.drafted + count for work, count in own]
            drawn.append(self._sampler.sample(logits[first : first + len(own)], slots, positions, masks, guesses))
        return drawn
