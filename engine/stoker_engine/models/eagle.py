"""An EAGLE-3 head: it guesses the token after the next, from the next and from the target's features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker_core.parallel.draft import EaglePlan
from stoker_engine.batch import Batch
from stoker_engine.models.attention import Positions
from stoker_engine.models.decoder import Layer
from stoker_engine.models.layers import Linear, Parts, RmsNorm
from stoker_engine.models.rope import RotaryAngles
from stoker_kernels.interface import LayerCache


class EagleHead:
    def __init__(self, parts: Parts, plan: EaglePlan, embedding: Tensor) -> None:
        self._config, self._eagle, self._dtype = parts.config, plan.eagle, parts.dtype
        self._embedding = embedding
        self._angles = RotaryAngles(parts.config.rope, parts.config.head_dim, parts.weights.device)
        self._feature_norms = [RmsNorm(parts, held) for held in plan.feature_norms]
        self._features_norm = plan.features_norm and RmsNorm(parts, plan.features_norm)
        self._features = Linear(parts, plan.features)
        self._state_norm = RmsNorm(parts, plan.state_norm)
        self._layers = [Layer(parts, layer, None) for layer in plan.layers]
        self._norm, self._logits = RmsNorm(parts, plan.norm), Linear(parts, plan.logits)

    def states_of(self, features: Tensor) -> Tensor:
        if self._feature_norms:
            apart = zip(self._feature_norms, features.chunk(len(self._feature_norms), dim=1), strict=True)
            features = torch.cat([norm(feature) for norm, feature in apart], dim=1)
        return self._features(self._features_norm(features) if self._features_norm else features)

    def step(self, states: Tensor, batch: Batch, caches: Sequence[LayerCache]) -> Tensor:
        """A row at position i has the state of i and the token of i + 1. Its output stands for the state of i + 1."""
        positions = Positions(batch.positions, self._angles(batch.positions), self._config.interleaving)
        x, normed = self._embedding[batch.token_ids].to(self._dtype), self._state_norm(states)
        residual = normed if self._eagle.norm_before_residual else states.clone()
        for layer, cache in zip(self._layers, caches, strict=True):
            if layer.number:
                x = layer.attention_norm.after_adding(x, residual)
            else:
                x = torch.cat([layer.attention_norm(x), normed], dim=1)
            x = layer.mlp(layer.mlp_norm.after_adding(layer.attention(x, positions, batch.groups[0], cache), residual))
        return residual.add_(x)

    def read_out(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The logits over the head's own vocabulary, and the states for the next step."""
        normed = self._norm(outputs)
        return self._logits(normed), normed if self._eagle.norm_output else outputs
