"""Routed experts. Every rank of a stage routes every token, and adds what its own experts make of it."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from stoker_core.checkpoint.architecture import Mixture
from stoker_core.parallel.blueprint import ExpertsPlan
from stoker_core.parallel.overhead import MIXED_ROWS
from stoker_engine.bus import download
from stoker_engine.models.layers import GatedMlp, Parts, is_finite
from stoker_engine.ranks.messages import ExpertCounts
from stoker_kernels.interface import Experts, Routing

_READ_EVERY_S = 1.0
_MEMORY = 0.9  # of the recent counts, at each reading

Count = Callable[[Tensor, int], None]  # the experts that some rows chose, and the first of those rows


class ExpertTally:
    """Counts on the device, and brings the counts to the host only now and then."""

    def __init__(self, layers: int, mixture: Mixture, groups: int, device: torch.device) -> None:
        self._unread = torch.zeros(layers, mixture.experts, dtype=torch.int64, device=device)
        self._groups, self._top_k = groups, mixture.top_k
        self.reset()

    def reset(self) -> None:
        self._unread.zero_()
        self._totals = np.zeros(self._unread.shape[1], np.int64)
        self._recent = np.zeros(self._unread.shape)
        self._read_at_s = -_READ_EVERY_S
        self.counts: ExpertCounts | None = None

    def begin_step(self, real_rows: Tensor) -> None:
        self._real_choices = real_rows[:, None].repeat(1, self._top_k)

    def count(self, layer: int, chosen: Tensor, first_row: int) -> None:
        ones = self._real_choices[first_row : first_row + len(chosen)]
        self._unread[layer].index_add_(0, chosen.view(-1), ones.view(-1))

    def take_if_due(self) -> Tensor | None:
        """For `add`, after a fence."""
        if time.monotonic() < self._read_at_s + _READ_EVERY_S:
            return None
        self._read_at_s, taken = time.monotonic(), download(self._unread)
        self._unread.zero_()
        return taken

    def add(self, taken: Tensor) -> None:
        fresh = taken.numpy()
        self._totals += fresh.sum(0)
        recent = self._recent = _MEMORY * self._recent + fresh
        by_group = recent.reshape(len(recent), self._groups, -1).sum(2)
        self.counts = ExpertCounts(
            self._totals.tolist(), float(recent.sum()), float(recent.max(1).sum()), float(by_group.max(1).sum())
        )


class RoutedExperts:
    def __init__(self, parts: Parts, plan: ExpertsPlan, mixture: Mixture, tally: Count | None) -> None:
        weights = parts.weights
        self._kernels = parts.kernels
        self._router = weights.tensor(plan.router)
        self._bias = weights.tensor(plan.bias) if plan.bias else None
        self._routing = Routing(
            mixture.top_k, mixture.sigmoid, mixture.normalised, mixture.scale, mixture.groups, mixture.top_groups
        )
        self._experts = Experts(
            weights.matrix(plan.gate_up), weights.matrix(plan.down), plan.first, mixture.weigh_input
        )
        self._shared = GatedMlp(parts, plan.shared) if plan.shared else None
        self._tally = tally

    def __call__(self, x: Tensor) -> Tensor:
        slabs = [self._routed(x[first : first + MIXED_ROWS], first) for first in range(0, len(x), MIXED_ROWS)]
        out = slabs[0] if len(slabs) == 1 else torch.cat(slabs)
        del slabs
        return out.add_(self._shared(x)) if self._shared else out

    def is_finite(self) -> bool:
        stacks = [
            each if isinstance(each, Tensor) else each.scales for each in (self._experts.gate_up, self._experts.down)
        ]
        return all(is_finite(each) for each in (*stacks, self._router, self._bias) if each is not None)

    def _routed(self, x: Tensor, first_row: int) -> Tensor:
        choices = self._kernels.route(x, self._router, self._bias, self._routing)
        if self._tally:
            self._tally(choices.experts, first_row)
        return self._kernels.mix_experts(x, self._experts, choices)
