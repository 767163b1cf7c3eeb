"""Routed experts. Every rank of a stage routes every token, and adds what its own experts make of it."""

import time

import numpy as np
import torch
from torch import Tensor

from stoker_core.checkpoint.architecture import Mixture
from stoker_core.parallel.blueprint import ExpertsPlan
from stoker_core.parallel.overhead import MIXED_ROWS
from stoker_engine.models.layers import GatedMlp, Parts, is_finite
from stoker_engine.ranks.messages import ExpertCounts
from stoker_kernels.interface import Experts, Routing

_READ_EVERY_S = 1.0
_MEMORY = 0.9  # of the recent counts, at each reading


class ExpertTally:
    """Counts on the device, and reads the counts only now and then, since that makes the host wait."""

    def __init__(self, layers: int, experts: int, groups: int, device: torch.device) -> None:
        self.unread = torch.zeros(layers, experts, dtype=torch.int64, device=device)
        self._groups = groups
        self.reset()

    def reset(self) -> None:
        self.unread.zero_()
        self._totals = np.zeros(self.unread.shape[1], np.int64)
        self._recent = np.zeros(self.unread.shape)
        self._read_at_s = -_READ_EVERY_S
        self.counts: ExpertCounts | None = None

    def read_if_due(self) -> None:
        if time.monotonic() < self._read_at_s + _READ_EVERY_S:
            return
        self._read_at_s, fresh = time.monotonic(), self.unread.cpu().numpy()
        self._totals += fresh.sum(0)
        recent = self._recent = _MEMORY * self._recent + fresh
        self.unread.zero_()
        by_group = recent.reshape(len(recent), self._groups, -1).sum(2)
        self.counts = ExpertCounts(
            self._totals.tolist(), float(recent.sum()), float(recent.max(1).sum()), float(by_group.max(1).sum())
        )


class RoutedExperts:
    def __init__(self, parts: Parts, plan: ExpertsPlan, mixture: Mixture, tally: Tensor | None) -> None:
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
        self._one = torch.ones(1, dtype=torch.int64, device=weights.device)

    def __call__(self, x: Tensor) -> Tensor:
        out = (
            self._routed(x) if len(x) <= MIXED_ROWS else torch.cat(list(map(self._routed, torch.split(x, MIXED_ROWS))))
        )
        return out.add_(self._shared(x)) if self._shared else out

    def is_finite(self) -> bool:
        stacks = [
            each if isinstance(each, Tensor) else each.scales for each in (self._experts.gate_up, self._experts.down)
        ]
        return all(is_finite(each) for each in (*stacks, self._router, self._bias) if each is not None)

    def _routed(self, x: Tensor) -> Tensor:
        choices = self._kernels.route(x, self._router, self._bias, self._routing)
        if self._tally is not None:
            self._tally.index_add_(0, choices.experts.view(-1), self._one.expand(choices.experts.numel()))
        return self._kernels.mix_experts(x, self._experts, choices)
