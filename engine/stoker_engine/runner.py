"""Executes plans on one rank. The same code runs on CPU and CUDA; only the kernels differ."""

import time

import torch
from torch import Tensor

from stoker_core.parallel.overhead import SAMPLED_ROWS
from stoker_core.scheduling.plan import Plan, StepResult, Work
from stoker_engine.batch import BatchBuilder
from stoker_engine.kv_store import KvStore
from stoker_engine.models.decoder import Decoder
from stoker_engine.ranks.messages import Pulse
from stoker_engine.sampler import Sampler


class Runner:
    def __init__(
        self, model: Decoder, store: KvStore, batches: BatchBuilder, sampler: Sampler | None, pulse: Pulse
    ) -> None:
        """Of a worker's ranks, only the one with the `sampler` has results."""
        self.model = model
        self.store = store
        self._batches = batches
        self._sampler = sampler
        self.pulse = pulse

    @torch.inference_mode()
    def execute(self, plan: Plan) -> StepResult:
        if self._sampler:
            for joined in plan.joined:
                self._sampler.join(joined)
        batch = self._batches.build(plan)
        x = self.model.inputs(batch)
        began_s = time.monotonic()
        logits = self.model.logits(x, batch, self.store.layers)
        with self.pulse.waits(x.is_cuda):  # a GPU that stands in a collective shows only here
            result = _sample(self._sampler, logits, batch.sampling) if self._sampler and logits is not None else {}
            if x.is_cuda:  # the scheduler takes a finished step to mean that its KV is written
                torch.cuda.current_stream(x.device).synchronize()
        if self.model.tally:
            self.model.tally.read_if_due()
        self.pulse.busy_s += time.monotonic() - began_s
        self.pulse.steps += 1
        return result


def _sample(sampler: Sampler, logits: Tensor, sampling: list[Work]) -> StepResult:
    result: StepResult = {}
    for first in range(0, len(sampling), SAMPLED_ROWS):
        rows = slice(first, first + SAMPLED_ROWS)
        slots = [work.slot for work in sampling[rows]]
        positions = [work.start + len(work.token_ids) for work in sampling[rows]]
        result.update(zip(slots, sampler.sample(logits[rows], slots, positions), strict=True))
    return result
