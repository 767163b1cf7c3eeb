"""Draws tokens from logits, on the device that holds them."""

import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker_core.protocol import Logprobs, Sampling
from stoker_core.scheduling.plan import Joined, Sampled

_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature overflows, and gives the top token anyway
_MIN_REPETITION_PENALTY = 1e-6


class _Penalties:
    """Presence and frequency count the output; repetition counts the prompt too."""

    def __init__(self, joined: Joined, vocab_size: int, device: torch.device) -> None:
        self._sampling = joined.sampling
        token_ids = torch.tensor(joined.token_ids)
        self._seen = torch.bincount(token_ids, minlength=vocab_size).bool().to(device)
        self._counts = torch.bincount(token_ids[joined.prompt_length :], minlength=vocab_size).to(device, torch.int32)

    def apply(self, logits: Tensor) -> Tensor:
        sampling = self._sampling
        factor = max(sampling.repetition_penalty, _MIN_REPETITION_PENALTY)
        logits = torch.where(self._seen, torch.where(logits > 0, logits / factor, logits * factor), logits)
        return logits - self._counts * sampling.frequency_penalty - (self._counts > 0) * sampling.presence_penalty

    def record(self, token_id: int) -> None:
        self._seen[token_id] = True
        self._counts[token_id] += 1


class Sampler:
    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocabulary = torch.arange(vocab_size, dtype=torch.int32, device=device)
        self._settings: dict[int, Sampling] = {}
        self._penalties: dict[int, _Penalties] = {}

    def join(self, joined: Joined) -> None:
        sampling = self._settings[joined.slot] = joined.sampling
        self._penalties.pop(joined.slot, None)
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            self._penalties[joined.slot] = _Penalties(joined, len(self._vocabulary), self._vocabulary.device)

    def sample(self, logits: Tensor, slots: Sequence[int], positions: Sequence[int]) -> list[Sampled]:
        """Row i of `logits` belongs to `slots[i]`, and gives the token at `positions[i]`."""
        settings = [self._settings[slot] for slot in slots]
        penalised = [(row, self._penalties[slot]) for row, slot in enumerate(slots) if slot in self._penalties]
        scores = logits.to(torch.float32, copy=bool(penalised))
        for row, penalties in penalised:
            scores[row] = penalties.apply(scores[row])

        chosen = scores.argmax(dim=1)
        if rows := [row for row, sampling in enumerate(settings) if sampling.temperature >= _GREEDY_BELOW]:
            chosen[rows] = self._draw(scores[rows], [settings[row] for row in rows], [positions[row] for row in rows])
        token_ids: list[int] = chosen.tolist()
        for row, penalties in penalised:
            penalties.record(token_ids[row])

        sampled = [Sampled([token_id]) for token_id in token_ids]
        if wanted := {row: each.logprobs for row, each in enumerate(settings) if each.logprobs is not None}:
            rows = list(wanted)
            for row, logprobs in zip(rows, _logprobs(logits[rows], chosen[rows], list(wanted.values())), strict=True):
                sampled[row].logprobs = [logprobs]
        return sampled

    def _draw(self, scores: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        """Gumbel-max, not a walk along the CDF: rounding in another batch or worker then matters only at near-ties."""
        scores = scores / scores.new_tensor([sampling.temperature for sampling in settings])[:, None]
        if rows := [row for row, sampling in enumerate(settings) if sampling.top_k or sampling.top_p < 1]:
            scores[rows] = _truncate(scores[rows], [settings[row] for row in rows])
        keys = [_noise_key(sampling.seed, position) for sampling, position in zip(settings, positions, strict=True)]
        return (scores + self._gumbel_noise(self._vocabulary.new_tensor(keys))).argmax(dim=1)

    def _gumbel_noise(self, keys: Tensor) -> Tensor:
        """A hash of (key, token id) in place of a generator, so that no state has to follow a request around."""
        bits = _scramble(_scramble(self._vocabulary ^ keys[:, :1]) + keys[:, 1:])
        uniform = ((bits & 0x7FFFFF).float() + 0.5) / 0x800000
        return -(-uniform.log()).log()


def _noise_key(seed: int, position: int) -> tuple[int, ...]:
    digest = hashlib.blake2b(struct.pack("<QQ", seed % 2**64, position), digest_size=8).digest()
    return struct.unpack("<ii", digest)


def _scramble(bits: Tensor) -> Tensor:
    """A multiply-xorshift mix of int32 values. The masks undo the sign that `>>` drags in."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
    return bits ^ ((bits >> 15) & 0x1FFFF)


def _truncate(scores: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Top-k, then top-p among what is left. The top token always stays."""
    vocab_size = scores.shape[1]
    counts = [min(sampling.top_k or vocab_size, vocab_size) for sampling in settings]
    ranked = scores.topk(max(counts), dim=1).values
    ranks = torch.arange(max(counts), device=scores.device)
    within_k = ranks < ranks.new_tensor(counts)[:, None]
    probabilities = ranked.masked_fill(~within_k, -torch.inf).softmax(dim=1)
    mass_above = probabilities.cumsum(dim=1) - probabilities
    top_p = scores.new_tensor([sampling.top_p if sampling.top_p < 1 else torch.inf for sampling in settings])
    kept = (within_k & (mass_above < top_p[:, None])).sum(dim=1, keepdim=True).clamp(min=1)
    return scores.masked_fill(scores < ranked.gather(1, kept - 1), -torch.inf)


def _logprobs(logits: Tensor, chosen: Tensor, alternatives: Sequence[int]) -> list[Logprobs]:
    logprobs = logits.float().log_softmax(dim=1)
    top = logprobs.topk(min(max(alternatives), logprobs.shape[1]), dim=1)
    own = logprobs.gather(1, chosen[:, None])[:, 0].tolist()
    return [
        Logprobs(logprob, list(zip(token_ids[:count], values[:count], strict=True)))
        for logprob, token_ids, values, count in zip(
            own, top.indices.tolist(), top.values.tolist(), alternatives, strict=True
        )
    ]
