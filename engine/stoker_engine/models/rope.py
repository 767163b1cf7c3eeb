"""Rotary position angles, with the scalings that stretch a model's context."""

import math

import torch
from torch import Tensor

from stoker_core.checkpoint.architecture import Rope


class RotaryAngles:
    def __init__(self, rope: Rope, head_dim: int, device: torch.device) -> None:
        plain = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        slowed = _slowed_share(rope, plain)
        self._frequencies = (plain * (1 - slowed) + plain / rope.factor * slowed).to(device)
        self._amplitude = rope.amplitude

    def __call__(self, positions: Tensor) -> Tensor:
        """[tokens, head_dim]: cosines, then sines. Computed each step, as a table would grow with the context."""
        angles = positions.float()[:, None] * self._frequencies
        return torch.cat((angles.cos(), angles.sin()), dim=1) * self._amplitude


def _slowed_share(rope: Rope, frequencies: Tensor) -> Tensor:
    """For each frequency, from 0 (left alone) to 1 (divided by the whole factor)."""
    trained_tokens = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = trained_tokens * frequencies / (2 * math.pi)
        band = max(rope.high_freq_factor - rope.low_freq_factor, 1e-9)
        return 1 - ((turns - rope.low_freq_factor) / band).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)

        def pair_making(turns: float) -> float:
            return pairs * math.log(trained_tokens / (turns * 2 * math.pi), rope.rope_theta)

        first = max(math.floor(pair_making(rope.beta_fast)), 0)
        last = min(math.ceil(pair_making(rope.beta_slow)), 2 * pairs - 1)
        return ((torch.arange(pairs) - first) / max(last - first, 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, float(rope.rope_type == "linear"))
