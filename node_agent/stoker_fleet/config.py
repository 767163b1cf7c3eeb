"""The fleet file's contents: which nodes there are, and what each should run."""

from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from stoker_core.launch import KernelChoice, KvDtype, TransportChoice, WireChoice
from stoker_core.network import http_url, is_loopback
from stoker_core.parallel.layout import MAX_RANKS, Degree, Layout
from stoker_core.protocol import HandOff, Role
from stoker_core.speculation.settings import DraftLength
from stoker_core.tls import TlsFiles
from stoker_fleet.operation import AutopilotMode
from stoker_fleet.view import Targets

FLEET_FILE_VERSION = 1  # which `stoker up` writes
NEWEST_FLEET_FILE_VERSION = 2  # refuses what the first only warns of; see `exposure`
GATEWAY_ID = "gateway"  # in journals and the names of logs, beside worker ids
AGENT_ID = "agent"
CACHE_MASTER_ID = "cache-master"
CACHE_STORAGE_ID = "cache-storage"
DEFAULT_DISK_WRITE_BYTES_PER_S = 500 * 10**6  # for a node: well below an NVMe drive's speed, to spare its endurance
MAX_PRICE = 1_000_000
MIN_HISTORY_BYTES = 4 * 2**20
SIMULATED_GPUS_PER_NODE = 8
WILDCARD_HOSTS = ("0.0.0.0", "::")
MIN_SLOWDOWN, DEFAULT_SLOWDOWN, MAX_SLOWDOWN = 0.05, 3.0, 100.0

# Ids become file names and header values.
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}\Z")]
Text = Annotated[str, Meta(min_length=1, max_length=4096)]
Money = Annotated[float, Meta(ge=0, le=MAX_PRICE)]
RoutingChoice = Literal["cache", "round_robin"]
EngineChoice = Literal["stoker", "auto", "vllm", "sglang", "llama.cpp"]  # "auto" is any but ours
SimulatedGpu = Literal["h100", "a100"]


class ByteCount(int):
    """A number, or text such as `64GiB`."""


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class PriceEntry(Entry, frozen=True):
    """For a million tokens."""

    input: Money
    output: Money
    cached_input: Money | None = None  # as `input`, unless given


class SplitEntry(Entry, frozen=True):
    to: Text  # another model's name
    percent: Annotated[float, Meta(ge=0, le=100)]  # of new requests


class ModelEntry(Entry, frozen=True, omit_defaults=True):
    source: Text
    name: str = ""  # the source, unless given
    aliases: Annotated[tuple[Text, ...], Meta(max_length=64)] = ()  # further names that clients may use
    price: PriceEntry | None = None
    speculate: Text | None = None  # "ngram", or the source of a draft model or an EAGLE-3 head
    speculate_tokens: DraftLength | None = None  # auto, unless given
    engine: EngineChoice = "stoker"
    hand_off: HandOff | None = None  # between another engine's prefill and decode workers
    split: SplitEntry | None = None

    @property
    def is_external(self) -> bool:
        return self.engine != "stoker"


class WorkerEntry(Entry, frozen=True, omit_defaults=True):
    id: Id
    role: Role = Role.MIXED
    model: str = ""  # may be left out when the fleet has one
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda:(0|[1-9][0-9]?)(, ?(0|[1-9][0-9]?))*)\Z")] = "auto"
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    kv_device: ByteCount | None = None
    kv_host: ByteCount | None = None
    kv_dtype: KvDtype | None = None
    block_size: Annotated[int, Meta(ge=4, le=256)] = 16
    step_tokens: Annotated[int, Meta(ge=8, le=65_536)] | None = None
    kernels: KernelChoice = "auto"
    graphs: bool | None = None
    overlap: bool | None = None
    tp: Degree = 1
    pp: Degree = 1
    ep: Degree = 1
    spans: Annotated[tuple[Id, ...], Meta(max_length=MAX_RANKS)] = ()  # further nodes; each gets as many ranks
    reserved_for: str = ""  # a tenant
    # The rest are for another engine's server, which has a `url` or a `command`.
    url: Text | None = None
    command: Annotated[tuple[Text, ...], Meta(max_length=1024)] = ()
    environment: Annotated[dict[str, str], Meta(max_length=256)] = {}
    api_key_file: Text | None = None
    bootstrap_port: Annotated[int, Meta(ge=1, le=65_535)] | None = None
    max_running: Annotated[int, Meta(ge=1, le=65_536)] | None = None

    @property
    def is_external(self) -> bool:
        return bool(self.url or self.command)

    @property
    def layout(self) -> Layout:
        return Layout.asked(self.tp, self.pp, self.ep)

    @property
    def local_ranks(self) -> int:
        return self.layout.ranks // (1 + len(self.spans))


class GatewayEntry(Entry, frozen=True):
    url: Text
    api_keys_file: Text | None = None
    max_wait_s: Annotated[float, Meta(ge=0, le=3600)] = 15.0
    max_waiting: Annotated[int, Meta(ge=1, le=1_000_000)] = 1024
    routing: RoutingChoice = "cache"
    image_hosts: Annotated[tuple[Text, ...], Meta(max_length=256)] = ()  # from which it may fetch images
    require_key: bool = False  # even before the fleet has one


class NodeEntry(Entry, frozen=True):
    id: Id
    url: Text
    gateway: GatewayEntry | None = None
    workers: tuple[WorkerEntry, ...] = ()
    kv_disk: ByteCount | None = None  # for all of its workers together
    kv_disk_dirs: Annotated[tuple[Text, ...], Meta(max_length=64)] = ()  # one on each volume; else the node's state
    kv_disk_write_per_s: ByteCount | None = None  # for all of its workers together; 0 is no limit
    zone: str = ""


class ClusterCacheEntry(Entry, frozen=True):
    """Mooncake Store."""

    master: Text  # HOST:PORT
    master_node: str = ""  # the node whose agent runs the master; "" if it is somebody else's
    memory: ByteCount | None = None  # that each node lends
    ssd: ByteCount | None = None  # on each node, for what that memory cannot keep


class AutopilotEntry(Entry, frozen=True, omit_defaults=True):
    mode: AutopilotMode = AutopilotMode.ADVISE
    min_prefill: Annotated[int, Meta(ge=0, le=10_000)] = 1
    min_decode: Annotated[int, Meta(ge=0, le=10_000)] = 1
    cooldown_s: Annotated[float, Meta(ge=1, le=86_400)] = 10.0
    max_added_workers: Annotated[int, Meta(ge=0, le=10_000)] | None = None  # for each model; None: any spare GPU


class WebhookEntry(Entry, frozen=True, omit_defaults=True):
    """Secrets stay out of the fleet file: Slack's URL and PagerDuty's routing key are read from files."""

    format: Literal["plain", "slack", "pagerduty"] = "plain"
    url: Text | None = None
    url_file: Text | None = None
    key_file: Text | None = None
    min_severity: Literal["warning", "critical"] = "warning"


class HistoryEntry(Entry, frozen=True, omit_defaults=True):
    keep_hours: Annotated[float, Meta(ge=1, le=24 * 90)] = 48.0
    max_size: ByteCount | None = None  # of each agent's recording


class QueueEntry(Entry, frozen=True, omit_defaults=True):
    keep_hours: Annotated[float, Meta(ge=0.001, le=24 * 90)] = 72.0  # of a finished batch
    max_size: ByteCount | None = None  # of all batches, with their results
    webhook_url: Text | None = None  # for each batch's events
    webhook_key_file: Text | None = None  # signs them


class SimulationEntry(Entry, frozen=True):
    gpus: Annotated[tuple[SimulatedGpu, ...], Meta(min_length=1)] = ("h100",)  # the nodes take these in turn
    slowdown: Annotated[float, Meta(ge=MIN_SLOWDOWN, le=MAX_SLOWDOWN)] = DEFAULT_SLOWDOWN  # on every simulated time


class FleetConfig(Entry, frozen=True, kw_only=True):
    """Once loaded, paths are absolute and every default that depends on another entry is filled in."""

    version: int
    name: Text = "fleet"
    token_file: Text = "token"
    tls: TlsFiles | None = None
    trusted_networks: Annotated[tuple[Text, ...], Meta(max_length=256)] = ()  # for the ports that TLS does not cover
    state_dir: Text | None = None
    transport: TransportChoice = "auto"
    wire: WireChoice = "auto"
    cluster_cache: ClusterCacheEntry | None = None
    targets: Targets = Targets()
    lead: str = ""  # a node's id; the first, unless given
    store: Text | None = None  # a PostgreSQL URL; without it, the lead keeps SQLite files
    store_password_file: Text | None = None
    autopilot: AutopilotEntry = AutopilotEntry()
    webhooks: Annotated[tuple[WebhookEntry, ...], Meta(max_length=8)] = ()
    history: HistoryEntry = HistoryEntry()
    queue: QueueEntry = QueueEntry()
    gpu_hour_price: Money | None = None
    weights_per_s: ByteCount | None = None  # that a node sends to other nodes, and takes from them; 0 is no limit
    watch_only: bool = False  # `stoker watch` sets it: external workers are read, and never changed or sent a request
    simulation: SimulationEntry | None = None  # with it, every node and worker is simulated
    models: tuple[ModelEntry, ...]
    nodes: Annotated[tuple[NodeEntry, ...], Meta(min_length=1)]

    def source_of(self, model_name: str) -> str:
        return next(model.source for model in self.models if model.name == model_name)


def host_of(node: NodeEntry) -> str:
    """The same for nodes that share a machine, as far as their URLs tell."""
    host = host_and_port(node.url)[0]
    return "localhost" if is_loopback(host) else host


def canonical_address(address: str) -> str:
    """Raises `ValueError` unless it is `HOST:PORT`, with a host that can be connected to."""
    try:
        host, port = host_and_port(f"http://{address}")
    except ValueError:
        raise ValueError(f"{address!r} is not of the form HOST:PORT") from None
    if host in WILDCARD_HOSTS:
        raise ValueError(f"{address!r} must be an address that others can reach, not a wildcard")
    return http_url(host, port).removeprefix("http://")


def host_and_port(url: str) -> tuple[str, int]:
    """Raises `ValueError` unless the URL is `http://HOST:PORT` or `https://HOST:PORT`, and nothing more."""
    try:
        parts = urlsplit(url)
        extras = parts.path.strip("/") or parts.query or parts.fragment or parts.username
        if parts.scheme in ("http", "https") and parts.hostname and parts.port and not extras and len(url.split()) == 1:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"{url!r} is not of the form http://HOST:PORT")
