"""The simulated model and GPUs, and how long their work takes.

The model is a dense 70B with 4-bit weights and a 16-bit cache, so that two copies fit on one 80 GB card. Each time is
bytes or operations over a share of the card's peak rate. None of them was measured:

    term                     from                                        H100      A100
    a step                   35 GB of weights read, and 2 ms to launch   17 ms     27 ms
    a prompt token           2 operations for each parameter             0.35 ms   1.1 ms
    a pair of prompt tokens  4 operations x 80 layers x 8,192 wide       6.6 ns    21 ns
    a stream                 one token, and 0.05 ms to sample it         0.40 ms   1.2 ms
    a token of its context   320 KiB of KV read                          0.14 us   0.23 us

A rack of real cards makes more tokens than one core can pass through a gateway. So the fleet file's `slowdown`
multiplies every time, and batches are an eighth of a real GPU worker's.
"""

from dataclasses import dataclass
from math import prod

from stoker_core.cache_report import TierName
from stoker_core.cost import CostModel
from stoker_core.protocol import Role
from stoker_core.scheduling.limits import Limits
from stoker_fleet.config import SimulatedGpu
from stoker_fleet.view import Targets

FAMILY = "llama"
WEIGHT_BYTES = 35 * 10**9
CONTEXT_TOKENS = 32_768
RUNTIME_BYTES = 2**30  # a step's temporaries, and the CUDA context
KV_SHAPE = (80, 8, 128)  # layers, KV heads, and a head's width
_KV_BYTES_PER_TOKEN = 2 * 2 * prod(KV_SHAPE)  # keys and values, of two bytes each
_PARAMETERS = 70e9
_OPERATIONS_PER_PAIR = 4 * 80 * 8192

_BANDWIDTH_SHARE = 0.7
_COMPUTE_SHARE = 0.4
_LAUNCH_S = 2e-3
_SAMPLING_S = 5e-5
_MAX_RUNNING = 32
_STEP_TOKENS = {Role.PREFILL: 1024, Role.MIXED: 256, Role.DECODE: 128}

# Also multiplied by `slowdown`. The first three are those of a 400 Gb/s link, PCIe 5 and one NVMe drive; the rest are
# far shorter than real ones.
LINK_BYTES_PER_S = 40e9
LINK_LATENCY_S = 1e-3
TIER_BYTES_PER_S = {TierName.HOST: 50e9, TierName.DISK: 6e9}
FETCH_S = 1.0
START_S = 0.2
LOAD_S = 0.6
WARM_UP_S = 0.1


@dataclass(frozen=True)
class GpuType:
    name: str
    memory_bytes: int
    bytes_per_s: float
    operations_per_s: float  # 16-bit, dense
    power_limit_w: float


GPU_TYPES: dict[SimulatedGpu, GpuType] = {
    "h100": GpuType("Simulated H100 80GB", 80 * 2**30, 3.35e12, 989e12, 700.0),
    "a100": GpuType("Simulated A100 80GB", 80 * 2**30, 2.04e12, 312e12, 400.0),
}


def cost_model(gpu: GpuType, slowdown: float) -> CostModel:
    byte_s = slowdown / (_BANDWIDTH_SHARE * gpu.bytes_per_s)
    operation_s = slowdown / (_COMPUTE_SHARE * gpu.operations_per_s)
    token_s = 2 * _PARAMETERS * operation_s
    return CostModel(
        fixed_s=WEIGHT_BYTES * byte_s + slowdown * _LAUNCH_S,
        prompt_token_s=token_s,
        prompt_pair_s=_OPERATIONS_PER_PAIR * operation_s,
        stream_s=token_s + slowdown * _SAMPLING_S,
        stream_context_token_s=_KV_BYTES_PER_TOKEN * byte_s,
    )


def limits(vocab_size: int, step_tokens: int | None) -> Limits:
    if step_tokens is None:
        return Limits(vocab_size, CONTEXT_TOKENS, _MAX_RUNNING, _STEP_TOKENS)
    return Limits(vocab_size, CONTEXT_TOKENS, min(_MAX_RUNNING, step_tokens), dict.fromkeys(Role, step_tokens))


def default_targets(slowdown: float) -> Targets:
    """On H100s, room for a prompt of 1,000 tokens to wait behind three others, and for a full batch of streams."""
    return Targets(ttft_ms=round(1500 * slowdown, 3), inter_token_ms=round(35 * slowdown, 3))
