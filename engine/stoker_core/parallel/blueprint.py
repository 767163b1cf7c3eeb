"""Which slice of which weight each rank holds. The engine builds from this, and `stoker plan` counts it.

Within a stage, attention is divided by head, an MLP by its width, and the embedding and the head by vocabulary. Each
attention and each MLP ends in one sum over the stage, so a bias that follows the last product is held by one rank.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stoker_core.checkpoint.architecture import Latent, Mixture, ModelConfig
from stoker_core.checkpoint.quantisation import WHOLE
from stoker_core.parallel.layout import Layout, Place, slice_of
from stoker_core.parallel.manifest import Cut, Held, HeldMatrix, LayoutError, Manifest, Product, Slice
from stoker_core.parallel.storage import Storage
from stoker_core.parallel.tower import TowerPlan, draw_tower

EMBEDDING = "model.embed_tokens.weight"
_ALIGNED_COLUMNS = 16  # rows of a slice then start where a GPU loads them fastest


@dataclass(frozen=True)
class HeadsPlan:
    heads: int
    kv_heads: int
    qkv: Product
    output: Product
    query_norm: Held | None
    key_norm: Held | None


@dataclass(frozen=True)
class LatentPlan:
    heads: int
    down: Product  # the query, or its latent, and then the cached vector; the latents are whole on every rank
    query_up: tuple[Held, Product] | None  # a norm first
    kv_norm: Held
    kv_up: HeldMatrix
    output: Product


@dataclass(frozen=True)
class MlpPlan:
    gate_up: Product
    down: Product


@dataclass(frozen=True)
class ExpertsPlan:
    router: Held
    bias: Held | None
    first: int
    gate_up: HeldMatrix
    down: HeldMatrix
    shared: MlpPlan | None


@dataclass(frozen=True)
class LayerPlan:
    number: int
    attention_norm: Held
    attention: HeadsPlan | LatentPlan
    mlp_norm: Held
    mlp: MlpPlan | ExpertsPlan


@dataclass(frozen=True)
class Blueprint:
    place: Place
    vocabulary: range
    embedding: Held | None
    layers: list[LayerPlan]
    head: tuple[Held, Product] | None  # a norm first
    held: list[Held]  # all of the above, and the tower's
    tower: TowerPlan | None = None

    @property
    def weight_bytes(self) -> int:
        return sum(held.size_bytes for held in self.held)

    @property
    def host_bytes(self) -> int:
        """Those of them that never stay on a GPU."""
        return sum(held.size_bytes for held in self.held if held.on_host)


def kv_heads_of(config: ModelConfig, tp: int, index: int) -> range:
    """With fewer of them than ranks, neighbours hold the same one."""
    first = index * config.kv_heads // tp
    return range(first, first + max(1, config.kv_heads // tp))


def require_divisible(config: ModelConfig, layout: Layout, block_size: int) -> None:
    tp, mixture = layout.tp, config.mixture
    if layout.problem:
        raise LayoutError(layout.problem)
    if layout.pp > config.layers:
        raise LayoutError(f"the model has {config.layers} layers, too few for {layout.pp} stages")
    if layout.ep > 1 and not (mixture and mixture.layers):
        raise LayoutError("the model has no experts")
    if mixture and mixture.experts % layout.ep:
        raise LayoutError(f"ep {layout.ep} does not divide the model's {mixture.experts} experts")
    if config.heads % tp:
        raise LayoutError(f"{tp} ranks do not divide the model's {config.heads} attention heads")
    if config.kv_heads % tp and tp % config.kv_heads:
        raise LayoutError(
            f"{tp} ranks neither divide the model's {config.kv_heads} KV heads nor are a multiple of them"
        )
    if config.latent and block_size % tp:
        raise LayoutError(f"{tp} ranks do not divide block_size {block_size}, and each caches an equal part of a block")


def draw(config: ModelConfig, storage: Storage, place: Place, cast: str | None) -> Blueprint:
    manifest = Manifest(storage, cast)
    planner = _Planner(config, manifest, place)
    shape, vocabulary = (config.vocab_size, config.hidden_size), planner.share(config.vocab_size, "the vocabulary")
    embedding = manifest.table(EMBEDDING, shape, vocabulary) if place.is_first_stage else None
    layers = [planner.layer(number) for number in place.layers]
    head = None
    if place.is_last_stage:
        if config.tied_head:
            logits = Product((HeldMatrix(embedding or manifest.table(EMBEDDING, shape, vocabulary)),))
        else:
            logits = manifest.product([Slice.of_rows("lm_head", shape, vocabulary)])
        head = (planner.norm("model.norm"), logits)
    tower = draw_tower(config.vision, config.hidden_size, storage, cast) if config.vision and not place.rank else None
    return Blueprint(place, vocabulary, embedding, layers, head, manifest.held + (tower.held if tower else []), tower)


def layer_bytes(config: ModelConfig, storage: Storage, layout: Layout, number: int, cast: str | None) -> int:
    """On the first rank of a stage, whose slices are never the smaller ones."""
    manifest = Manifest(storage, cast)
    _Planner(config, manifest, Place(layout, 0, range(number, number + 1))).layer(number)
    return sum(held.size_bytes for held in manifest.held)


def draw_eagle_layers(config: ModelConfig, manifest: Manifest, names: Sequence[str]) -> list[LayerPlan]:
    """The first one's attention takes a token's embedding and a state side by side."""
    place = Place(Layout(), 0, range(config.layers))
    return [
        _Planner(config, manifest, place, attention_inputs=1 if number else 2).layer(number, name)
        for number, name in enumerate(names)
    ]


class _Planner:
    def __init__(self, config: ModelConfig, manifest: Manifest, place: Place, attention_inputs: int = 1) -> None:
        self._config = config
        self._manifest = manifest
        self._layout, self._index = place.layout, place.index
        self._hidden = config.hidden_size
        self._attended = attention_inputs * config.hidden_size
        self._heads = slice_of(config.heads, place.layout.tp, place.index)

    def share(self, size: int, what: str, unit: int = 1, parts: int | None = None) -> range:
        parts = parts or self._layout.tp
        if -(-size // unit) < parts:
            raise LayoutError(f"{what} is {size} wide, too narrow for {parts} ranks in steps of {unit}")
        return slice_of(size, parts, self._index % parts, unit)

    def norm(self, name: str, size: int | None = None) -> Held:
        return self._manifest.vector(f"{name}.weight", size or self._hidden)

    def layer(self, number: int, name: str = "") -> LayerPlan:
        config, name = self._config, name or f"model.layers.{number}"
        latent, mixture = config.latent, config.mixture
        is_llama4 = config.family.startswith("llama4")
        mlp = (
            f"{name}.{'feed_forward' if is_llama4 else 'block_sparse_moe' if config.family == 'granitemoe' else 'mlp'}"
        )
        return LayerPlan(
            number,
            self.norm(f"{name}.input_layernorm"),
            self._latent(f"{name}.self_attn", latent) if latent else self._attention(f"{name}.self_attn"),
            self.norm(f"{name}.post_attention_layernorm"),
            self._experts(mlp, mixture) if mixture and number in mixture.layers else self._mlp(mlp, config.mlp_size),
        )

    def _attention(self, name: str) -> HeadsPlan:
        config, width = self._config, self._config.head_dim
        kv_heads = kv_heads_of(config, self._layout.tp, self._index)
        slices = [
            self._by_head(f"{name}.q_proj", self._attended, width),
            *(
                Slice.of_rows(f"{name}.{part}", (config.kv_heads * width, self._attended), _times(kv_heads, width))
                for part in ("k_proj", "v_proj")
            ),
        ]
        return HeadsPlan(
            len(self._heads),
            len(kv_heads),
            self._manifest.product(slices, biased=config.qkv_bias),
            self._output(name, width),
            self.norm(f"{name}.q_norm", width) if config.qk_norm else None,
            self.norm(f"{name}.k_norm", width) if config.qk_norm else None,
        )

    def _latent(self, name: str, latent: Latent) -> LatentPlan:
        product, biased = self._manifest.product, self._config.qkv_bias
        query_dim, rank = latent.plain_dim + latent.rope_dim, latent.query_rank
        cached = Slice.of_rows(f"{name}.kv_a_proj_with_mqa", (latent.cached_dim, self._attended))
        query_up = None
        if rank:
            down = product([Slice.of_rows(f"{name}.q_a_proj", (rank, self._attended)), cached], biased=biased)
            query_up = (
                self.norm(f"{name}.q_a_layernorm", rank),
                product([self._by_head(f"{name}.q_b_proj", rank, query_dim)]),
            )
        elif biased:
            raise LayoutError("attention_bias needs a q_lora_rank")
        else:
            down = product([self._by_head(f"{name}.q_proj", self._attended, query_dim), cached])
        kv_up = product([self._by_head(f"{name}.kv_b_proj", latent.kv_rank, latent.plain_dim + latent.value_dim)])
        kv_norm = self.norm(f"{name}.kv_a_layernorm", latent.kv_rank)
        return LatentPlan(
            len(self._heads), down, query_up, kv_norm, kv_up.matrices[0], self._output(name, latent.value_dim)
        )

    def _by_head(self, name: str, in_size: int, width: int) -> Slice:
        return Slice.of_rows(name, (self._config.heads * width, in_size), _times(self._heads, width))

    def _output(self, name: str, width: int) -> Product:
        shape = (self._hidden, self._config.heads * width)
        part = Slice.of_columns(f"{name}.o_proj", shape, _times(self._heads, width))
        return self._manifest.product([part], biased=self._config.output_bias and self._index == 0)

    def _mlp(self, name: str, width: int) -> MlpPlan:
        gate_up, down = self._gated(name, width, self._layout.tp)
        product, biased = self._manifest.product, self._config.mlp_bias
        return MlpPlan(product(gate_up, biased=biased), product([down], biased=biased and self._index == 0))

    def _gated(self, name: str, width: int, parts: int, number: int = 0) -> tuple[list[Slice], Slice]:
        encoding, first = self._manifest.storage.encoding, name.format(number)
        gate, down = encoding(f"{first}.gate_proj"), encoding(f"{first}.down_proj")
        unit = max(side for side in (gate.block[0], down.block[1], down.columns_per_element) if side != WHOLE)
        own = self._width_share(width, name.format("N"), unit, parts)
        gate_up = [Slice.of_rows(f"{name}.{part}", (width, self._hidden), own) for part in ("gate_proj", "up_proj")]
        return gate_up, Slice.of_columns(f"{name}.down_proj", (self._hidden, width), own)

    def _width_share(self, width: int, what: str, unit: int, parts: int) -> range:
        return self.share(width, what, max(unit, _ALIGNED_COLUMNS if width >= parts * _ALIGNED_COLUMNS else 1), parts)

    def _experts(self, name: str, mixture: Mixture) -> ExpertsPlan:
        manifest, family = self._manifest, self._config.family
        parts = self._layout.tp // self._layout.ep
        own = slice_of(mixture.experts, self._layout.ep, self._index // parts)
        is_llama4 = family.startswith("llama4")
        router = f"{name}.{'router' if is_llama4 else 'router.layer' if family == 'granitemoe' else 'gate'}"
        if family == "granitemoe":
            gate_up, down = self._fused(f"{name}.input_linear.weight", f"{name}.output_linear.weight", own, parts)
        elif manifest.storage.has(f"{name}.experts.gate_up_proj"):
            gate_up, down = self._fused(f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj", own, parts)
        else:
            gate_and_up, down_slice = self._gated(f"{name}.experts.{{}}", mixture.width, parts, own[0])
            gate_up, down = manifest.stack(gate_and_up, own), manifest.stack([down_slice], own)
        shared = f"{name}.shared_expert" if is_llama4 else f"{name}.shared_experts"
        return ExpertsPlan(
            manifest.table(f"{router}.weight", (mixture.experts, self._hidden), range(mixture.experts)),
            manifest.vector(f"{router}.e_score_correction_bias", mixture.experts, "float32")
            if mixture.biased
            else None,
            own[0],
            gate_up,
            down,
            self._mlp(shared, mixture.shared_width) if mixture.shared_width else None,
        )

    def _fused(self, gate_up: str, down: str, experts: range, parts: int) -> tuple[HeldMatrix, HeldMatrix]:
        """One tensor for all experts: [expert, out, in], but in Llama 4 [expert, in, out]."""
        assert self._config.mixture
        count, width, hidden = self._config.mixture.experts, self._config.mixture.width, self._hidden
        own, flipped = self._width_share(width, down, 1, parts), self._config.family.startswith("llama4")

        def cuts(name: str, shape: tuple[int, int], rectangles: list[tuple[range, range]]) -> Iterator[Cut]:
            for expert in experts:
                for outs, ins in rectangles:
                    if flipped:
                        yield Cut(name, (count, shape[1], shape[0]), _moved(ins, expert * shape[1]), outs, True)
                    else:
                        yield Cut(name, (count, *shape), _moved(outs, expert * shape[0]), ins)

        def hold(name: str, shape: tuple[int, int], rectangles: list[tuple[range, range]]) -> HeldMatrix:
            held_shape = (len(experts), sum(len(rows) for rows, _ in rectangles), len(rectangles[0][1]))
            return HeldMatrix(self._manifest.plain(held_shape, name, lambda: cuts(name, shape, rectangles)))

        return (
            hold(gate_up, (2 * width, hidden), [(own, range(hidden)), (_moved(own, width), range(hidden))]),
            hold(down, (hidden, width), [(range(hidden), own)]),
        )


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _moved(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
