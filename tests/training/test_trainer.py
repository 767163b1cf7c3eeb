"""The trainer, in this process, against the plain reference of a head and against `transformers`."""

import json
import random
import shutil

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file

from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.training import Advanced, Example, Job, Measured, Recipe, Resumed
from stoker_engine.training import teacher as teacher_module
from stoker_engine.training.folder import RunFolder
from stoker_engine.training.head import head_config
from stoker_engine.training.run import train
from stoker_engine.training.teacher import Teacher
from stoker_engine.training.trainer import Trainer, draft_vocabulary
from support.checkpoints import END_OF_TURN
from support.eagle import ReferenceHead, write_tiny_target
from support.oracle import oracle_for

pytestmark = pytest.mark.usefixtures("own_torch_threads")

RECIPE = Recipe(draft_tokens=3, draft_vocab=200, answer_tokens=12, max_tokens=512, batch=2, seed=0)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny_target(tmp_path_factory.mktemp("target"))


def tokens(seed, count):
    return tuple(random.Random(seed).choices(range(256), k=count))


def job_for(target, folder, **changes):
    examples = [Example(tokens(seed, 5 + seed)) for seed in range(5)] + [Example(tokens(5, 4), tokens(6, 9))]
    held_out, stops = [Example(tokens(7, 6))], frozenset([END_OF_TURN])
    job = Job(str(target), str(folder), examples, held_out, stops, RECIPE, 2, 3e-3, "cpu", 1)
    return structs.replace(job, **changes)


def run(job, stop_at=lambda event: False):
    events = []

    def report(event):
        events.append(event)
        if stop_at(event):
            raise KeyboardInterrupt

    train(job, report)
    return events


@pytest.mark.parametrize("family", ["llama", "granitemoe", "deepseek_v3", "llama4_text"])
def test_lessons_and_unrolled_chains_match_the_references(tmp_path, family):
    target = write_tiny_target(tmp_path / "target", family)
    example = Example(tokens(0, 123), tokens(1, 12))  # the answer straddles a step's end, and a chunk's
    job, every = job_for(target, tmp_path, examples=[example]), list(example.prompt + example.answer)
    teacher = Teacher(job, open_checkpoint(str(target)), lambda _: None)
    trainer = Trainer(job, teacher, [example], None)
    trainer.step()  # so that no two norms are alike
    head, folder = trainer.head, tmp_path / "head"
    (folder / "training").mkdir(parents=True)
    RunFolder(folder).write_head(head_config(teacher.config, 200), head.published_tensors(torch.float32))
    reference, lesson = ReferenceHead(folder, target), teacher.lesson(example, head.target_ids)

    features = reference.features(every[:-1])
    torch.testing.assert_close(lesson.features.float(), features, atol=1e-3, rtol=1e-2)  # kept as bfloat16
    odds = oracle_for(target).logits(list(example.prompt), list(example.answer))[1:].softmax(1)[:, reference.target_ids]
    torch.testing.assert_close(lesson.odds, odds.gather(1, lesson.choices), atol=1e-4, rtol=0)
    torch.testing.assert_close(lesson.odds, odds.topk(32).values, atol=1e-4, rtol=0)

    unrolled = list(head.unroll(torch.tensor(every), features, len(example.prompt) - 1, 3))
    assert [len(each) for each in unrolled] == [11, 10, 9]
    for chain in range(9):
        known = len(example.prompt) + 1 + chain
        _, expected = reference.draft(every[:known], 3, forced=every[known:], features=features)
        got = torch.stack([each[chain] for each in unrolled])
        torch.testing.assert_close(got, expected[:, reference.target_ids], atol=1e-3, rtol=0)


def test_the_model_answers_bare_prompts_greedily(target, tmp_path):
    job = job_for(target, tmp_path, epochs=1, recipe=structs.replace(RECIPE, max_tokens=19))
    run(job)
    answers, every = RunFolder(tmp_path).read_answers(), job.examples + job.held_out
    assert sorted(answers) == [0, 1, 2, 3, 4, 6]
    for index, answer in answers.items():
        prompt = list(every[index].prompt)
        oracle_for(target).assert_greedy(prompt, list(answer))
        assert len(answer) == min(12, 19 - len(prompt)) or answer[-1] == END_OF_TURN


def test_the_draft_vocabulary_prefers_answers_then_prompts():
    assert draft_vocabulary([Example((7, 7, 7, 3), (9, 8, 9))], 10, 1) == [9]
    assert draft_vocabulary([Example((7, 7, 7, 3), (9, 8, 9))], 10, 3) == [7, 8, 9]
    assert draft_vocabulary([Example((7,), (2,))], 8, 100) == list(range(8))


@pytest.fixture(scope="module")
def finished(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    threads = torch.get_num_threads()
    events = run(job_for(target, folder))
    torch.set_num_threads(threads)
    return folder, events[-1]


def test_a_run_that_is_stopped_in_each_phase_ends_as_an_unbroken_one(target, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher_module, "_LESSONS_MEMORY_SHARE", 0)  # nor may it matter that no lesson is kept
    job = job_for(target, tmp_path)
    for phase, done in [("loading", 0), ("answering", 1), ("training", 2), ("measuring", 1), ("training", 5)]:
        with pytest.raises(KeyboardInterrupt):
            run(job, lambda at: isinstance(at, Advanced) and at.phase == phase and at.done >= done)  # noqa: B023
        if phase == "answering":  # as if it had been killed in the middle of a line
            answers = tmp_path / "training/answers.jsonl"
            answers.write_bytes(answers.read_bytes()[:-3])
    events = run(job)
    assert events[0] == Resumed(answers=6, steps=5)
    assert [each.done for each in events if isinstance(each, Advanced) and each.phase == "training"] == [6]
    assert events[-1] == finished[1]
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (tmp_path, finished[0])))


def test_a_finished_run_takes_more_epochs_or_another_recipe_on_the_same_answers(target, finished, tmp_path):
    folder = shutil.copytree(finished[0], tmp_path / "head")
    assert [each.epoch for each in run(job_for(target, folder, epochs=3)) if isinstance(each, Measured)] == [3]
    (folder / "training/checkpoint.pt").unlink()
    assert run(job_for(target, folder, recipe=structs.replace(RECIPE, draft_vocab=64)))[0] == Resumed(6, 0)
    assert json.loads((folder / "config.json").read_text())["draft_vocab_size"] == 64


def _overwrite(name, data):
    return lambda folder: (folder / "training" / name).write_bytes(data)


@pytest.mark.parametrize(
    ("changes", "damage", "cause"),
    [
        ({"recipe": structs.replace(RECIPE, batch=3)}, None, "began with --batch 2"),
        ({"held_out": [Example((1, 2))]}, None, "began with other examples"),
        ({}, _overwrite("run.json", b'{"version": 2}'), "has format 2, and this Stoker reads 1"),
        ({}, _overwrite("run.json", b"{"), "run.json is damaged"),
        ({}, _overwrite("checkpoint.pt", b"PK\3\4 cut short"), "checkpoint.pt is damaged"),
        ({}, _overwrite("checkpoint.pt", b"hello"), "checkpoint.pt is damaged"),
        ({}, lambda folder: shutil.rmtree(folder / "training"), "holds other files"),
    ],
)
def test_a_folder_that_cannot_be_resumed_is_refused_and_keeps_its_head(
    target, finished, tmp_path, changes, damage, cause
):
    folder = shutil.copytree(finished[0], tmp_path / "head")
    if damage:
        damage(folder)
    with pytest.raises(StokerError, match=cause):
        run(job_for(target, folder, **changes))
    assert (folder / "model.safetensors").read_bytes() == (finished[0] / "model.safetensors").read_bytes()


def test_another_model_or_a_second_run_at_once_is_refused(target, finished, tmp_path):
    with pytest.raises(StokerError, match="began with another model"):
        run(job_for(write_tiny_target(tmp_path / "other", seed=1), finished[0]))
    job = job_for(target, tmp_path / "head")
    with RunFolder(tmp_path / "head").claimed(job, "any"), pytest.raises(StokerError, match="another run is training"):
        run(job)


def test_a_run_that_diverges_says_so_and_writes_no_head(target, tmp_path):
    with pytest.raises(StokerError, match=r"diverged at step \d"):
        run(job_for(target, tmp_path, learning_rate=1e30))
    assert not (tmp_path / "model.safetensors").exists()
