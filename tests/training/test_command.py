"""`stoker train-draft` as a user runs it, on a tiny model."""

import json
import random
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from stoker_console.examples import ExampleReader
from stoker_core.checkpoint.source import open_checkpoint
from stoker_gateway.text.codec import TextCodec
from support.checkpoints import TINY_VOCAB_SIZE
from support.eagle import ReferenceHead, write_tiny_head, write_tiny_target
from support.fleet import DEADLINE_S, Family, eventually, fleet_up, stoker
from support.oracle import oracle_for

DEPTH, ANSWER_TOKENS, HELD_OUT = 3, 32, 10
PROMPTS = ["".join(random.Random(seed).choices("abcdefghijklmnopqrst", k=6)) for seed in range(110)]


@dataclass(frozen=True)
class Trained:
    folder: Path
    report: dict
    said: str
    held_out: list[tuple[list[int], list[int]]]  # with the model's answers


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """With larger weights, its answers would be too erratic for a head to learn in seconds."""
    return write_tiny_target(tmp_path_factory.mktemp("target"), initializer_range=0.03)


def arguments(target, root, *more):
    (root / "prompts.txt").write_text("\n".join([*PROMPTS, "x" * 3000]))
    settings = {"draft-tokens": DEPTH, "answer-tokens": ANSWER_TOKENS, "held-out": HELD_OUT, "draft-vocab": 200}
    settings |= {"batch": 2, "learning-rate": 3e-3, "threads": 1, "device": "cpu", "out": root / "head"}
    return ["train-draft", target, root / "prompts.txt", "--raw", *(f"--{k}={v}" for k, v in settings.items()), *more]


@pytest.fixture(scope="module")
def trained(target, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    done = stoker(*arguments(target, root, "--epochs=2", "--json"))
    assert done.returncode == 0, done.stderr
    codec, oracle = TextCodec(open_checkpoint(str(target)).text_files.files), oracle_for(target)
    _, aside = ExampleReader(codec, TINY_VOCAB_SIZE, 2048, raw=True).read(root / "prompts.txt").split(HELD_OUT, 0)
    held_out = [(list(each.prompt), oracle.greedy(each.prompt, ANSWER_TOKENS)) for each in aside]
    return Trained(root / "head", json.loads(done.stdout), done.stderr, held_out)


def reference_runs(head, target, held_out):
    reference = ReferenceHead(head, target)
    return [run for prompt, answer in held_out for run in reference.accepted_runs(prompt, answer, DEPTH)]


def test_the_reference_finds_the_acceptance_that_was_reported_and_none_in_an_untrained_head(target, trained, tmp_path):
    runs = reference_runs(trained.folder, target, trained.held_out)
    untrained = reference_runs(write_tiny_head(tmp_path, target), target, trained.held_out)
    assert 1 + sum(untrained) / len(untrained) < 1.05 and 1 + sum(runs) / len(runs) > 1.2
    assert trained.report["tokens_per_step"] == pytest.approx(1 + sum(runs) / len(runs), rel=0.05)
    by_position = [sum(run > position for run in runs) / len(runs) for position in range(DEPTH)]
    assert trained.report["acceptance_by_position"] == pytest.approx(by_position, abs=0.04)


def test_it_says_what_it_did(trained):
    counts = {"examples": 100, "held_out": 10, "too_long_lines": [111], "epoch": 2, "folder": str(trained.folder)}
    assert counts.items() <= trained.report.items()
    for words in ("the first on line 111", "Epoch 1: ", "Epoch 2: ", f"--speculate {trained.folder}"):
        assert words in trained.said


def test_the_head_has_the_original_layout(target, trained, tmp_path):
    shape = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 136}
    published = write_tiny_head(tmp_path, target, draft_vocab_size=200, **shape)
    own, expected = (load_file(each / "model.safetensors") for each in (trained.folder, published))
    assert {k: (v.shape, v.dtype) for k, v in own.items()} == {k: (v.shape, v.dtype) for k, v in expected.items()}
    assert torch.equal(own["t2d"].nonzero()[:, 0], torch.arange(200) + own["d2t"])


@pytest.mark.full
@pytest.mark.parametrize("roles", [("--mixed", 1), ("--prefill", 1, "--decode", 1)], ids=["mixed", "disaggregated"])
def test_a_fleet_gets_the_acceptance_that_was_reported(target, trained, tmp_path, roles):
    flags = (*roles, "--speculate", trained.folder, "--speculate-tokens", DEPTH, "--kv-device", "4MiB")
    with fleet_up(tmp_path, target, *flags) as fleet:
        for prompt, answer in trained.held_out:
            got = fleet.client.completions.create(model="model", prompt=prompt, max_tokens=ANSWER_TOKENS, temperature=0)
            assert got.choices[0].text == oracle_for(target).text(answer)
        generated = sum(len(answer) for _, answer in trained.held_out)

        def counted():
            workers = fleet.workers().values()
            return sum(each["generated_tokens"] for each in workers) >= generated and workers

        accepted = sum(each["speculation"]["accepted_tokens"] for each in eventually(counted, "the workers' counts"))
    decoded = generated - HELD_OUT
    assert decoded / (decoded - accepted) == pytest.approx(trained.report["tokens_per_step"], rel=0.05)


@pytest.mark.full
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["interrupted", "killed"])
def test_when_the_command_ends_so_does_its_trainer_and_the_run_can_be_resumed(target, tmp_path, how):
    with Family() as family:
        command = family.start(
            *arguments(target, tmp_path, "--epochs=1000"), stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        assert any(line.startswith("Epoch 1:") for line in command.stdout)
        command.send_signal(how)
        _, complaint = command.communicate(timeout=DEADLINE_S)
        assert "Traceback" not in complaint
        if how == signal.SIGINT:
            assert command.returncode == 1 and "the same command resumes the run" in complaint
        eventually(lambda: not family.members(), "the trainer's end")
    steps = torch.load(tmp_path / "head/training/checkpoint.pt")["steps"]
    done = stoker(*arguments(target, tmp_path, "--epochs=1"))
    assert steps >= 50  # those of the first epoch
    assert done.returncode == 0 and f"with 110 answers written and {steps:,} steps taken" in done.stdout


def test_bad_input_is_refused_with_its_cause(target, tiny_model, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": 4}\n')
    good, out = arguments(target, tmp_path), ["--out", tmp_path / "head"]
    for given, status, cause in [
        (["train-draft", target, tmp_path / "bad.jsonl", *out], 2, "bad.jsonl, line 2: it needs `messages`"),
        ([*good, "--learning-rate=nan"], 2, "above 0"),
        (["train-draft", tiny_model, *good[2:]], 1, "at least 4 layers, and this has 2"),
        ([*good, "--out", target], 1, "holds other files"),
    ]:
        done = stoker(*given)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False) and cause in done.stderr
    assert not (tmp_path / "head").exists() and not (target / "training").exists()
