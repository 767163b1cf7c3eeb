"""Keeps the inputs of some of a model's layers, for an EAGLE-3 head."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Tap:
    """Row i of `features` is of row i of the latest batch. They never move, so a graph can write them."""

    def __init__(self, layers: Sequence[int], rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.features = torch.empty(rows, len(layers) * width, dtype=dtype, device=device)
        self._columns = list(zip(layers, self.features.split_with_sizes([width] * len(layers), 1), strict=True))

    def note(self, layer: int, inputs: Tensor) -> None:
        for wanted, columns in self._columns:
            if wanted == layer:
                columns[: len(inputs)].copy_(inputs)

    def before(self, layer: int, rows: int) -> list[Tensor]:
        """Views of the earlier layers' features, which pass from stage to stage beside the hidden state."""
        return [columns[:rows] for wanted, columns in self._columns if wanted < layer]
