"""What `stoker train-draft` and the engine process that it starts say to each other: token ids, never text.

The command writes one `Job` to the process's stdin as a line of JSON, and closes stdin to stop it. The process answers
with one `Event` a line.
"""

from typing import Literal

from msgspec import Struct

TRAINER_MODULE = "stoker_engine.training"


class Example(Struct, frozen=True, array_like=True):
    prompt: tuple[int, ...]
    answer: tuple[int, ...] = ()  # the model writes it, if it is empty


class Recipe(Struct, frozen=True):
    """What must stay the same when a run is resumed. Fields have the names of the command's options."""

    draft_tokens: int
    draft_vocab: int
    answer_tokens: int
    max_tokens: int
    batch: int
    seed: int


class Job(Struct, frozen=True):
    source: str
    folder: str
    examples: list[Example]
    held_out: list[Example]  # without answers, since acceptance is measured on the model's own
    stop_token_ids: frozenset[int]
    recipe: Recipe
    epochs: int
    learning_rate: float
    device: str
    threads: int


class Advanced(Struct, frozen=True, tag=True):
    phase: Literal["loading", "answering", "training", "measuring"]
    done: int
    total: int
    loss: float | None = None


class Resumed(Struct, frozen=True, tag=True):
    answers: int
    steps: int


class Measured(Struct, frozen=True, tag=True):
    """Greedy speculation on the held-out prompts. The head of this epoch has been written."""

    epoch: int
    tokens_per_step: float
    acceptance_by_position: list[float]  # the share of steps that kept at least 1, 2, ... guesses
    held_out_tokens: int
    trained_tokens: int  # of answers, in one epoch


class Failed(Struct, frozen=True, tag=True):
    reason: str


Event = Advanced | Resumed | Measured | Failed
