"""`stoker train-draft`."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from stoker_console.cli.common import JsonOption, complain, print_json
from stoker_console.cli.output import Output
from stoker_console.examples import ExampleReader, Examples, ExamplesError
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.host import expand_home, usable_cores
from stoker_core.speculation.settings import MAX_DRAFT_TOKENS
from stoker_core.training import TRAINER_MODULE, Advanced, Event, Failed, Job, Measured, Recipe, Resumed
from stoker_core.words import counted
from stoker_gateway.text.codec import TextCodec

_LOGGED_EVERY_S = 15.0  # without a terminal
_FEWEST_LAYERS = 4
_UNITS = {"loading": "bytes", "answering": "prompts", "training": "steps", "measuring": "prompts"}


def _count(meaning: str, least: int, most: int) -> object:
    return typer.Option(min=least, max=most, metavar="N", help=meaning)


def _checked_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda:(0|[1-9][0-9]?)", text):
        raise typer.BadParameter(f"{text!r} is not auto, cpu or one GPU, such as cuda:0")
    return text


def train_draft(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="The model: a folder or a Hugging Face id.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="One prompt a line, or JSON lines of chats.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the head. A run that began there is resumed.")],
    epochs: Annotated[int, _count("Passes over the examples.", 1, 1000)] = 4,
    learning_rate: Annotated[float, typer.Option(metavar="RATE", help="At its peak.")] = 1e-3,
    batch: Annotated[int, _count("Examples a step.", 1, 4096)] = 4,
    draft_tokens: Annotated[int, _count("Guesses in a row that are trained and measured.", 1, MAX_DRAFT_TOKENS)] = 4,
    draft_vocab: Annotated[int, _count("The head guesses among so many frequent tokens.", 16, 2**20)] = 32_000,
    answer_tokens: Annotated[int, _count("The longest answer that the model writes.", 2, 8192)] = 256,
    max_tokens: Annotated[int, _count("Of a prompt with its answer.", 3, 8192)] = 2048,
    held_out: Annotated[int | None, _count("Prompts to measure on. Default: 5%, up to 200.", 1, 10_000)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="A bare prompt is text to continue, not a message.")] = False,
    seed: Annotated[int, _count("Of the split, the order and the first weights.", 0, 2**31)] = 0,
    device: Annotated[str, typer.Option(metavar="NAME", parser=_checked_device, help="auto, cpu or cuda:N.")] = "auto",
    threads: Annotated[int | None, _count("Default: one for each core.", 1, 1024)] = None,
    as_json: JsonOption = False,
) -> None:
    """Train an EAGLE-3 head for a model, to serve with --speculate. It needs no fleet, and the model on one device."""
    if not 0 < learning_rate <= 1:
        raise typer.BadParameter("it must be above 0 and at most 1", param_hint="--learning-rate")
    file, out, output = expand_home(file), expand_home(out).absolute(), Output(as_json)
    if not file.exists():  # before a download of the model
        raise typer.BadParameter(f"{str(file)!r} does not exist", param_hint="FILE")
    output.say(f"Opening {source}")
    checkpoint = open_checkpoint(source)
    config, codec = checkpoint.config, TextCodec(checkpoint.text_files.files)
    if config.layers < _FEWEST_LAYERS:
        raise StokerError(f"EAGLE-3 needs a model of at least {_FEWEST_LAYERS} layers, and this has {config.layers}")
    try:
        read = ExampleReader(codec, config.vocab_size, min(max_tokens, config.context_tokens), raw).read(file)
        examples, aside = read.split(held_out, seed)
    except ExamplesError as error:
        complain(str(error))
        raise typer.Exit(2) from None
    recipe = Recipe(draft_tokens, draft_vocab, answer_tokens, max_tokens, batch, seed)
    settings = (epochs, learning_rate, device, threads or usable_cores())
    job = Job(str(checkpoint.folder.absolute()), str(out), examples, aside, codec.eos_token_ids, recipe, *settings)
    output.say(*_summary(job, read))
    with _Display(output) as display:
        _run(job, display.show)
    output.say(f"The head is in {out}. Serve it with --speculate {shlex.quote(str(out))}")
    if as_json:
        counts = {"examples": len(examples), "held_out": len(aside), "too_long_lines": read.too_long_lines}
        print_json({"folder": str(out)} | counts | msgspec.structs.asdict(display.measured[-1]))


def _summary(job: Job, read: Examples) -> list[str]:
    answered = sum(bool(each.answer) for each in job.examples)
    lines = [f"Examples: {len(job.examples):,} to train on ({answered:,} with answers), {len(job.held_out):,} held out"]
    if skipped := read.too_long_lines:
        lines.append(f"Left out, as too long for --max-tokens: {len(skipped):,}, the first on line {skipped[0]}")
    return lines


def _run(job: Job, show: Callable[[Event], None]) -> None:
    """The trainer has a session of its own, so that an interrupt reaches it only as a request to save and stop."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    command, pipe, reason = [sys.executable, "-P", "-m", TRAINER_MODULE], subprocess.PIPE, None
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}  # threads that spin all but stop on a busy host
    trainer = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
    assert trainer.stdin and trainer.stdout
    try:
        with suppress(BrokenPipeError):  # its status will say why
            trainer.stdin.write(msgspec.json.encode(job) + b"\n")
            trainer.stdin.flush()
        for event in map(msgspec.json.Decoder(Event).decode, trainer.stdout):
            reason = event.reason if isinstance(event, Failed) else None
            show(event)
        status = trainer.wait()
    except KeyboardInterrupt:
        complain("saving and stopping; interrupt again to stop at once")
        with suppress(KeyboardInterrupt):
            trainer.communicate()
        raise StokerError("interrupted; the same command resumes the run") from None
    finally:
        trainer.kill()
    if status:
        how = f"was killed by signal {-status}, perhaps for lack of memory" if status < 0 else "failed"
        raise StokerError(reason or f"the trainer {how}; the same command resumes the run")


class _Display:
    """One bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, output: Output) -> None:
        self.measured: list[Measured] = []
        self._output, self._phase, self._logged_s = output, "", time.monotonic()
        columns = (BarColumn(), TextColumn("{task.description}", markup=False), TimeRemainingColumn())
        self._bars = Progress(*columns, console=output.console, transient=True, redirect_stdout=False)
        self._bar = self._bars.add_task("starting", total=None)

    def __enter__(self) -> "_Display":
        if self._output.console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._output.console.is_terminal:
            self._bars.stop()

    def show(self, event: Event) -> None:
        match event:
            case Advanced():
                self._advance(event)
            case Resumed():
                answers, steps = counted(event.answers, "answer"), counted(event.steps, "step")
                self._output.say(f"Resuming, with {answers} written and {steps} taken")
            case Measured():
                self.measured.append(event)
                shares = " ".join(f"{share:.0%}" for share in event.acceptance_by_position)
                self._output.say(
                    f"Epoch {event.epoch}: {event.tokens_per_step:.2f} tokens a step on {event.held_out_tokens:,} "
                    f"held-out tokens; accepted by position: {shares}"
                )

    def _advance(self, event: Advanced) -> None:
        words = (
            f"{event.phase}: {event.done:,} of {event.total:,} {_UNITS[event.phase]}" if event.total else event.phase
        )
        words += "" if event.loss is None else f", loss {event.loss:.2f}"
        if event.phase != self._phase:
            self._phase = event.phase
            self._bars.reset(self._bar, completed=event.done)
        self._bars.update(self._bar, description=words, completed=event.done, total=event.total or None)
        if not self._output.console.is_terminal and time.monotonic() - self._logged_s >= _LOGGED_EVERY_S:
            self._logged_s = time.monotonic()
            self._output.say(words)
