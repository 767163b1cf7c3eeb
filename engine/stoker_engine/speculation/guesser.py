"""Picks guesses from a draft's logits.

A sampled stream's guess is drawn with the noise that the target will draw with at that position. So the two agree
wherever their distributions do, and not only as often as the likeliest token comes up.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from stoker_core.parallel.overhead import SAMPLED_ROWS
from stoker_core.speculation.proposer import Ask
from stoker_engine.bus import upload
from stoker_engine.sampler import GREEDY_BELOW, noise_key
from stoker_kernels.interface import Draws, Kernels


class Guesser:
    def __init__(self, kernels: Kernels, vocab_size: int, target_ids: Tensor | None = None) -> None:
        """`target_ids` are those of the logits' columns, if the draft has fewer than the target."""
        self._kernels, self._vocab_size, self._target_ids = kernels, vocab_size, target_ids

    def pick(self, logits: Tensor, asks: Sequence[Ask], step: int) -> list[int]:
        """Guess number `step`, from 0, of each. It waits for the device."""
        slabs = [slice(first, first + SAMPLED_ROWS) for first in range(0, len(asks), SAMPLED_ROWS)]
        picked = [self._draw(logits[: len(asks)][rows], asks[rows], step) for rows in slabs]
        # A worker whose draft had failed may have sent KV that was never written, and NaN gives any id.
        return [token_id % self._vocab_size for slab in picked for token_id in slab.tolist()]

    def _draw(self, logits: Tensor, asks: Sequence[Ask], step: int) -> Tensor:
        settings = [ask.sampling for ask in asks]
        temperatures = np.array([each.temperature for each in settings], np.float32)
        temperatures[temperatures < GREEDY_BELOW] = 0
        if self._target_ids is not None:
            if not temperatures.any():
                return self._target_ids[logits.argmax(dim=1)]
            # The noise goes by the target's ids.
            logits = logits.new_full((len(asks), self._vocab_size), -math.inf).index_copy_(1, self._target_ids, logits)
        keys = b"".join([noise_key(ask.sampling.seed % 2**64, ask.start + 1 + step) for ask in asks])
        arrays = [
            temperatures,
            np.array([each.top_p for each in settings], np.float32),
            np.array([min(each.top_k, self._vocab_size) for each in settings], np.int32),
            np.frombuffer(keys, "<i4"),
        ]
        own_temperatures, top_ps, top_ks, key_words = upload(arrays, logits.device)
        return self._kernels.sample(logits, Draws(own_temperatures, top_ps, top_ks, key_words.view(-1, 2)))
