"""What a node agent reports. None always means unknown, never zero.

A large fleet sends thousands of some structs a second. They can form no cycle, so they have `gc=False`.
"""

from enum import StrEnum

from msgspec import Struct

from stoker_core.protocol import Role
from stoker_core.report import Progress, WorkerReport
from stoker_fleet.agent_protocol import AGENT_PROTOCOL
from stoker_fleet.cache_history import CacheSample
from stoker_fleet.event import Event
from stoker_fleet.file_stamp import FileStamp
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.incident import Incident
from stoker_fleet.leadership import Leadership, Spending
from stoker_fleet.operation import LeadStatus
from stoker_fleet.queue import QueueReport, QueueStatus
from stoker_fleet.release import Release
from stoker_fleet.routes import RoutingReport
from stoker_fleet.split import Split
from stoker_fleet.stored import StoreStatus
from stoker_fleet.timeline import RecorderStatus
from stoker_fleet.tracing import TraceReport
from stoker_fleet.traffic import TrafficSample, VersionTraffic


class State(StrEnum):
    LOADING = "loading"
    READY = "ready"
    CORDONED = "cordoned"
    DRAINING = "draining"
    STALLED = "stalled"
    DOWN = "down"


SERVING_STATES = (State.READY, State.CORDONED, State.DRAINING)
TREND_STEP_S = 2
TREND_SAMPLES = 60


class WorkerRates(Struct, frozen=True, gc=False):
    """Over the last few seconds."""

    busy_share: float
    prefill_tokens_per_s: float
    output_tokens_per_s: float
    sent_bytes_per_s: float
    received_bytes_per_s: float
    cache: CacheSample | None = None  # its `second` is not used
    cache_history: list[CacheSample] = []  # further back, oldest first
    stage_idle_shares: tuple[float, ...] = ()  # of a worker with several ranks
    background_share: float = 0.0  # the part of `busy_share` that went to queued work

    @property
    def foreground_share(self) -> float:
        return max(0.0, self.busy_share - self.background_share)


class Pin(StrEnum):
    """Why the autopilot leaves a worker alone."""

    PINNED = "pinned"
    MOVED = "moved"  # an operator gave it its role, so the autopilot does not shrink its pool either


class Replacement(Struct, frozen=True):
    """A second process that is to take a worker over, or that failed to."""

    key: str
    model: str
    version: str
    progress: Progress
    url: str | None = None  # once gateways should connect to it
    error: str | None = None


class WorkerStatus(Struct, frozen=True, gc=False):
    id: str
    node: str
    model: str
    role: Role
    state: State
    url: str | None = None
    pid: int | None = None
    incarnation: int = 0  # counts the worker's processes, so that an action can name the one it was meant for
    restarts: int = 0
    error: str | None = None  # why it is down or stalled
    memory_bytes: int | None = None  # resident, on the host
    report: WorkerReport | None = None
    rates: WorkerRates | None = None
    cordoned: bool = False  # by itself or with its node; true whatever its state
    restart_pending: bool = False
    version: str | None = None  # that it runs, or will when it is back
    replacement: Replacement | None = None
    leaving: int = 0  # replaced processes that are still finishing their streams
    retiring: bool = False
    pin: Pin | None = None
    added_by: str | None = None  # None if the fleet file describes it
    crashes: int = 0  # restarts of this version that no operator asked for, under this agent
    device: str | None = None  # known even while it is loading or down, unless it is yet to choose one
    halted: bool = False  # its agent no longer restarts it, because its GPU needs a person; `error` says why
    drained: bool = False  # an operator asked for its drain, or its node's; true whatever its state
    stacks_file: str | None = None  # on its node: where its threads stood when it last stalled
    restart_at: float | None = None  # Unix time at which its agent will restart it, if it is still stalled
    zone: str = ""  # its node's
    reserved_for: str = ""  # a tenant
    external: bool = False  # another engine's server; known even while there is no `report`


class GatewayReport(Struct, frozen=True):
    active: int = 0  # requests with a worker
    waiting: int = 0  # requests waiting for one
    workers: list[str] = []  # those it is connected to
    warnings: list[str] = []
    versions: list[VersionTraffic] = []  # during a canary
    routing: RoutingReport = RoutingReport()
    traces: TraceReport = TraceReport()
    queue: QueueReport = QueueReport()  # queued items count in none of the above
    spendings: list[Spending] = []  # the last few, in a fleet with a `store`
    splits: list[VersionTraffic] = []  # each side's; its `version` is the model that served


class GatewayStatus(Struct, frozen=True):
    url: str
    state: State
    pid: int | None = None
    started_at: float | None = None  # Unix time
    error: str | None = None
    report: GatewayReport | None = None
    reported_at: float | None = None  # Unix time; traffic after it is not known yet


class ClusterProcess(Struct, frozen=True):
    """A part of Mooncake Store that a node runs."""

    id: str  # "cache-master" or "cache-storage", as in journals and the names of logs
    state: State
    pid: int | None = None
    error: str | None = None


class HostTrend(Struct, frozen=True):
    """A sample every `TREND_STEP_S`, oldest first."""

    cpu_percent: list[int | None] = []
    ram_percent: list[int | None] = []
    gpu_percent: list[int | None] = []  # the mean of its GPUs' utilisation


class HostStatus(Struct, frozen=True):
    hostname: str  # nodes of a local fleet share one
    cores: int
    cpu_percent: float | None  # of all cores
    memory_used_bytes: int
    memory_total_bytes: int
    gpus: list[GpuStatus] = []
    no_gpu_reason: str | None = None
    simulated: bool = False
    xid_gap: str | None = None  # which Xids its agent would miss, and why
    trend: HostTrend = HostTrend()


class NodeStatus(Struct, frozen=True):
    """A snapshot. On the live stream, later messages have the same shape but only the list items that are new."""

    id: str
    pid: int
    at: float  # Unix time on the node
    host: HostStatus
    gateway: GatewayStatus | None
    workers: list[WorkerStatus]
    traffic: list[TrafficSample]  # oldest first
    events: list[Event]  # oldest first
    cordoned: bool = False
    removed_workers: list[str] = []  # only on the live stream
    spare_devices: list[str] = []  # GPUs that no worker has, as "cuda:N"
    store: StoreStatus = StoreStatus()
    releases: list[Release] = []
    sources: dict[str, str] = {}  # of each model, in this node's fleet file
    epoch: int = 0  # the highest that it has seen
    lead: LeadStatus | None = None
    cluster_cache: list[ClusterProcess] = []
    incidents: list[Incident] = []  # those that it keeps: the open ones, and the last few
    recorder: RecorderStatus = RecorderStatus()
    queue: QueueStatus | None = None  # on the lead
    protocol: int = AGENT_PROTOCOL
    zone: str = ""
    leadership: Leadership | None = None  # in a fleet with a `store`
    fleet_file: FileStamp | None = None  # that its agent runs; a simulated node has none of its own
    splits: list[Split] = []
    sqlite_lead: str = ""  # the lead when this node last ran with no `store`
    watching_since: float | None = None  # under `watch_only`: the Unix time from which servers' `traffic` is known
