"""Penalties for tokens that a request has met. Presence and frequency count its output; repetition, its prompt too."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker_core.protocol import Sampling
from stoker_core.scheduling.plan import Joined, StepResult
from stoker_engine.bus import upload

_MIN_REPETITION_PENALTY = 1e-6
_ONE_OUTPUT = 2  # in the history, whose lowest bit says that the prompt has the token


class Penalties:
    """All of a batch's rows at once, and on the device."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._history = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)
        self._settings: dict[int, Sampling] = {}  # of the slots that have any

    def join(self, joined: Joined) -> None:
        sampling = joined.sampling
        self._settings.pop(joined.slot, None)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            self._settings[joined.slot] = sampling
            token_ids, own = np.array(joined.token_ids), self._history[joined.slot]
            history = _ONE_OUTPUT * np.bincount(token_ids[joined.prompt_length :], minlength=len(own))
            history[token_ids[: joined.prompt_length]] |= 1
            own.copy_(upload([history.astype(np.int32)], own.device)[0])

    def apply(
        self, logits: Tensor, slots: Sequence[int], guesses: Sequence[Sequence[int]] = ()
    ) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
        """The scores, and what `record` needs. A row's `guesses` count as output, for that row alone."""
        chosen = [(row, slot) for row, slot in enumerate(slots) if slot in self._settings] if self._settings else []
        if not chosen:
            return logits, None
        settings = [self._settings[slot] for _, slot in chosen]
        numbers = [
            (max(each.repetition_penalty, _MIN_REPETITION_PENALTY), each.frequency_penalty, each.presence_penalty)
            for each in settings
        ]
        rows, own_slots, *columns = upload([*np.array(chosen).T, *np.array(numbers, np.float32).T], logits.device)
        factor, frequency, presence = (column[:, None] for column in columns)
        scores = logits.to(torch.float32, copy=True)
        own, history = scores.index_select(0, rows), self._history.index_select(0, own_slots)
        if guesses:
            _count(history, [(index, each) for index, (row, _) in enumerate(chosen) for each in guesses[row]])
        own = torch.where(history > 0, torch.where(own > 0, own / factor, own * factor), own)
        counts = history // _ONE_OUTPUT
        return scores.index_copy_(0, rows, own - counts * frequency - (counts > 0) * presence), (rows, own_slots)

    def record(self, token_ids: Tensor, rows: Tensor, slots: Tensor) -> None:
        places = slots * self._history.shape[1] + token_ids.index_select(0, rows)
        self._history.view(-1).index_add_(0, places, torch.full_like(places, _ONE_OUTPUT, dtype=torch.int32))

    def record_kept(self, result: StepResult) -> None:
        penalised = result.keys() & self._settings.keys()
        _count(self._history, [(slot, each) for slot in penalised for each in result[slot].token_ids])


def _count(history: Tensor, rows_and_tokens: list[tuple[int, int]]) -> None:
    if rows_and_tokens:
        flat = np.array([row * history.shape[1] + token_id for row, token_id in rows_and_tokens])
        (places,) = upload([flat], history.device)
        history.view(-1).index_add_(0, places, torch.full_like(places, _ONE_OUTPUT, dtype=torch.int32))
