"""What a worker tells its node agent. Counts run from the worker's start."""

from collections.abc import Callable

from msgspec import Struct, field

from stoker_core.cache_report import KvReport
from stoker_core.cost import StepTotals
from stoker_core.external import ExternalReport
from stoker_core.parallel.layout import Layout
from stoker_core.protocol import Availability, Role
from stoker_core.speculation.settings import SpeculationReport

WAITING_PHASE = "waiting"


class Progress(Struct, frozen=True):
    """How far a worker that is not serving yet has come. `total_bytes` is 0 when unknown."""

    phase: str  # "starting", "downloading", "verifying", "waiting", "loading" or "warming up"
    done_bytes: int = 0
    total_bytes: int = 0


OnProgress = Callable[[Progress], None]


class Capacity(Struct, frozen=True, array_like=True):
    """What a worker takes on at once, in whichever role."""

    max_running: int
    kv_tokens: int
    step_tokens: dict[Role, int]


class RankReport(Struct, frozen=True, omit_defaults=True):
    """One process of a worker that has several. The last three fields change."""

    host: str
    pid: int
    device: str
    layers: tuple[int, int]  # the first, and one past the last
    weight_bytes: int
    kv_bytes: int
    used_bytes: int = 0  # of a GPU, or resident on a CPU
    free_bytes: int = 0
    busy_s: float = 0.0  # computing, or in a collective of its stage; not waiting for the stage before


class ExpertLoad(Struct, frozen=True):
    """An imbalance is the busiest one's tokens over the mean, layer by layer and over the recent steps. 1 is even."""

    tokens: tuple[int, ...]  # for each expert, summed over the layers
    imbalance: float
    rank_imbalance: float  # of the groups that hold different experts; a layer waits for the busiest


class BackgroundLoad(Struct, frozen=True, omit_defaults=True):
    """The part of a report's totals that is background work."""

    running: int = 0
    queued: int = 0
    held_blocks: int = 0  # that no other request shares
    prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    busy_s: float = 0.0  # each step's time, divided by tokens


class WorkerReport(Struct):
    role: Role
    loading: Progress | None = None  # None once it serves
    availability: Availability = Availability.OPEN
    stalled_s: float | None = None  # how long a step has made no progress, once that is too long
    device: str | None = None  # such as "cpu" or "cuda:0"
    device_name: str | None = None  # such as "NVIDIA H100 80GB HBM3"; workers that share one run alike
    device_free_bytes: int | None = None
    version: str | None = None  # of the model's files
    gateways: int = 0  # those that may send it requests
    kernels: str | None = None
    threads: int | None = None
    transport: str | None = None  # "tcp" or "mooncake"
    wire: str | None = None  # what the transport really uses, such as "tcp" or "rdma mlx5_0, GPU-direct"
    weight_bytes: int = 0
    start_phases_s: dict[str, float] = {}  # how long each phase of `Progress` took
    running: int = 0
    queued: int = 0
    steps: int = 0
    busy_s: float = 0.0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    kv: KvReport = field(default_factory=KvReport)
    capacity: Capacity | None = None
    step_totals: StepTotals | None = None
    warnings: list[str] = []
    layout: Layout | None = None  # None with one rank
    ranks: tuple[RankReport, ...] = ()
    experts: ExpertLoad | None = None
    culprit: str | None = None  # with `stalled_s`: the rank that the others wait for, and why
    background: BackgroundLoad = BackgroundLoad()
    speculation: SpeculationReport | None = None  # None if it was started with no proposer
    external: ExternalReport | None = None  # None for our own engine
