"""Fits a head to the target's lessons, and measures what speculation would gain with it."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_core.errors import StokerError
from stoker_core.training import Example, Job
from stoker_engine.training.head import Head
from stoker_engine.training.teacher import Lesson, Teacher

_DEPTH_DECAY = 0.8  # a later guess counts only if all before it were right
_WARM_UP_STEPS = 10
_WARM_UP_SHARE = 0.03  # on top of those
_LAST_RATE_SHARE = 0.02
_SCALE_EXAMPLES = 16


def draft_vocabulary(examples: Sequence[Example], vocab_size: int, wanted: int) -> list[int]:
    """The tokens that are most frequent in answers, then in prompts, then the lowest, which tokenizers merge first."""
    in_answers = Counter(token for example in examples for token in example.answer)
    in_prompts = Counter(token for example in examples for token in example.prompt)
    return sorted(sorted(range(vocab_size), key=lambda token: (-in_answers[token], -in_prompts[token]))[:wanted])


def _cross_entropy(logits: Tensor, choices: Tensor, odds: Tensor) -> Tensor:
    # Sharp logits give subnormal gradients, with which a CPU's products take several times as long.
    logits.register_hook(lambda gradient: F.hardshrink(gradient, 1e-20))  # type: ignore[no-untyped-call]
    return -(logits.log_softmax(1).gather(1, choices) * odds).sum()


class Trainer:
    """A step depends only on its number and the state, so a resumed run ends as an unbroken one would."""

    def __init__(self, job: Job, teacher: Teacher, examples: Sequence[Example], state: dict[str, Any] | None) -> None:
        self._job, self._teacher, self._examples = job, teacher, examples
        self.steps_per_epoch = math.ceil(len(examples) / job.recipe.batch)
        self.total_steps = job.epochs * self.steps_per_epoch
        self.steps: int = state["steps"] if state else 0
        self._order: tuple[int, list[Example]] = (-1, [])
        torch.manual_seed(job.recipe.seed)
        vocabulary = draft_vocabulary(examples, teacher.config.vocab_size, job.recipe.draft_vocab)
        self.head = Head(teacher.config, teacher.embedding, torch.tensor(vocabulary))
        self._optimizer = torch.optim.AdamW(self.head.parameters(), betas=(0.9, 0.95), weight_decay=0.01, fused=True)
        if state:
            self.head.load_state_dict(state["head"])
            self._optimizer.load_state_dict(state["optimizer"])
        else:
            self._start_from_target()

    def state(self) -> dict[str, Any]:
        return {"steps": self.steps, "head": self.head.state_dict(), "optimizer": self._optimizer.state_dict()}

    def step(self) -> float:
        """Gives the mean loss of a guess."""
        batch, depth = self._batch(), self._job.recipe.draft_tokens
        weight = sum(len(example.answer) - 1 for example in batch) * sum(_DEPTH_DECAY**each for each in range(depth))
        self._optimizer.zero_grad()
        mean_loss = 0.0
        for example in batch:
            lesson = self._lesson(example)
            losses = [
                _DEPTH_DECAY**step * _cross_entropy(logits, lesson.choices[step:], lesson.odds[step:])
                for step, logits in enumerate(self._unroll(example, lesson))
            ]
            loss = torch.stack(losses).sum() / weight
            torch.autograd.backward(loss)
            mean_loss += loss.item()
        if not torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0).isfinite():
            raise StokerError(f"training diverged at step {self.steps + 1}; run it again with a lower --learning-rate")
        self._optimizer.param_groups[0]["lr"] = self._learning_rate()
        self._optimizer.step()
        self.steps += 1
        return mean_loss

    @torch.no_grad()
    def accepted_runs(self, example: Example) -> Iterator[int]:
        """For each step of greedy speculation that would write the answer, how many of its guesses are kept.

        Chains are fed the answer's tokens, which are their own guesses for as long as it matters.
        """
        due = example.answer[1:]  # the first comes from the prefill
        guesses = [
            self.head.target_ids[each.argmax(1)].tolist() for each in self._unroll(example, self._lesson(example))
        ]
        chain = 0
        while chain < len(due):
            most, kept = min(len(guesses), len(due) - chain - 1), 0  # a step's last token is the target's own
            while kept < most and guesses[kept][chain] == due[chain + kept]:
                kept += 1
            yield kept
            chain += kept + 1

    @torch.no_grad()
    def _start_from_target(self) -> None:
        """The target's own output layer already knows which tokens are alike."""
        if output := self._teacher.output_layer(self.head.target_ids):
            self.head.norm.weight.copy_(output[0])
            self.head.lm_head.weight.copy_(output[1])
        some = random.Random(self._job.recipe.seed).sample(self._examples, min(len(self._examples), _SCALE_EXAMPLES))
        rows = torch.cat([self._lesson(example).features[len(example.prompt) :] for example in some])
        sizes = rows.float().square().mean(0).sqrt()
        self.head.feature_scale.copy_(1 / sizes.clamp(min=sizes.median().item() / 10 + 1e-6))

    def _lesson(self, example: Example) -> Lesson:
        return self._teacher.lesson(example, self.head.target_ids)

    def _unroll(self, example: Example, lesson: Lesson) -> Iterator[Tensor]:
        token_ids = torch.tensor(example.prompt + example.answer, device=lesson.features.device)
        return self.head.unroll(token_ids, lesson.features, len(example.prompt) - 1, self._job.recipe.draft_tokens)

    def _batch(self) -> list[Example]:
        recipe, (epoch, index) = self._job.recipe, divmod(self.steps, self.steps_per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, random.Random(f"{recipe.seed}/{epoch}").sample(self._examples, len(self._examples))
        return self._order[1][index * recipe.batch : (index + 1) * recipe.batch]

    def _learning_rate(self) -> float:
        rising = (self.steps + 1) / (_WARM_UP_STEPS + _WARM_UP_SHARE * self.total_steps)
        falling = 1 - (1 - _LAST_RATE_SHARE) * self.steps / self.total_steps
        return self._job.learning_rate * min(rising, falling)
