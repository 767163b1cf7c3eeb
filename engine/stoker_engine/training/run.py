"""A whole run: the target answers the prompts, then the head learns the answers, epoch by epoch."""

import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.training import Advanced, Event, Example, Job, Measured, Resumed
from stoker_engine.training.folder import RunFolder
from stoker_engine.training.head import head_config
from stoker_engine.training.teacher import Teacher
from stoker_engine.training.trainer import Trainer
from stoker_engine.weights import torch_dtype

CHECKPOINT_EVERY_S = 120.0

Report = Callable[[Event], None]


def train(job: Job, report: Report) -> None:
    """To stop the run with nothing lost, `report` raises `KeyboardInterrupt`."""
    checkpoint, folder = open_checkpoint(job.source), RunFolder(Path(job.folder))
    with folder.claimed(job, checkpoint.identity):
        answers, state = folder.read_answers(), folder.read_checkpoint()
        if answers or state:
            report(Resumed(len(answers), state["steps"] if state else 0))
        teacher = Teacher(job, checkpoint, lambda at: report(Advanced("loading", at.done_bytes, at.total_bytes)))
        every = _answered(job, teacher, folder, answers, report)
        examples = _with_guesses(every[: len(job.examples)], "training")
        held_out = _with_guesses(every[len(job.examples) :], "held-out")
        torch.set_num_threads(job.threads)  # the engine leaves it one, since its kernels bring their own
        trainer = Trainer(job, teacher, examples, state)
        del state
        while True:
            _finish_epoch(trainer, folder, report)
            config, head = teacher.config, trainer.head
            folder.write_head(
                head_config(config, len(head.target_ids)), head.published_tensors(torch_dtype(config.dtype))
            )
            report(_measure(job, trainer, examples, held_out, report))
            if trainer.steps >= trainer.total_steps:
                return


def _answered(
    job: Job, teacher: Teacher, folder: RunFolder, answers: dict[int, tuple[int, ...]], report: Report
) -> list[Example]:
    every = job.examples + job.held_out
    prompts = {index: each.prompt for index, each in enumerate(every) if not each.answer and index not in answers}
    total = len(answers) + len(prompts)
    for finished in teacher.answer(prompts):
        for index, answer in finished.items():
            folder.add_answer(index, answer)
        answers |= finished
        report(Advanced("answering", len(answers), total))
    return [Example(each.prompt, each.answer or answers[index]) for index, each in enumerate(every)]


def _with_guesses(examples: list[Example], kind: str) -> list[Example]:
    if kept := [example for example in examples if len(example.answer) > 1]:
        return kept
    raise StokerError(f"no {kind} answer has more than one token, so there is nothing to guess; add other prompts")


def _finish_epoch(trainer: Trainer, folder: RunFolder, report: Report) -> None:
    last = min(trainer.total_steps, (trainer.steps // trainer.steps_per_epoch + 1) * trainer.steps_per_epoch)
    saved_s = time.monotonic()
    while trainer.steps < last:
        loss = trainer.step()
        try:
            report(Advanced("training", trainer.steps, trainer.total_steps, loss))
        except KeyboardInterrupt:
            folder.write_checkpoint(trainer.state())
            raise
        if trainer.steps == last or time.monotonic() - saved_s >= CHECKPOINT_EVERY_S:
            folder.write_checkpoint(trainer.state())
            saved_s = time.monotonic()


def _measure(job: Job, trainer: Trainer, examples: list[Example], held_out: list[Example], report: Report) -> Measured:
    runs = Counter[int]()
    for done, example in enumerate(held_out, 1):
        runs.update(trainer.accepted_runs(example))
        report(Advanced("measuring", done, len(held_out)))
    shares = [
        sum(steps for kept, steps in runs.items() if kept > position) / runs.total()
        for position in range(job.recipe.draft_tokens)
    ]
    held_out_tokens, trained_tokens = (sum(len(each.answer) for each in some) for some in (held_out, examples))
    return Measured(trainer.steps // trainer.steps_per_epoch, 1 + sum(shares), shares, held_out_tokens, trained_tokens)
