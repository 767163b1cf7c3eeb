"""Which weights a draft holds, and what else it takes of the ranks' memory.

A draft is never divided. It lies on the sampling rank and joins no collective, so its failure leaves no rank waiting.
"""

from dataclasses import dataclass

from stoker_core.checkpoint.architecture import ModelConfig
from stoker_core.checkpoint.draft import Draft, naming_draft
from stoker_core.checkpoint.eagle import Eagle
from stoker_core.parallel.blueprint import EMBEDDING, Blueprint, LayerPlan, draw, draw_eagle_layers
from stoker_core.parallel.layout import Layout, Place
from stoker_core.parallel.manifest import Held, Manifest, Product, Slice, stored_for
from stoker_core.parallel.overhead import activation_bytes
from stoker_core.parallel.storage import FoundStorage, Storage
from stoker_core.scheduling.limits import Limits

MOST_HELD_FEATURES = 16  # of each stream, whose entries in a head's cache are yet to be written


@dataclass(frozen=True)
class EaglePlan:
    eagle: Eagle
    embedding: Held | None
    feature_norms: list[Held]  # one for each feature, or none
    features_norm: Held | None
    features: Product
    state_norm: Held
    layers: list[LayerPlan]
    norm: Held
    logits: Product
    held: list[Held]


def draw_draft(draft: Draft, cast: str | None) -> Blueprint | EaglePlan:
    """Raises `StokerError` for the first tensor that is missing or unlike what the config implies."""
    storage = FoundStorage(draft.config, draft.tensors)
    plan: Blueprint | EaglePlan
    with naming_draft(draft.source):
        if draft.eagle:
            plan = _draw_eagle(draft.config, draft.eagle, Manifest(storage, cast))
        else:
            plan = draw(draft.config, storage, whole_place(draft.config), cast)
        for held in plan.held:
            for cut in held.cuts():
                stored_for(cut, held, draft.tensors)
    return plan


def feature_rows(limits: Limits) -> int:
    """The most that a step has, with a graph's padding."""
    return max(limits.step_tokens.values()) + limits.max_running


def embedding_copy(draft: Draft, of_model: Storage, layout: Layout, cast: str | None) -> Held | None:
    """For a head that uses the model's, where that is divided or on another stage."""
    if layout.ranks == 1 or not draft.eagle or draft.eagle.has_embedding:
        return None
    vocab_size = draft.config.vocab_size
    return Manifest(of_model, cast).table(EMBEDDING, (vocab_size, draft.config.hidden_size), range(vocab_size))


def draft_overhead(
    draft: Draft, of_model: Storage, place: Place, cast: str | None, limits: Limits, element_bytes: int
) -> dict[str, int]:
    layout, eagle = place.layout, draft.eagle
    row_bytes = len(eagle.feature_layers) * eagle.feature_width * element_bytes if eagle else 0
    features = feature_rows(limits) * row_bytes
    if place.rank != layout.sampling_rank:  # as they arrive, as the model leaves them, and those on their way on
        return {"draft activations": (2 + layout.pp) * features} if features and place.index == 0 else {}
    every = [*draw_draft(draft, cast).held, embedding_copy(draft, of_model, layout, cast)]
    # The features as the model leaves them, the kept rows of those, and the same normalised twice.
    temporaries = activation_bytes(draft.config, whole_place(draft.config), limits, element_bytes) + 4 * features
    temporaries += limits.max_running * MOST_HELD_FEATURES * row_bytes
    return {"draft weights": sum(held.size_bytes for held in every if held), "draft activations": temporaries}


def whole_place(config: ModelConfig) -> Place:
    return Place(Layout(), 0, range(config.layers))


def _draw_eagle(config: ModelConfig, eagle: Eagle, manifest: Manifest) -> EaglePlan:
    hidden, vocab_size, count = config.hidden_size, config.vocab_size, len(eagle.feature_layers)
    width = count * eagle.feature_width

    def norm(name: str, size: int = hidden) -> Held:
        return manifest.vector(f"{name}.weight", size)

    return EaglePlan(
        eagle,
        manifest.table("embed_tokens.weight", (vocab_size, hidden), range(vocab_size)) if eagle.has_embedding else None,
        [norm(f"fc_norm.{index}", eagle.feature_width) for index in range(count) if eagle.norm_each_feature],
        norm("input_norm", width) if eagle.norm_all_features else None,
        manifest.product([Slice.of_rows("fc", (hidden, width))], biased=manifest.storage.has("fc.bias")),
        norm(f"{eagle.layer_names[0]}.hidden_norm"),
        draw_eagle_layers(config, manifest, eagle.layer_names),
        norm("norm"),
        manifest.product([Slice.of_rows("lm_head", (eagle.draft_vocab_size, hidden))]),
        manifest.held,
    )
