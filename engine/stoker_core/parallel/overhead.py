"""What a rank needs besides weights and KV."""

from collections.abc import Mapping

from stoker_core.checkpoint.architecture import Latent, ModelConfig
from stoker_core.parallel.layout import Layout, Place
from stoker_core.parallel.tower import tower_activation_bytes
from stoker_core.scheduling.limits import Limits

# The engine works in slabs of these sizes, so that its temporaries follow neither the context nor the batch.
SAMPLED_ROWS = 64
MIXED_ROWS = 4096  # through the experts
ABSORBED_ROWS = 2048  # that read latents as they are cached
EXPANDED_TOKENS = 8192  # of a latent context, expanded to keys and values

_MIB = 2**20
_SAMPLER_BYTES_PER_LOGIT = 48  # float32 copies, a sort with its int64 indices, and the noise
_PENALTY_BYTES_PER_LOGIT = 5
_SPLIT_QUERIES = 2 * 264 * 64  # the most partial results of a long latent context that is split over a GPU
# On a GPU host these are not in the device's memory: requests' tokens, blocks' names, and the allocator's slack.
CPU_ALLOWANCE = {"bookkeeping": 48 * _MIB}


def gpu_allowance(layout: Layout, device_bytes: int) -> dict[str, int]:
    """Set aside, not measured."""
    several = layout.ranks > 1
    return {
        "CUDA context": 768 * _MIB,
        "graphs": min(512 * _MIB, device_bytes // 64),
        "NCCL": 768 * _MIB if several else 0,
        "KV staging": 128 * _MIB if several else min(512 * _MIB, device_bytes // 32),
        "fragmentation": min(512 * _MIB, device_bytes // 64),
    }


def driver_bytes(overhead: Mapping[str, int]) -> int:
    """The part of a GPU's allowance that lies outside torch's allocator from the start."""
    return overhead["CUDA context"] + overhead["NCCL"]


def driver_growth_bytes(overhead: Mapping[str, int]) -> int:
    """The part that the driver may take later, as it loads kernels and graphs."""
    return overhead["graphs"] // 2


def activation_bytes(config: ModelConfig, place: Place, limits: Limits, element_bytes: int) -> int:
    """A bound on one step's temporaries. It follows the step budget, not the context."""
    layout, rows = place.layout, max(limits.step_tokens.values())
    stream_bytes = (5 + layout.pp - 1) * rows * config.hidden_size * element_bytes  # with those sent to the next stage
    if config.latent:
        attention = _latent_bytes(config, config.latent, layout, rows, element_bytes)
    else:
        heads = config.heads // layout.tp + 2 * max(1, config.kv_heads // layout.tp)
        attention = 4 * rows * heads * config.head_dim * element_bytes
    vision = config.vision if place.rank == 0 else None
    tower = tower_activation_bytes(vision, config.hidden_size, element_bytes) if vision else 0
    forward = stream_bytes + max(attention, _mlp_elements(config, layout, rows) * element_bytes, tower)
    if not place.is_last_stage:
        return forward
    sampled = min(rows, limits.max_running)
    logits = 2 * sampled * config.vocab_size * element_bytes
    sampler = min(sampled, SAMPLED_ROWS) * config.vocab_size * _SAMPLER_BYTES_PER_LOGIT
    penalties = limits.max_running * config.vocab_size * _PENALTY_BYTES_PER_LOGIT
    return max(forward, stream_bytes + logits + sampler) + penalties


def _mlp_elements(config: ModelConfig, layout: Layout, rows: int) -> int:
    dense, mixture = 3 * rows * config.mlp_size // layout.tp, config.mixture
    if mixture is None:
        return dense
    width = mixture.width * layout.ep // layout.tp
    routed = min(rows, MIXED_ROWS) * (mixture.top_k * (config.hidden_size + 3 * width) + 4 * mixture.experts)
    shared = 3 * rows * mixture.shared_width // layout.tp
    return max(routed, shared, dense if len(mixture.layers) < config.layers else 0)


def _latent_bytes(config: ModelConfig, latent: Latent, layout: Layout, rows: int, element_bytes: int) -> int:
    heads, query_dim = config.heads // layout.tp, latent.plain_dim + latent.rope_dim
    up_size = heads * (latent.plain_dim + latent.value_dim)
    projections = rows * (2 * (latent.query_rank or 0) + 2 * latent.cached_dim + 2 * heads * query_dim)
    queries = min(rows, ABSORBED_ROWS) * config.heads
    absorbed = max(queries, _SPLIT_QUERIES) * latent.cached_dim * (4 * element_bytes + 4)
    span = EXPANDED_TOKENS * (3 * latent.cached_dim + up_size + heads * query_dim) * element_bytes
    expanded = span + rows * heads * latent.value_dim * (2 * element_bytes + 3 * 4)
    return projections * element_bytes + up_size * latent.kv_rank * 12 + max(absorbed, expanded)
