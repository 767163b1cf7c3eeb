"""The plain layers that models are assembled from. Each takes its weights as a blueprint lists them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stoker_core.checkpoint.architecture import ModelConfig
from stoker_core.parallel.blueprint import MlpPlan
from stoker_core.parallel.manifest import Held, Product
from stoker_engine.ranks.links import Links
from stoker_engine.weights import Weights
from stoker_kernels.interface import Kernels


@dataclass(frozen=True)
class Parts:
    """What every layer is built from."""

    config: ModelConfig
    weights: Weights
    kernels: Kernels
    links: Links
    dtype: torch.dtype  # of activations


class Linear:
    def __init__(self, parts: Parts, product: Product) -> None:
        self._kernels = parts.kernels
        self._matrices = [parts.weights.matrix(held) for held in product.matrices]
        self._bias = parts.weights.tensor(product.bias) if product.bias else None

    def __call__(self, x: Tensor) -> Tensor:
        if len(self._matrices) == 1:
            return self._kernels.linear(x, self._matrices[0], self._bias)
        out = torch.cat([self._kernels.linear(x, matrix) for matrix in self._matrices], dim=1)
        return out if self._bias is None else out.add_(self._bias)


class RmsNorm:
    def __init__(self, parts: Parts, weight: Held | Tensor, eps: float | None = None) -> None:
        self._kernels = parts.kernels
        self._eps = eps or parts.config.norm_eps
        self._weight = weight if isinstance(weight, Tensor) else parts.weights.tensor(weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, self._weight, self._eps)

    def after_adding(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._kernels.add_rms_norm(x, residual, self._weight, self._eps)


class GatedMlp:
    def __init__(self, parts: Parts, plan: MlpPlan) -> None:
        self._kernels = parts.kernels
        self._gate_up = Linear(parts, plan.gate_up)
        self._down = Linear(parts, plan.down)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._kernels.swiglu(self._gate_up(x)))


def is_finite(tensor: Tensor) -> bool:
    return all(bound.isfinite() for bound in torch.aminmax(tensor))
