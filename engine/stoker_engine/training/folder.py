"""A run's folder: the head, and under `training/` what the run needs to go on after an interruption."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from stoker_core.errors import StokerError
from stoker_core.training import Job

FORMAT_VERSION = 1  # of all that is under training/
_OF_ANSWERS = ("model", "answer_tokens", "max_tokens", "examples")
_DIFFERENCES = {"model": "another model", "examples": "other examples, or another --held-out, --seed or --raw"}


class RunFolder:
    """Each file is replaced whole or only appended to, so the process may be killed at any moment."""

    def __init__(self, root: Path) -> None:
        self._root, self._own = root, root / "training"
        self._answers, self._checkpoint = self._own / "answers.jsonl", self._own / "checkpoint.pt"

    @contextmanager
    def claimed(self, job: Job, weights_identity: str) -> Iterator[None]:
        lock_file = self._own / "lock"
        if self._root.exists() and not self._root.is_dir():
            raise StokerError(f"{self._root} is a file; give --out a new folder")
        if not lock_file.exists() and any(each != self._own for each in self._root.glob("*")):
            raise StokerError(f"{self._root} holds other files, which could be overwritten; give --out a new folder")
        self._root.mkdir(parents=True, exist_ok=True)
        self._own.mkdir(mode=0o700, exist_ok=True)  # answers may be as private as the prompts
        with lock_file.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StokerError(f"another run is training in {self._root}") from None
            data = hashlib.sha256(msgspec.json.encode([job.examples, job.held_out, sorted(job.stop_token_ids)]))
            run = {"model": weights_identity, "examples": data.hexdigest(), **msgspec.structs.asdict(job.recipe)}
            self._require_same({name: run[name] for name in (*_OF_ANSWERS, *run)})
            yield

    def read_answers(self) -> dict[int, tuple[int, ...]]:
        """By the example's index. What follows the last whole line is dropped, and will be written again."""
        answers, whole_bytes = dict[int, tuple[int, ...]](), 0
        with self._answers.open("a+b") as file:
            file.seek(0)
            for line in file:
                try:
                    index, answer = msgspec.json.decode(line[:-1], type=tuple[int, tuple[int, ...]])
                except ValueError:
                    break
                answers[index] = answer
                whole_bytes += len(line)
            file.truncate(whole_bytes)
        return answers

    def add_answer(self, index: int, answer: tuple[int, ...]) -> None:
        with self._answers.open("ab") as file:
            file.write(msgspec.json.encode([index, answer]) + b"\n")

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            return dict(torch.load(self._checkpoint, map_location="cpu", weights_only=True))
        except Exception:  # the unpickler raises whatever the damage leads it to
            raise StokerError(f"{self._checkpoint} is damaged; delete it to train from the start") from None

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        with self._replacing(self._checkpoint) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # which is what torch makes of a full disk
                raise StokerError(f"cannot write {self._checkpoint}: {error.__context__ or error}") from error

    def write_head(self, config: dict[str, object], tensors: dict[str, Tensor]) -> None:
        with self._replacing(self._root / "model.safetensors") as file:
            file.write(safetensors.torch.save(tensors, {"format": "pt"}))
        with self._replacing(self._root / "config.json") as file:
            file.write(json.dumps(config, indent=2).encode() + b"\n")

    def _require_same(self, run: dict[str, object]) -> None:
        """Only in what the saved work depends on, so that other settings can be tried on the same answers."""
        path = self._own / "run.json"
        try:
            stored = msgspec.json.decode(path.read_bytes(), type=dict[str, Any]) if path.exists() else None
        except ValueError:
            raise StokerError(f"{path} is damaged; give --out a new folder") from None
        if stored is not None and (version := stored.get("version")) != FORMAT_VERSION:
            raise StokerError(f"{path} has format {version}, and this Stoker reads {FORMAT_VERSION}; upgrade it")
        answered = self._answers.exists() and self._answers.stat().st_size > 0
        for name in run if self._checkpoint.exists() else _OF_ANSWERS if answered else ():
            if (before := (stored or {}).get(name)) != run[name]:
                difference = _DIFFERENCES.get(name, f"--{name.replace('_', '-')} {before}")
                remedy = "change --out" if name in _OF_ANSWERS else f"change --out or delete {self._checkpoint}"
                raise StokerError(f"the run in {self._root} began with {difference}; to start anew, {remedy}")
        with self._replacing(path) as file:
            file.write(msgspec.json.encode({"version": FORMAT_VERSION} | run))

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[BinaryIO]:
        partial = self._own / "partial"
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
