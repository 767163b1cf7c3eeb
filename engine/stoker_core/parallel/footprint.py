"""How a layout divides each device between weights, overhead and KV. The engine and `stoker plan` share it."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

from msgspec import structs

from stoker_core.checkpoint.architecture import ModelConfig
from stoker_core.checkpoint.draft import Draft
from stoker_core.checkpoint.source import Checkpoint
from stoker_core.checkpoint.tensors import StoredTensor
from stoker_core.kv_format import DTYPE_BYTES, KvFormat
from stoker_core.launch import WorkerSpec
from stoker_core.parallel.blueprint import EMBEDDING, Blueprint, draw, layer_bytes, require_divisible
from stoker_core.parallel.draft import draft_overhead
from stoker_core.parallel.kv_parts import KvPart, kv_part
from stoker_core.parallel.layout import Layout, Place
from stoker_core.parallel.manifest import stored_for
from stoker_core.parallel.overhead import CPU_ALLOWANCE, activation_bytes, gpu_allowance
from stoker_core.parallel.storage import DeclaredStorage, FoundStorage, Storage
from stoker_core.parallel.tower import kept_tokens
from stoker_core.scheduling.limits import Limits

_MAX_BLOCKS = 2**31  # ids are int32
_WORTH_UNEVEN_STAGES = 1.25  # times the tokens, before stages are balanced by memory and no longer by time


@dataclass(frozen=True)
class Setup:
    """All that a footprint depends on, but for the layout and the size of a device."""

    config: ModelConfig
    tensors: Mapping[str, StoredTensor] | None  # None with only a config
    device_type: str  # "cpu" or "cuda"
    identity: str = ""
    kv_dtype: str | None = None
    block_size: int = 16
    step_tokens: int | None = None
    draft: Draft | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, spec: WorkerSpec, device_type: str, draft: Draft | None = None) -> "Setup":
        settings = (spec.kv_dtype, spec.block_size, spec.step_tokens, draft)
        return cls(checkpoint.config, checkpoint.tensors, device_type, checkpoint.identity, *settings)

    @cached_property
    def storage(self) -> Storage:
        return DeclaredStorage(self.config) if self.tensors is None else FoundStorage(self.config, self.tensors)

    @property
    def activation_dtype(self) -> str:
        return self.storage.dtype(EMBEDDING) if self.device_type == "cuda" else "float32"

    @property
    def cast(self) -> str | None:
        """The CPU kernels widen weights as they read them. A GPU's products need both sides in one dtype."""
        return self.activation_dtype if self.device_type == "cuda" else None

    @property
    def model_kv_format(self) -> KvFormat:
        return self.config.kv_format(self.identity, self.kv_dtype or self.activation_dtype, self.block_size)

    @property
    def kv_format(self) -> KvFormat:
        """A draft's KV is the last group of every block, so it goes wherever the model's does."""
        own = self.model_kv_format
        return structs.replace(own, layout=(*own.layout, self.draft.cache_group)) if self.draft else own

    def limits(self, layout: Layout) -> Limits:
        config = self.config
        limits = Limits.for_device(
            self.device_type, config.vocab_size, config.context_tokens, self.step_tokens, layout.pp
        )
        return replace(limits, patching=config.vision.patching) if config.vision else limits

    def require_whole(self) -> None:
        """Raises `StokerError` for the first tensor that is missing or unlike what the config implies."""
        whole = draw(self.config, self.storage, Place(Layout(), 0, range(self.config.layers)), None)
        for held in whole.held if self.tensors is not None else ():
            for cut in held.cuts():
                stored_for(cut, held, self.tensors or {})


@dataclass(frozen=True)
class RankFootprint:
    setup: Setup
    place: Place
    overhead: dict[str, int]
    kv: KvPart

    @cached_property
    def blueprint(self) -> Blueprint:
        return draw(self.setup.config, self.setup.storage, self.place, self.setup.cast)

    @cached_property
    def weight_bytes(self) -> int:
        """On its device."""
        return self.blueprint.weight_bytes - (self.blueprint.host_bytes if self.setup.device_type == "cuda" else 0)

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + sum(self.overhead.values())


@dataclass(frozen=True)
class Footprint:
    layout: Layout
    kv_format: KvFormat
    limits: Limits
    ranks: list[RankFootprint]

    @property
    def weight_bytes(self) -> int:
        return sum(rank.weight_bytes for rank in self.ranks)

    def kv_bytes(self, blocks: int) -> int:
        return sum(rank.kv.format.pool_bytes(blocks) for rank in self.ranks)

    @property
    def fullest_ranks(self) -> list[RankFootprint]:
        """One of each stage."""
        return self.ranks[:: self.layout.tp]

    @property
    def useful_tokens(self) -> int:
        return self.limits.max_running * self.limits.context_tokens

    def room_blocks(self, device_bytes: int, kv_bytes: int | None = None) -> int:
        """The most that leave every rank within its device, and its part of the pool within `kv_bytes`."""

        def overflows(blocks: int) -> bool:
            pools = [(rank.fixed_bytes, rank.kv.format.pool_bytes(blocks)) for rank in self.fullest_ranks]
            return any(fixed + pool > device_bytes or pool > (kv_bytes or pool) for fixed, pool in pools)

        return bisect_right(range(1, _MAX_BLOCKS), False, key=overflows)

    def blocks_within(self, device_bytes: int) -> int:
        return min(self.room_blocks(device_bytes), self.kv_format.blocks_for(self.useful_tokens))

    def short_bytes(self, device_bytes: int) -> int:
        """How much the fullest rank lacks for one block of KV."""
        return max(rank.fixed_bytes + rank.kv.format.block_bytes for rank in self.fullest_ranks) - device_bytes


def footprint(setup: Setup, layout: Layout, device_bytes: int) -> Footprint:
    """Raises `LayoutError` if the layout does not divide the model. Whether it fits is for the caller to ask."""
    config = setup.config
    require_divisible(config, layout, setup.kv_format.block_size)
    if layout.tp > 1:  # the second rank's cuts show whether any falls inside a quantisation block
        draw(config, setup.storage, Place(layout, 1, range(config.layers)), setup.cast)
    head_size = config.vocab_size * config.hidden_size
    work = [_multiplications(config, layer) for layer in range(config.layers)]
    even = _staged(setup, layout, device_bytes, _balance(work, 0, head_size, layout.pp))
    if layout.pp == 1 or setup.device_type == "cpu":
        return even
    sizes = [layer_bytes(config, setup.storage, layout, layer, setup.cast) for layer in range(config.layers)]
    table_bytes = head_size * DTYPE_BYTES[setup.activation_dtype] // layout.tp
    last_bytes = table_bytes + even.ranks[layout.sampling_rank].overhead.get("draft weights", 0)
    roomy = _staged(setup, layout, device_bytes, _balance(sizes, table_bytes, last_bytes, layout.pp))
    even_blocks, roomy_blocks = even.blocks_within(device_bytes), roomy.blocks_within(device_bytes)
    return even if even_blocks and roomy_blocks <= _WORTH_UNEVEN_STAGES * even_blocks else roomy


def _staged(setup: Setup, layout: Layout, device_bytes: int, stages: Sequence[range]) -> Footprint:
    config, kv_format, limits = setup.config, setup.kv_format, setup.limits(layout)
    allowance = gpu_allowance(layout, device_bytes) if setup.device_type == "cuda" else CPU_ALLOWANCE
    ranks = []
    for rank in range(layout.ranks):
        place = Place(layout, rank, stages[rank // layout.tp])
        activations = activation_bytes(config, place, limits, DTYPE_BYTES[setup.activation_dtype])
        overhead = {"activations": activations} | allowance
        if config.vision and rank == 0 and setup.device_type == "cpu":
            overhead["image embeddings"] = kept_tokens(config.vision) * config.hidden_size * DTYPE_BYTES["float32"]
        part = kv_part(config, setup.model_kv_format, place)
        if draft := setup.draft:
            element_bytes = DTYPE_BYTES[setup.activation_dtype]
            overhead |= draft_overhead(draft, setup.storage, place, setup.cast, limits, element_bytes)
            part = part.with_whole(draft.cache_group, setup.block_size, held=rank == layout.sampling_rank)
        ranks.append(RankFootprint(setup, place, overhead, part))
    return Footprint(layout, kv_format, limits, ranks)


def _multiplications(config: ModelConfig, layer: int) -> int:
    """For one token, by the weights that it meets."""
    hidden, latent, mixture = config.hidden_size, config.latent, config.mixture
    if latent:
        query = config.heads * (latent.plain_dim + latent.rope_dim)
        attention = hidden * (latent.cached_dim + config.heads * latent.value_dim)
        attention += (hidden + query) * latent.query_rank if latent.query_rank else hidden * query
    else:
        attention = 2 * hidden * config.head_dim * (config.heads + config.kv_heads)
    if mixture and layer in mixture.layers:
        return attention + 3 * hidden * (mixture.top_k * mixture.width + mixture.shared_width)
    return attention + 3 * hidden * config.mlp_size


def _balance(costs: Sequence[int], first_extra: int, last_extra: int, stages: int) -> list[range]:
    """Runs of layers, none empty, whose dearest is as cheap as can be, and then as even as can be."""
    totals = [0, *(first_extra + total for total in accumulate(costs))]
    totals[-1] += last_extra
    best: dict[int, tuple[int, int, tuple[int, ...]]] = {0: (0, 0, (0,))}  # by end: the dearest, squares, edges
    for stage in range(stages):
        ends = [len(costs)] if stage == stages - 1 else range(stage + 1, len(costs) - stages + stage + 2)
        best = {
            end: min(
                (max(dearest, cost := totals[end] - totals[start]), squares + cost * cost, (*edges, end))
                for start, (dearest, squares, edges) in best.items()
                if start < end
            )
            for end in ends
        }
    return [range(start, end) for start, end in pairwise(best[len(costs)][2])]
