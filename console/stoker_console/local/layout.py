"""A local fleet's files and ports."""

import asyncio
import fcntl
import os
import secrets
import shlex
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from stoker_agent.lead.ledger import abandon_operations
from stoker_agent.node import stop_leftovers
from stoker_agent.placement import node_directories
from stoker_agent.recorder.fleet_changes import forget_addresses
from stoker_agent.store import open_store
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_core.launch import KernelChoice, KvDtype, TransportChoice, WireChoice
from stoker_core.network import http_url, listen
from stoker_core.parallel.layout import Layout
from stoker_core.protocol import Role
from stoker_core.speculation.settings import DraftLength
from stoker_fleet.config import (
    FLEET_FILE_VERSION,
    SIMULATED_GPUS_PER_NODE,
    AutopilotEntry,
    ByteCount,
    ClusterCacheEntry,
    FleetConfig,
    GatewayEntry,
    ModelEntry,
    NodeEntry,
    PriceEntry,
    RoutingChoice,
    SimulationEntry,
    WebhookEntry,
    WorkerEntry,
)
from stoker_fleet.fleet_file.files import FILE_NAME, load_fleet, save_fleet
from stoker_fleet.operation import AutopilotMode
from stoker_fleet.view import Targets

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PORT = 8000
_HOST = "127.0.0.1"
TOKEN_FILE = "local.token"
_LOCK_FILE = "up.lock"


@dataclass(frozen=True)
class CacheOptions:
    device: ByteCount | None = None  # of each worker
    host: ByteCount | None = None
    disk: ByteCount | None = None  # of each node
    disk_write_per_s: ByteCount | None = None
    cluster_memory: ByteCount | None = None
    cluster_ssd: ByteCount | None = None
    cluster_master: str | None = None  # somebody else's

    @property
    def uses_cluster(self) -> bool:
        return bool(self.cluster_memory or self.cluster_master)


@dataclass(frozen=True)
class LocalOptions:
    source: str
    name: str
    roles: list[Role]
    cache: CacheOptions
    step_tokens: int | None
    port: int | None
    max_wait_s: float | None
    state_dir: Path
    targets: Targets
    transport: TransportChoice = "auto"
    wire: WireChoice = "auto"
    routing: RoutingChoice = "cache"
    autopilot: AutopilotMode = AutopilotMode.ADVISE
    simulation: SimulationEntry | None = None
    device: str = "auto"
    threads: int | None = None
    webhook_url: str | None = None
    layout: Layout = Layout()  # noqa: RUF009 (it is frozen)
    kv_dtype: KvDtype | None = None
    kernels: KernelChoice = "auto"
    image_hosts: tuple[str, ...] = ()
    price: PriceEntry | None = None
    gpu_hour_price: float | None = None
    speculate: str | None = None
    speculate_tokens: DraftLength | None = None


@dataclass(frozen=True)
class LocalFleet:
    file: Path
    config: FleetConfig

    @property
    def gateway_url(self) -> str:
        """Empty if it has none."""
        return next((node.gateway.url for node in self.config.nodes if node.gateway), "")


@contextmanager
def claim_local_fleet(options: LocalOptions) -> Iterator[LocalFleet]:
    def describe(stack: ExitStack) -> FleetConfig:
        gateway_url = http_url(_HOST, _reserve_gateway_port(stack, options.port))
        agent_urls = [reserve_url(stack, 0) for _ in _workers_by_node(options)]
        return _describe(options, gateway_url, agent_urls, _cluster_cache(stack, options.cache))

    with claim_state_dir(options.state_dir, "up", describe) as fleet:
        yield fleet


@contextmanager
def claim_state_dir(
    directory: Path, command: str, describe: Callable[[ExitStack], FleetConfig]
) -> Iterator[LocalFleet]:
    """Take the directory for `stoker COMMAND`, and write the fleet file. `describe` reserves its ports on the stack."""
    file = directory / FILE_NAME
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            lock = stack.enter_context((directory / _LOCK_FILE).open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock.truncate(0)
            print(os.getpid(), file=lock, flush=True)
            _refuse_foreign_file(file, command)
            _stop_earlier_fleet(directory)
            described = describe(stack)
            _write_token(directory / TOKEN_FILE)
            save_fleet(described, file, file_comment(command))
        except BlockingIOError:
            down = "stoker down" if command == "up" else shlex.join(["stoker", "down", "--fleet", str(file)])
            message = f"a fleet is already running from {directory}; use `{down}`, or another --state-dir"
            raise StokerError(message) from None
        except OSError as error:
            raise StokerError(f"cannot use the state directory {directory}: {error.strerror}") from error
        yield LocalFleet(file, load_fleet(file))


def file_comment(command: str) -> str:
    return f"Written by `stoker {command}`, which replaces it at each start."


def reserve_url(stack: ExitStack, port: int) -> str:
    return http_url(_HOST, _reserve_port(stack, port))


def owner_pid(fleet: FleetConfig) -> int | None:
    """The `stoker up` or `stoker watch` that runs this fleet, if one does."""
    token_file = Path(fleet.token_file)
    if token_file.name != TOKEN_FILE:
        return None
    with suppress(OSError, ValueError), token_file.with_name(_LOCK_FILE).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(lock.read())
    return None


def _stop_earlier_fleet(directory: Path) -> None:
    """Whatever outlived both its agent and `stoker up` still holds ports and memory."""
    for node in node_directories(directory):
        with open_store(node) as store:
            asyncio.run(stop_leftovers(store))
            store.forget_changes()  # the flags say what runs
            forget_addresses(store)
            abandon_operations(node, time.time())


def _refuse_foreign_file(file: Path, command: str) -> None:
    if file.exists() and file_comment(command).encode() not in file.read_bytes().partition(b"\n")[0]:
        problem = f"{file} was not written by `stoker {command}`, which would replace it"
        raise StokerError(f"{problem}; choose another --state-dir")


def _reserve_gateway_port(stack: ExitStack, port: int | None) -> int:
    if port is not None:
        return _reserve_port(stack, port)
    try:
        return _reserve_port(stack, DEFAULT_PORT)
    except StokerError:
        return _reserve_port(stack, 0)


def _reserve_port(stack: ExitStack, port: int) -> int:
    """On Linux, a socket that is bound but not listening keeps a port from other uses, yet lets its owner listen."""
    with listen(_HOST, port) as probe:
        port = int(probe.getsockname()[1])
    if sys.platform == "linux":
        placeholder = stack.enter_context(socket.socket())
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind((_HOST, port))
    return port


def _cluster_cache(stack: ExitStack, cache: CacheOptions) -> ClusterCacheEntry | None:
    if not cache.uses_cluster:
        return None
    master = cache.cluster_master or f"{_HOST}:{_reserve_port(stack, 0)}"
    return ClusterCacheEntry(master, "" if cache.cluster_master else "node-0", cache.cluster_memory, cache.cluster_ssd)


def _write_token(path: Path) -> None:
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_urlsafe(32) + "\n")


def _workers_by_node(options: LocalOptions) -> list[tuple[WorkerEntry, ...]]:
    cache, layout = options.cache, options.layout
    alike = WorkerEntry("", kv_device=cache.device, kv_host=cache.host, kv_dtype=options.kv_dtype)
    alike = replace(alike, kernels=options.kernels, step_tokens=options.step_tokens)
    alike = replace(alike, device=options.device, threads=options.threads)
    alike = replace(alike, tp=layout.tp, pp=layout.pp, ep=layout.ep)
    workers = [replace(alike, id=f"worker-{index}", role=role) for index, role in enumerate(options.roles)]
    if options.simulation is None:
        return [(worker,) for worker in workers]
    size = SIMULATED_GPUS_PER_NODE
    placed = [replace(worker, device=f"cuda:{index % size}") for index, worker in enumerate(workers)]
    return [tuple(placed[first : first + size]) for first in range(0, len(placed), size)]


def _describe(
    options: LocalOptions, gateway_url: str, agent_urls: list[str], cluster: ClusterCacheEntry | None
) -> FleetConfig:
    source = expand_home(options.source)
    is_path = options.simulation is None and (source.exists() or options.source.startswith("."))
    model = ModelEntry(str(source.absolute()) if is_path else options.source, options.name, price=options.price)
    gateway = GatewayEntry(gateway_url, routing=options.routing, image_hosts=options.image_hosts)
    if options.max_wait_s is not None:
        gateway = replace(gateway, max_wait_s=options.max_wait_s)
    disk, write_per_s = options.cache.disk, options.cache.disk_write_per_s
    nodes = tuple(
        NodeEntry(f"node-{index}", url, gateway if index == 0 else None, workers, disk, (), write_per_s)
        for index, (workers, url) in enumerate(zip(_workers_by_node(options), agent_urls, strict=True))
    )
    return FleetConfig(
        version=FLEET_FILE_VERSION,
        name="simulated" if options.simulation else "local",
        token_file=TOKEN_FILE,
        state_dir=".",
        transport=options.transport,
        wire=options.wire,
        cluster_cache=cluster,
        targets=options.targets,
        autopilot=AutopilotEntry(options.autopilot),
        webhooks=(WebhookEntry(url=options.webhook_url),) if options.webhook_url else (),
        simulation=options.simulation,
        models=(replace(model, speculate=options.speculate, speculate_tokens=options.speculate_tokens),),
        gpu_hour_price=options.gpu_hour_price,
        nodes=nodes,
    )
