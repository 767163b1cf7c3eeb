"""Draws tokens from logits, on the device that holds them and without waiting for it."""

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stoker_core.protocol import Logprobs
from stoker_core.scheduling.plan import Joined, Masks, Sampled, StepResult
from stoker_engine.bus import download, upload
from stoker_engine.penalties import Penalties
from stoker_engine.steering import Steering
from stoker_kernels.interface import Draws, Kernels

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows, and gives the top token anyway
_NO_KEY = bytes(8)
_pack_seed_and_position = struct.Struct("<QQ").pack


@dataclass(frozen=True)
class _AskedLogprobs:
    alternatives: dict[int, int]  # by row
    own: Tensor
    top_ids: Tensor
    top_values: Tensor


class Drawn:
    """Some rows' tokens. `slots` and `token_ids` are on the device."""

    def __init__(self, slots: Tensor, token_ids: Tensor, logprobs: _AskedLogprobs | None) -> None:
        self.slots, self.token_ids = slots, token_ids
        self._on_host, self._logprobs = download(token_ids), logprobs

    def read_token_ids(self) -> list[int]:
        """Only after a fence."""
        return self._on_host.tolist()

    def read(self) -> list[Sampled]:
        """Only after a fence."""
        sampled = [Sampled([token_id]) for token_id in self.read_token_ids()]
        if asked := self._logprobs:
            columns = (asked.own.tolist(), asked.top_ids.tolist(), asked.top_values.tolist())
            for (row, count), own, ids, values in zip(asked.alternatives.items(), *columns, strict=True):
                sampled[row].logprobs = [Logprobs(own, list(zip(ids[:count], values[:count], strict=True)))]
        return sampled


class Sampler:
    def __init__(self, kernels: Kernels, slots: int, vocab_size: int, device: torch.device) -> None:
        self._kernels, self._vocab_size = kernels, vocab_size
        self._temperatures, self._top_ps = np.zeros((2, slots), np.float32)
        self._top_ks = np.zeros(slots, np.int32)
        self._seeds: list[int | None] = [None] * slots  # None if greedy
        self._alternatives: dict[int, int] = {}  # of the slots that want log-probabilities
        self._penalties = Penalties(slots, vocab_size, device)
        self._steering = Steering(vocab_size, device)

    def join(self, joined: Joined) -> None:
        slot, sampling = joined.slot, joined.sampling
        greedy = sampling.temperature < GREEDY_BELOW
        self._temperatures[slot], self._top_ps[slot] = 0 if greedy else sampling.temperature, sampling.top_p
        self._top_ks[slot] = min(sampling.top_k, self._vocab_size)
        self._seeds[slot] = None if greedy else sampling.seed % 2**64
        self._alternatives.pop(slot, None)
        if sampling.logprobs is not None:
            self._alternatives[slot] = sampling.logprobs
        self._penalties.join(joined)
        self._steering.join(joined)

    def sample(
        self,
        logits: Tensor,
        slots: Sequence[int],
        positions: Sequence[int],
        masks: Masks | None = None,
        guesses: Sequence[Sequence[int]] = (),
    ) -> Drawn:
        """Row i of `logits` belongs to `slots[i]`, and gives the token at `positions[i]`.

        In a step with drafts, it follows `guesses[i]`, and no token counts until it is given to `keep`.
        """
        own, seeds = np.array(slots), self._seeds
        keys = b"".join([noise_key(seeds[slot], position) for slot, position in zip(slots, positions, strict=True)])
        settings = [own, self._temperatures[own], self._top_ps[own], self._top_ks[own], np.frombuffer(keys, "<i4")]
        own_slots, temperatures, top_ps, top_ks, key_words = upload(settings, logits.device)
        steered = self._steering.apply(logits, slots, positions, masks or {}, guesses)
        scores, penalised = self._penalties.apply(steered, slots, guesses)
        token_ids = self._kernels.sample(scores, Draws(temperatures, top_ps, top_ks, key_words.view(-1, 2)))
        if penalised and not guesses:
            self._penalties.record(token_ids, *penalised)
        return Drawn(own_slots, token_ids, self._logprobs(logits, token_ids, slots) if self._alternatives else None)

    def keep(self, result: StepResult) -> None:
        self._penalties.record_kept(result)

    def _logprobs(self, logits: Tensor, token_ids: Tensor, slots: Sequence[int]) -> _AskedLogprobs | None:
        alternatives = {row: self._alternatives[slot] for row, slot in enumerate(slots) if slot in self._alternatives}
        if not alternatives:
            return None
        (rows,) = upload([np.array(list(alternatives))], logits.device)
        logprobs = logits.index_select(0, rows).float().log_softmax(dim=1)
        top = logprobs.topk(min(max(alternatives.values()), self._vocab_size), dim=1)
        own = logprobs.gather(1, token_ids.index_select(0, rows)[:, None])[:, 0]
        return _AskedLogprobs(alternatives, download(own), download(top.indices), download(top.values))


def noise_key(seed: int | None, position: int) -> bytes:
    return _NO_KEY if seed is None else hashlib.blake2b(_pack_seed_and_position(seed, position), digest_size=8).digest()
