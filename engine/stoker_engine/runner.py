"""Executes plans. The same code runs on CPU and CUDA; only the kernels differ."""

import torch

from stoker_core.scheduling.plan import Plan, StepResult
from stoker_engine.batch import BatchBuilder
from stoker_engine.kv_store import KvStore
from stoker_engine.models.dense import DenseModel
from stoker_engine.sampler import Sampler


class Runner:
    def __init__(self, model: DenseModel, store: KvStore, batches: BatchBuilder, sampler: Sampler) -> None:
        self._model = model
        self.store = store
        self._batches = batches
        self._sampler = sampler
        self.layers_run = 0

    @torch.inference_mode()
    def execute(self, plan: Plan) -> StepResult:
        for joined in plan.joined:
            self._sampler.join(joined)
        logits = self._model.logits(self._batches.build(plan), self.store.layers, self._count_layer)
        sampling = [work for work in plan.work if work.samples]
        if not sampling:
            if logits.is_cuda:  # the scheduler takes a finished step to mean that its KV is written
                torch.cuda.current_stream(logits.device).synchronize()
            return {}
        slots = [work.slot for work in sampling]
        positions = [work.start + len(work.token_ids) for work in sampling]
        return dict(zip(slots, self._sampler.sample(logits, slots, positions), strict=True))

    def _count_layer(self) -> None:
        self.layers_run += 1
