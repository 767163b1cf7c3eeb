"""Executes plans on one rank. The same code runs on CPU and CUDA; only the kernels differ."""

import time
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from stoker_core.parallel.overhead import SAMPLED_ROWS
from stoker_core.scheduling.plan import Masks, Plan, StepResult, Work
from stoker_engine.batch import BatchBuilder
from stoker_engine.bus import Fence
from stoker_engine.drafter import Drafter
from stoker_engine.forward import Forward
from stoker_engine.kv_store import KvStore
from stoker_engine.models.decoder import Decoder
from stoker_engine.ranks.messages import Pulse
from stoker_engine.sampler import Drawn, Sampler


@dataclass(frozen=True)
class Launched:
    """A step that the device may still be working on."""

    slots: list[int]
    drawn: list[Drawn]
    expert_counts: Tensor | None
    fence: Fence
    began_s: float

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
        self.drafter = drafter
        self._batches, self._forward, self._sampler = batches, forward, sampler
        self._ended_s = 0.0
        self._latest: Launched | None = None

    def execute(self, plan: Plan) -> StepResult:
        return self.finish(self.launch(plan))

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Launched:
        """With the Triton kernels and one rank, it never waits for this step. A grammar waits for the one before."""
        if self._sampler:
            for joined in plan.joined:
                self._sampler.join(joined)
        batch = self._batches.build(plan, self._forward.padded_rows(plan))
        x = self.model.inputs(batch)
        began_s = time.monotonic()
        logits = self.model.pass_on(self._forward(x, batch))
        sampling = batch.sampling if self._sampler else []
        # Only now, so that a GPU has the forward pass to work on while the host makes the masks.
        masks = plan.guidance.masks(self._awaited_token) if plan.guidance else plan.masks
        drawn = [] if logits is None else self._sample(logits[: len(sampling)], sampling, masks)
        expert_counts = self.model.tally.take_if_due() if self.model.tally else None
        self._latest = Launched([work.slot for work in sampling], drawn, expert_counts, Fence(x.device), began_s)
        return self._latest

    def finish(self, step: Launched) -> StepResult:
        """In the order of the launches, from any one thread. The step's KV is written once it returns."""
        with self.pulse.waits(self.store.device.type == "cuda"):  # a GPU that stands in a collective shows only here
            step.fence.wait()
        if self.model.tally and step.expert_counts is not None:
            self.model.tally.add(step.expert_counts)
        began_s, self._ended_s = max(step.began_s, self._ended_s), time.monotonic()
        self.pulse.busy_s += self._ended_s - began_s
        self.pulse.steps += 1
        return dict(zip(step.slots, chain.from_iterable(each.read() for each in step.drawn), strict=True))

    def _awaited_token(self, slot: int) -> int:
        """Two plans at most are in flight, so it comes from the launch before."""
        assert self._latest
        return self._latest.token_by_slot[slot]

    def _sample(self, logits: Tensor, sampling: list[Work], masks: Masks | None) -> list[Drawn]:
        drawn = []
        for first in range(0, len(sampling), SAMPLED_ROWS):
            assert self._sampler
            rows = slice(first, first + SAMPLED_ROWS)
            slots = [work.slot for work in sampling[rows]]
            positions = [work.start + len(work.token_ids) for work in sampling[rows]]
            drawn.append(each := self._sampler.sample(logits[rows], slots, positions, masks))
            self._batches.note_sampled(each.slots, each.token_ids)
        return drawn
