"""What a request rules out or favours: its grammar's mask, `min_tokens` and `logit_bias`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker_core.scheduling.plan import Joined, Masks, mask_key
from stoker_engine.bus import upload


class _Offsets(NamedTuple):
    token_ids: NDArray[np.int64]
    values: NDArray[np.float32]


class Steering:
    """Everything is added to the logits. A bias is finite, so it never lets in a token, nor rules out the last."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._biases: dict[int, _Offsets] = {}  # by slot, as are the next
        self._held_stops: dict[int, tuple[int, _Offsets]] = {}  # with the first position at which they may be drawn
        bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
        self._offsets_by_byte = bits.float().log().to(device)  # of a mask

    def join(self, joined: Joined) -> None:
        slot, sampling = joined.slot, joined.sampling
        self._biases.pop(slot, None)
        self._held_stops.pop(slot, None)
        if bias := dict(sampling.logit_bias):
            self._biases[slot] = _Offsets(np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32))
        if sampling.min_tokens:
            stops = np.array([each for each in joined.stop_token_ids if 0 <= each < self._vocab_size], np.int64)
            held = _Offsets(stops, np.full(len(stops), -np.inf, np.float32))
            self._held_stops[slot] = (joined.prompt_length + sampling.min_tokens, held)

    def apply(
        self,
        logits: Tensor,
        slots: Sequence[int],
        positions: Sequence[int],
        masks: Masks,
        guesses: Sequence[Sequence[int]] = (),
    ) -> Tensor:
        """The logits themselves stay as they are, for the log-probabilities."""
        if not (masks or self._biases or self._held_stops):
            return logits
        masked_rows = [row for row, slot in enumerate(slots) if slot in masks]
        offsets = [(row, self._biases[slot]) for row, slot in enumerate(slots) if slot in self._biases]
        for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
            # A mask has seen to `min_tokens`, and knows when nothing but a stop token is left.
            if slot in self._held_stops and position < self._held_stops[slot][0] and slot not in masks:
                offsets.append((row, self._held_stops[slot][1]))
        if masked_rows:
            keys = [mask_key(slots[row], len(guesses[row]) if guesses else 0) for row in masked_rows]
            scores = self._masked(logits, masked_rows, [masks[key] for key in keys])
        elif offsets:
            scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        else:
            return logits
        if offsets:
            places = np.concatenate([row * self._vocab_size + each.token_ids for row, each in offsets])
            values = np.concatenate([each.values for _, each in offsets])
            scores.view(-1).index_add_(0, *upload([places, values], logits.device))
        return scores

    def _masked(self, logits: Tensor, rows: list[int], masks: list[bytes]) -> Tensor:
        packed = b"".join(mask[: 4 * -(-self._vocab_size // 32)] for mask in masks)
        own_rows, words = upload([np.array(rows), np.frombuffer(packed, np.int32)], logits.device)
        offsets = self._offsets_by_byte.index_select(0, words.view(torch.uint8).int())
        offsets = offsets.view(len(rows), -1)[:, : self._vocab_size]
        if len(rows) == len(logits):
            return offsets.contiguous().add_(logits)
        return logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format).index_add_(
            0, own_rows, offsets
        )
