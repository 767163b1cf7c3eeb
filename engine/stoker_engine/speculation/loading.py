"""From a draft's files to a drafter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from msgspec import structs

from stoker_core.checkpoint.draft import Draft
from stoker_core.errors import StokerError
from stoker_core.parallel.draft import (
    MOST_HELD_FEATURES,
    EaglePlan,
    draw_draft,
    embedding_copy,
    feature_rows,
    whole_place,
)
from stoker_core.parallel.footprint import Footprint
from stoker_core.parallel.kv_parts import kv_part
from stoker_core.parallel.layout import Layout
from stoker_core.report import OnProgress
from stoker_engine.drafter import Drafter
from stoker_engine.forward import Forward
from stoker_engine.models.decoder import Decoder
from stoker_engine.models.eagle import EagleHead
from stoker_engine.models.layers import Parts, is_finite
from stoker_engine.models.tap import Tap
from stoker_engine.ranks.links import Links
from stoker_engine.ranks.messages import Pulse
from stoker_engine.shard_reader import ShardReader
from stoker_engine.speculation.batches import DraftBatches
from stoker_engine.speculation.eagle import EagleDrafter
from stoker_engine.speculation.guesser import Guesser
from stoker_engine.speculation.model import ModelDrafter
from stoker_engine.weights import Weights
from stoker_kernels.interface import LayerCache

Caches = Sequence[Sequence[LayerCache]]


def tap_for(draft: Draft, planned: Footprint, parts: Parts) -> Tap | None:
    """For the first rank of each stage."""
    eagle, rows = draft.eagle, feature_rows(planned.limits)
    return Tap(eagle.feature_layers, rows, eagle.feature_width, parts.dtype, parts.weights.device) if eagle else None


class DraftLoader:
    """On the sampling rank. It takes its memory at once, as the target does, and reads later."""

    def __init__(self, draft: Draft, planned: Footprint, target: Decoder, of_target: Parts) -> None:
        self._draft, self._planned, self._target = draft, planned, target
        setup, device = planned.ranks[0].setup, of_target.weights.device
        alone = Links(Layout(), 0, device)
        of_target.links.pulse.of_draft = alone.pulse
        self._parts = parts = replace(of_target, config=draft.config, weights=Weights(device), links=alone)
        plan = draw_draft(draft, setup.cast)
        self._floats = [held for held in plan.held if held.dtype not in ("float8", "int32")]
        self._model: Decoder | EagleHead
        if isinstance(plan, EaglePlan):
            if plan.embedding:
                embedding = parts.weights.tensor(plan.embedding)
            elif copy := embedding_copy(draft, setup.storage, planned.layout, setup.cast):
                embedding = of_target.weights.tensor(copy)
            else:
                embedding = target.embedding
            self._model = EagleHead(parts, plan, embedding)
        else:
            self._model = Decoder(parts, plan)

    def load(self, on_progress: OnProgress) -> None:
        weights = self._parts.weights
        weights.load(self._draft.tensors, ShardReader(bypass_cache=False), on_progress)
        self._draft.state.require_unchanged()
        for held in self._floats:  # a probe could not tell: wrong guesses change no answer
            if not is_finite(weights.tensor(held)):
                raise StokerError(f"the draft's {next(iter(held.cuts())).name} holds NaN or infinite values")

    def drafter(
        self, caches: Caches, max_tokens: int, forward_of: Callable[[Pulse, Decoder, Caches], Forward]
    ) -> Drafter:
        parts, eagle, limits = self._parts, self._draft.eagle, self._planned.limits
        config, device = parts.config, parts.weights.device
        own_format = structs.replace(self._planned.kv_format, layout=(self._draft.cache_group,))
        part = kv_part(config, own_format, whole_place(config))
        batches = DraftBatches(own_format, part, config.latent, limits.max_running, max_tokens, device)
        target_ids = torch.tensor(eagle.target_ids, device=device) if eagle and eagle.target_ids else None
        guesser = Guesser(parts.kernels, config.vocab_size, target_ids)
        if isinstance(self._model, Decoder):
            forward, most_rows = (
                forward_of(parts.links.pulse, self._model, caches[-1:]),
                max(limits.step_tokens.values()),
            )
            return ModelDrafter(self._model, forward, batches, guesser, own_format.block_size, most_rows)
        assert self._target.tap
        last_outputs = torch.empty(limits.max_running, config.hidden_size, dtype=parts.dtype, device=device)
        held_rows = math.gcd(own_format.block_size, MOST_HELD_FEATURES)
        return EagleDrafter(self._model, self._target.tap, caches[-1], batches, guesser, last_outputs, held_rows)
