"""One rank's part of a model of any family."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker_core.parallel.blueprint import EMBEDDING, Blueprint, ExpertsPlan, LatentPlan, LayerPlan
from stoker_core.parallel.layout import slice_of
from stoker_engine.batch import Batch, ImageRows
from stoker_engine.bus import Fence
from stoker_engine.models.attention import Attention, Positions
from stoker_engine.models.experts import Count, ExpertTally, RoutedExperts
from stoker_engine.models.latent import LatentAttention
from stoker_engine.models.layers import GatedMlp, Linear, Parts, RmsNorm, is_finite
from stoker_engine.models.rope import RotaryAngles
from stoker_engine.models.tap import Tap
from stoker_engine.models.tower import Tower
from stoker_kernels.interface import LayerCache

# A GPU may still be seconds from the end of such a step once all of it is launched. No graph has so many rows.
_LONG_STEP_ROWS = 1024


class Layer:
    def __init__(self, parts: Parts, plan: LayerPlan, tally: Count | None) -> None:
        attention, mixture = plan.attention, parts.config.mixture
        self.number = plan.number
        self.group = parts.config.cache_group_of(plan.number)
        self.attention_norm = RmsNorm(parts, plan.attention_norm)
        self.attention = (
            LatentAttention(parts, attention)
            if isinstance(attention, LatentPlan)
            else Attention(parts, attention, plan.number)
        )
        self.mlp_norm = RmsNorm(parts, plan.mlp_norm)
        self.mlp: RoutedExperts | GatedMlp
        if isinstance(plan.mlp, ExpertsPlan):
            assert mixture
            self.mlp = RoutedExperts(parts, plan.mlp, mixture, tally)
        else:
            self.mlp = GatedMlp(parts, plan.mlp)


class Decoder:
    def __init__(self, parts: Parts, blueprint: Blueprint) -> None:
        config, weights, place = parts.config, parts.weights, blueprint.place
        self._config, self._links, self._dtype = config, parts.links, parts.dtype
        self._vocabulary, self._own_layers = blueprint.vocabulary, place.layers
        self._embedding = weights.tensor(blueprint.embedding) if blueprint.embedding else None
        self._angles = RotaryAngles(config.rope, config.head_dim, weights.device)
        routed = [plan.number for plan in blueprint.layers if isinstance(plan.mlp, ExpertsPlan)]
        self.tally: ExpertTally | None = None
        if config.mixture and routed and place.index == 0:  # the other ranks of the stage choose the same
            self.tally = ExpertTally(len(routed), config.mixture, place.layout.ep, weights.device)
        tallies = (
            {number: partial(self.tally.count, index) for index, number in enumerate(routed)} if self.tally else {}
        )
        self._layers = [Layer(parts, plan, tallies.get(plan.number)) for plan in blueprint.layers]
        self._head = blueprint.head and (RmsNorm(parts, blueprint.head[0]), Linear(parts, blueprint.head[1]))
        self._tower = Tower(parts, config.vision, blueprint.tower) if config.vision and blueprint.tower else None
        self.tap: Tap | None = None
        self._layer_ends: list[Fence] = []

    @property
    def embedding(self) -> Tensor:
        """Only on the first stage."""
        assert self._embedding is not None
        return self._embedding

    def not_finite(self) -> str | None:
        """Names the first of the weights that one forward pass does not meet in full, and that hold NaN or infinity."""
        if self._embedding is not None and not self._config.tied_head and not is_finite(self._embedding):
            return EMBEDDING
        for layer in self._layers:
            if isinstance(layer.mlp, RoutedExperts) and not layer.mlp.is_finite():
                return f"an expert or the router of layer {layer.number}"
        return "the vision tower" if self._tower and not self._tower.is_finite() else None

    def inputs(self, batch: Batch) -> Tensor:
        """A later stage waits here for the one before it."""
        if self._embedding is None:
            return self._receive(len(batch.token_ids))
        if self._links.width == 1:
            x = self._embedding[batch.token_ids].to(self._dtype)
        else:
            rows = batch.token_ids - self._vocabulary.start
            own_rows = rows.clamp(0, len(self._vocabulary) - 1)
            x = self._links.sum(self._embedding[own_rows].to(self._dtype).masked_fill_((rows != own_rows)[:, None], 0))
        x = _scaled(x, self._config.embedding_scale)
        for part in batch.images:
            self._fill_in(x[part.rows], part)
        return x

    def outputs(self, x: Tensor, batch: Batch, caches: Sequence[Sequence[LayerCache]]) -> Tensor | None:
        """Write every token's KV, and give the next stage's inputs; on the last stage's first rank, the logits."""
        links, scale = self._links, self._config.residual_scale
        positions = Positions(batch.positions, self._angles(batch.positions), self._config.interleaving)
        layer_caches = [iter(group) for group in caches]
        residual, is_long = torch.zeros_like(x), x.is_cuda and len(x) >= _LONG_STEP_ROWS
        self._layer_ends = []
        if self.tally:
            self.tally.begin_step(batch.real)
        for layer in self._layers:
            x = layer.attention_norm.after_adding(x, residual)
            if self.tap:
                self.tap.note(layer.number, residual)
            x = layer.attention(x, positions, batch.groups[layer.group], next(layer_caches[layer.group]))
            x = layer.mlp(layer.mlp_norm.after_adding(_scaled(links.sum(x), scale), residual))
            x = _scaled(links.sum(x), scale)
            links.pulse.layers += 1
            if is_long:
                self._layer_ends.append(Fence(x.device))
        if self._head is None:
            return residual.add_(x)
        if not batch.sampling:
            return None
        if batch.sample_rows is not None:
            x, residual = x[batch.sample_rows], residual[batch.sample_rows]
        logits = self._head[1](self._head[0].after_adding(x, residual))
        return self._whole_vocabulary(_scaled(logits, self._config.logit_scale))

    def take_layer_ends(self) -> list[Fence]:
        """Of the latest `outputs`, if that was a long step on a GPU."""
        taken, self._layer_ends = self._layer_ends, []
        return taken

    def pass_on(self, outputs: Tensor | None) -> Tensor | None:
        """The outputs go to the next stage, or come back if they are logits."""
        if self._head is not None or outputs is None:
            return outputs
        features = self.tap.before(self._own_layers.stop, len(outputs)) if self.tap else []
        self._links.send(torch.cat([outputs, *features], dim=1))  # a copy, since the next step overwrites a graph's
        return None

    def _receive(self, rows: int) -> Tensor:
        features, width = self.tap.before(self._own_layers.start, rows) if self.tap else [], self._config.hidden_size
        x, *received = self._links.receive((rows, (1 + len(features)) * width), self._dtype).chunk(1 + len(features), 1)
        for columns, part in zip(features, received, strict=True):
            columns.copy_(part)
        return x.clone(memory_format=torch.contiguous_format) if features else x

    def _fill_in(self, rows: Tensor, part: ImageRows) -> None:
        """The other ranks of the stage get them from rank 0."""
        self._links.sum(rows.copy_(self._tower.embeddings(part.image, part.tokens)) if self._tower else rows.zero_())

    def _whole_vocabulary(self, logits: Tensor) -> Tensor | None:
        width = self._links.width
        if width == 1:
            return logits
        sizes = [len(slice_of(self._config.vocab_size, width, index)) for index in range(width)]
        parts = self._links.gather_to_first(F.pad(logits, (0, max(sizes) - logits.shape[1])))
        return torch.cat([part[:, :size] for part, size in zip(parts, sizes, strict=True)], dim=1) if parts else None


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)
