"""The weights of a vision tower. Rank 0 holds them all, in host memory, so that they take no room from a GPU's KV."""

from dataclasses import dataclass
from math import prod

from stoker_core.checkpoint.vision import Vision
from stoker_core.parallel.manifest import Cut, Held
from stoker_core.parallel.storage import Storage

_KEPT_IMAGES = 8  # of the largest size
_LEAST_KEPT_TOKENS = 4096


@dataclass(frozen=True)
class Affine:
    """A projection's or a layer norm's."""

    weight: Held
    bias: Held | None


@dataclass(frozen=True)
class BlockPlan:
    attention_norm: Affine
    qkv: Affine
    output: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True)
class TowerPlan:
    patches: Affine
    positions: Held
    blocks: list[BlockPlan]
    final_norm: Affine
    projector_norm: Affine | None
    projector: list[Affine]  # with a GELU between them
    held: list[Held]  # all of the above


def kept_tokens(vision: Vision) -> int:
    """How many embeddings a worker keeps, for the images that it is in the middle of or may see again."""
    return max(_LEAST_KEPT_TOKENS, _KEPT_IMAGES * vision.patching.max_tokens)


def tower_activation_bytes(vision: Vision, hidden_size: int, element_bytes: int) -> int:
    """A bound on the temporaries of one image, with the one matrix that is on the device at a time."""
    tokens, merged_width = vision.patching.max_tokens, vision.merged_side**2 * vision.width
    patches = tokens * vision.merged_side**2
    attention = 6 * vision.width * element_bytes + 4 * vision.width * 4  # RoPE turns in float32
    mlp = (4 * vision.width + 2 * vision.mlp_size) * element_bytes
    matrix = max(merged_width * max(merged_width, hidden_size), vision.width * max(3 * vision.width, vision.mlp_size))
    return patches * max(attention, mlp) + (matrix + tokens * hidden_size) * element_bytes


def draw_tower(vision: Vision, hidden_size: int, storage: Storage, cast: str | None) -> TowerPlan:
    planner = _Planner(vision, storage, cast)
    return planner.kimi(hidden_size) if vision.kind == "kimi" else planner.idefics3(hidden_size)


class _Planner:
    def __init__(self, vision: Vision, storage: Storage, cast: str | None) -> None:
        self._vision, self._storage, self._cast = vision, storage, cast
        self._merged_width = vision.merged_side**2 * vision.width
        self._held: list[Held] = []

    def kimi(self, hidden_size: int) -> TowerPlan:
        vision, width, merged = self._vision, self._vision.width, self._merged_width
        names = ("norm0", "wo", "norm1", "mlp.fc0", "mlp.fc1")
        return TowerPlan(
            self._patches("vision_tower.patch_embed.proj"),
            self._hold(["vision_tower.patch_embed.pos_emb.weight"], (*vision.position_grid, width)),
            [self._block(f"vision_tower.encoder.blocks.{number}", ["wqkv"], names) for number in range(vision.layers)],
            self._affine(["vision_tower.encoder.final_layernorm"], width),
            self._affine(["mm_projector.pre_norm"], width),
            [
                self._affine(["mm_projector.proj.0"], merged, merged),
                self._affine(["mm_projector.proj.2"], hidden_size, merged),
            ],
            self._held,
        )

    def idefics3(self, hidden_size: int) -> TowerPlan:
        vision, tower = self._vision, "model.vision_model"
        qkv = [f"self_attn.{letter}_proj" for letter in "qkv"]
        names = ("layer_norm1", "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2")
        projection = self._hold(["model.connector.modality_projection.proj.weight"], (hidden_size, self._merged_width))
        return TowerPlan(
            self._patches(f"{tower}.embeddings.patch_embedding"),
            self._hold([f"{tower}.embeddings.position_embedding.weight"], (prod(vision.position_grid), vision.width)),
            [self._block(f"{tower}.encoder.layers.{number}", qkv, names) for number in range(vision.layers)],
            self._affine([f"{tower}.post_layernorm"], vision.width),
            None,
            [Affine(projection, None)],
            self._held,
        )

    def _patches(self, name: str) -> Affine:
        return self._affine([name], self._vision.width, 3, self._vision.patch_pixels, self._vision.patch_pixels)

    def _block(self, block: str, qkv: list[str], names: tuple[str, ...]) -> BlockPlan:
        width, mlp_size = self._vision.width, self._vision.mlp_size
        attention_norm, output, mlp_norm, up, down = ([f"{block}.{name}"] for name in names)
        return BlockPlan(
            self._affine(attention_norm, width),
            self._affine([f"{block}.{name}" for name in qkv], 3 * width // len(qkv), width),
            self._affine(output, width, width),
            self._affine(mlp_norm, width),
            self._affine(up, mlp_size, width),
            self._affine(down, width, mlp_size),
        )

    def _affine(self, names: list[str], *shape: int) -> Affine:
        weight = self._hold([f"{name}.weight" for name in names], shape)
        return Affine(weight, self._hold([f"{name}.bias" for name in names], shape[:1]))

    def _hold(self, names: list[str], shape: tuple[int, ...]) -> Held:
        """Whole tensors of one shape, joined along their first axis."""
        cuts = [Cut(name, shape, range(prod(shape[:-1])), range(shape[-1])) for name in names]
        dtype = self._cast or self._storage.dtype(names[0])
        self._held.append(held := Held((len(names) * shape[0], *shape[1:]), dtype, lambda: cuts, on_host=True))
        return held
