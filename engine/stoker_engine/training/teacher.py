"""The target model, as a worker runs it: it writes answers, and shows its features and odds for any tokens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import torch
from msgspec import structs
from torch import Tensor

from stoker_core.checkpoint.eagle import default_feature_layers
from stoker_core.checkpoint.source import Checkpoint
from stoker_core.host import available_memory_bytes
from stoker_core.launch import WorkerSpec
from stoker_core.parallel.footprint import Setup
from stoker_core.protocol import Role, Sampling, Submit
from stoker_core.report import OnProgress
from stoker_core.scheduling.cache import KvCache
from stoker_core.scheduling.plan import Plan, Sampled
from stoker_core.scheduling.scheduler import Scheduler
from stoker_core.training import Example, Job
from stoker_engine.batch import BatchBuilder
from stoker_engine.hardware import choose_hardware
from stoker_engine.models.tap import Tap
from stoker_engine.shard_reader import ShardReader
from stoker_engine.startup import start_engine
from stoker_engine.weights import Weights, torch_dtype

_STREAMS = 32
_MOST_KV_BYTES = 2 * 2**30  # unless one sequence needs more; the rest of the device is for the head
_KEPT_CHOICES = 32  # of each distribution, so that a lesson's size does not follow the vocabulary
_LESSONS_MEMORY_SHARE = 0.4  # of the RAM that is available once the model is loaded
_GREEDY = Sampling(temperature=0)


@dataclass(frozen=True)
class Lesson:
    """Row i of the last two is what the target expects after token i of the answer."""

    features: Tensor  # for every token but the last
    choices: Tensor  # indices into the draft vocabulary
    odds: Tensor  # their probabilities, out of the whole vocabulary

    def to(self, device: torch.device) -> "Lesson":
        return Lesson(self.features.to(device), self.choices.to(device).long(), self.odds.to(device))


class Teacher:
    def __init__(self, job: Job, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
        self.config, self._job, self._checkpoint = checkpoint.config, job, checkpoint
        layers = default_feature_layers(self.config.layers)
        spec = WorkerSpec(
            "teacher", "teacher", job.source, Role.MIXED, "127.0.0.1", device=job.device, threads=job.threads
        )
        self._device = choose_hardware(spec, torch.cuda.device_count()).device
        setup = Setup.of(checkpoint, spec, self._device.type)
        kv_format = setup.kv_format
        longest = max(
            len(each.prompt) + (len(each.answer) or self._room(each.prompt)) for each in job.examples + job.held_out
        )
        self._sequence_blocks = kv_format.blocks_for(longest) + 1
        blocks = max(
            self._sequence_blocks, min(_STREAMS * self._sequence_blocks, kv_format.blocks_within(_MOST_KV_BYTES))
        )
        spec = structs.replace(spec, kv_device_bytes=kv_format.pool_bytes(blocks))
        self._engine = engine = start_engine(spec, checkpoint, on_progress)
        self.embedding = engine.runner.model.embedding
        self._step_tokens = engine.limits.step_tokens[Role.MIXED]
        self._tap = Tap(
            layers, self._step_tokens, self.config.hidden_size, torch_dtype(setup.activation_dtype), self._device
        )
        part, most_tokens = engine.footprint.ranks[0].kv, self._sequence_blocks * kv_format.block_size
        self._batches = BatchBuilder(kv_format, part, self.config.latent, 1, most_tokens, self._device)
        self._lessons: dict[Example, Lesson] = {}
        self._spare_bytes = int(available_memory_bytes() * _LESSONS_MEMORY_SHARE)

    def answer(self, prompts: Mapping[int, tuple[int, ...]]) -> Iterator[dict[int, tuple[int, ...]]]:
        """For each step, the greedy answers that it finished, under their prompts' keys."""
        engine, waiting, written = self._engine, iter(prompts.items()), defaultdict[str, list[int]](list)
        scheduler = Scheduler(KvCache(engine.kv_format, engine.kv_blocks), _STREAMS, lambda *_: None)
        while True:
            for key, prompt in islice(waiting, _STREAMS - scheduler.running - scheduler.queued):
                most_tokens, stops = self._room(prompt), self._job.stop_token_ids
                scheduler.add(Submit(str(key), list(prompt), len(prompt), most_tokens, _GREEDY, stops))
            if not (plan := scheduler.schedule(self._step_tokens)):
                return
            outputs = scheduler.update(plan, engine.runner.execute(plan))
            for output in outputs:
                written[output.request_id] += output.token_ids
            yield {int(each.request_id): tuple(written.pop(each.request_id)) for each in outputs if each.finish}

    def lesson(self, example: Example, target_ids: Tensor) -> Lesson:
        """Kept in RAM while there is room, and else computed each time. `target_ids` must never change."""
        lesson = self._lessons.get(example)
        if lesson is None:
            parts = zip(*self._passes(example, target_ids), strict=True)
            lesson = Lesson(*(torch.cat(each) for each in parts))
            if (size_bytes := lesson.features.nbytes + lesson.choices.nbytes + lesson.odds.nbytes) <= self._spare_bytes:
                self._lessons[example] = lesson
                self._spare_bytes -= size_bytes
        return lesson.to(self._device)

    def output_layer(self, target_ids: Tensor) -> tuple[Tensor, Tensor] | None:
        """The final norm's weight and those rows of the head, unless it is quantised."""
        head, weights = self._engine.footprint.ranks[0].blueprint.head, Weights(torch.device("cpu"))
        assert head
        norm, matrix = weights.tensor(head[0]), weights.matrix(head[1].matrices[0])
        if not isinstance(matrix, Tensor):
            return None
        weights.load(self._checkpoint.tensors, ShardReader(bypass_cache=False), lambda _: None)
        return norm, matrix[target_ids.cpu()].float() * self.config.logit_scale

    def _room(self, prompt: tuple[int, ...]) -> int:
        recipe = self._job.recipe
        return min(recipe.answer_tokens, min(recipe.max_tokens, self.config.context_tokens) - len(prompt))

    def _passes(self, example: Example, target_ids: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The scheduler cuts the tokens up, as it knows where a chunked cache lets it. Its cache starts empty."""
        token_ids = list(example.prompt + example.answer[:-1])
        scheduler = Scheduler(KvCache(self._engine.kv_format, self._sequence_blocks), 1, lambda *_: None)
        scheduler.add(Submit("lesson", token_ids, len(token_ids), 1, _GREEDY))
        while plan := scheduler.schedule(self._step_tokens):
            yield self._pass(plan, len(example.prompt), target_ids)
            scheduler.update(plan, {work.slot: Sampled([0]) for work in plan.work if work.samples})

    @torch.inference_mode()
    def _pass(self, plan: Plan, prompt_length: int, target_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (work,), model, count = plan.work, self._engine.runner.model, min(_KEPT_CHOICES, len(target_ids))
        rows = torch.arange(len(work.token_ids), device=self._device)[max(0, prompt_length - work.start) :]
        batch = replace(self._batches.build(plan), sampling=plan.work if len(rows) else [], sample_rows=rows)
        model.tap = self._tap
        logits = model.outputs(model.inputs(batch), batch, self._engine.runner.store.layers)
        model.tap = None
        features = self._tap.features[: len(work.token_ids)].to("cpu", torch.bfloat16, copy=True)
        if logits is None:
            return features, torch.empty(0, count, dtype=torch.int32), torch.empty(0, count)
        odds, choices = logits.float().softmax(1)[:, target_ids].topk(count)
        return features, choices.to("cpu", torch.int32), odds.cpu()
