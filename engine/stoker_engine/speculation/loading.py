"""From a draft's files to a drafter."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from msgspec import structs

from stoker_core.checkpoint.draft import Draft
from stoker_core.errors import StokerError
from stoker_core.parallel.draft import EaglePlan, draw_draft, feature_rows
from stoker_core.parallel.footprint import Footprint
from stoker_core.report import OnProgress
from stoker_engine.drafter import Drafter
from stoker_engine.forward import Forward
from stoker_engine.models.decoder import Decoder
from stoker_engine.models.eagle import EagleHead
from stoker_engine.models.layers import Parts, is_finite
from stoker_engine.models.tap import Tap
from stoker_engine.shard_reader import ShardReader
from stoker_engine.speculation.batches import DraftBatches
from stoker_engine.speculation.eagle import EagleDrafter
from stoker_engine.speculation.guesser import Guesser
from stoker_engine.speculation.model import ModelDrafter
from stoker_engine.weights import Weights
from stoker_kernels.interface import LayerCache

Caches = Sequence[Sequence[LayerCache]]


class DraftLoader:
    """It takes its memory at once, as the target does, and reads later."""

    def __init__(self, draft: Draft, planned: Footprint, target: Decoder, of_target: Parts) -> None:
        self._draft, self._planned, self._target = draft, planned, target
        self._parts = parts = replace(of_target, config=draft.config, weights=Weights(of_target.weights.device))
        plan = draw_draft(draft, planned.ranks[0].setup.cast)
        self._floats = [held for held in plan.held if held.dtype not in ("float8", "int32")]
        self._model: Decoder | EagleHead
        if isinstance(plan, EaglePlan):
            self._model = EagleHead(parts, plan, target.embedding)
            rows, eagle = feature_rows(planned.limits), plan.eagle
            target.tap = Tap(eagle.feature_layers, rows, eagle.feature_width, parts.dtype, parts.weights.device)
        else:
            self._model = Decoder(parts, plan)

    def load(self, on_progress: OnProgress) -> None:
        weights = self._parts.weights
        weights.load(self._draft.tensors, ShardReader(bypass_cache=False), on_progress)
        self._draft.state.require_unchanged()
        for held in self._floats:  # a probe could not tell: wrong guesses change no answer
            if not is_finite(weights.tensor(held)):
                raise StokerError(f"the draft's {next(iter(held.cuts())).name} holds NaN or infinite values")

    def drafter(self, caches: Caches, max_tokens: int, forward_of: Callable[[Decoder, Caches], Forward]) -> Drafter:
        parts, eagle, limits = self._parts, self._draft.eagle, self._planned.limits
        config, device = parts.config, parts.weights.device
        own_format = structs.replace(self._planned.kv_format, layout=(self._draft.cache_group,))
        batches = DraftBatches(
            own_format, self._planned.ranks[0].kv, config.latent, limits.max_running, max_tokens, device
        )
        target_ids = torch.tensor(eagle.target_ids, device=device) if eagle and eagle.target_ids else None
        guesser = Guesser(parts.kernels, config.vocab_size, target_ids)
        if isinstance(self._model, Decoder):
            forward, most_rows = forward_of(self._model, caches[-1:]), max(limits.step_tokens.values())
            return ModelDrafter(self._model, forward, batches, guesser, own_format.block_size, most_rows)
        assert self._target.tap
        last_outputs = torch.empty(limits.max_running, config.hidden_size, dtype=parts.dtype, device=device)
        return EagleDrafter(self._model, self._target.tap, caches[-1], batches, guesser, last_outputs)
