"""Turns the fleet file's entries for one node into what its processes are started with."""

from collections.abc import Callable, Iterable
from itertools import accumulate, count
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from stoker_core.cache_report import TierBudget, TierName
from stoker_core.external import AdapterSpec
from stoker_core.host import even_share
from stoker_core.launch import Span, WorkerSpec, gpu_numbers
from stoker_core.protocol import Engine
from stoker_fleet.config import (
    DEFAULT_DISK_WRITE_BYTES_PER_S,
    ByteCount,
    FleetConfig,
    NodeEntry,
    WorkerEntry,
    host_and_port,
    host_of,
)
from stoker_fleet.control import GatewaySpec
from stoker_fleet.fleet_file.files import default_state_dir

GpuOrder = tuple[int, ...]  # device numbers, with those that are best connected side by side; empty for any


def state_root(fleet: FleetConfig) -> Path:
    return Path(fleet.state_dir) if fleet.state_dir else default_state_dir()


def node_directory(root: Path, node_id: str) -> Path:
    return root / "nodes" / node_id


def node_directories(root: Path) -> list[Path]:
    return sorted((root / "nodes").glob("*/"))


def disk_directories(fleet: FleetConfig, node: NodeEntry) -> list[Path]:
    """Of its disk tier. Nodes may name the same folder, so each keeps to its own inside it."""
    named = [Path(folder) / node.id for folder in node.kv_disk_dirs]
    return named or [node_directory(state_root(fleet), node.id) / "kv"]


def tier_budget(node: NodeEntry, host_bytes: int | None, workers: int) -> TierBudget:
    """For one of that many workers on the node."""
    cap, rate = int(node.kv_disk or 0), node.kv_disk_write_per_s
    rate_share = 0 if rate == 0 else max(1, (rate or DEFAULT_DISK_WRITE_BYTES_PER_S) // workers)
    return TierBudget(None if host_bytes is None else int(host_bytes), cap // workers, cap, rate_share)


def with_sizes(node: NodeEntry, size_of: Callable[[str, TierName], int | None]) -> NodeEntry:
    """With other host and disk tiers, wherever `size_of` has one for that worker or node."""

    def sized(subject: str, tier: TierName, configured: ByteCount | None) -> ByteCount | None:
        size = size_of(subject, tier)
        return configured if size is None else ByteCount(size)

    workers = tuple(replace(each, kv_host=sized(each.id, TierName.HOST, each.kv_host)) for each in node.workers)
    return replace(node, workers=workers, kv_disk=sized(node.id, TierName.DISK, node.kv_disk))


def own_workers(node: NodeEntry) -> list[WorkerEntry]:
    """Those of our engine. Only they divide a host's cores, GPUs and cache tiers."""
    return [worker for worker in node.workers if not worker.is_external]


def worker_specs(fleet: FleetConfig, node: NodeEntry, cores: int, gpu_order: GpuOrder = ()) -> list[WorkerSpec]:
    return [_spec(fleet, node, worker, cores, gpu_order) for worker in own_workers(node)]


def adapter_specs(fleet: FleetConfig, node: NodeEntry) -> list[AdapterSpec]:
    return [_adapter_spec(fleet, node, worker) for worker in node.workers if worker.is_external]


def guest_specs(fleet: FleetConfig, node: NodeEntry, cores: int, gpu_order: GpuOrder) -> list[WorkerSpec]:
    """Of other nodes' workers that have ranks on this one."""
    return [_spec(fleet, node, worker, cores, gpu_order) for worker in _guests(fleet, node)]


def has_groups(fleet: FleetConfig, node: NodeEntry) -> bool:
    """Whether it matters which of its host's GPUs are near each other."""
    return any(worker.local_ranks > 1 for _, worker in _tenants(fleet, node))


def _guests(fleet: FleetConfig, node: NodeEntry) -> list[WorkerEntry]:
    return [worker for other in fleet.nodes for worker in other.workers if node.id in worker.spans]


def _tenants(fleet: FleetConfig, node: NodeEntry) -> list[tuple[str, WorkerEntry]]:
    """Who has ranks on its host, and through which node."""
    nodes = [other for other in fleet.nodes if host_of(other) == host_of(node)]
    return [(other.id, worker) for other in nodes for worker in (*own_workers(other), *_guests(fleet, other))]


def _named_gpus(fleet: FleetConfig, node: NodeEntry) -> set[int]:
    """On its host, by workers of any engine."""
    nodes = [other for other in fleet.nodes if host_of(other) == host_of(node)]
    workers = (worker for other in nodes for worker in (*other.workers, *_guests(fleet, other)))
    return {gpu for worker in workers for gpu in gpu_numbers(worker.device)}


def _first_places(sizes: list[int], gpu_count: int) -> list[int]:
    """Each takes the first free run that is aligned to its size, so one that is appended moves no other.

    They are packed instead if the gaps would leave one without GPUs of its own.
    """
    packed, taken = [0, *accumulate(sizes)], set[int]()
    if packed[-1] > gpu_count:
        return packed
    firsts = []
    for size in sizes:
        firsts.append(next(first for first in count(0, size) if taken.isdisjoint(range(first, first + size))))
        taken.update(range(firsts[-1], firsts[-1] + size))
    return firsts if max(taken) < gpu_count else packed


def _spec(fleet: FleetConfig, node: NodeEntry, worker: WorkerEntry, cores: int, gpu_order: GpuOrder) -> WorkerSpec:
    """All ranks of a host divide its cores and devices, whichever agent runs them."""
    tenants, layout = _tenants(fleet, node), worker.layout
    neighbours = [other for _, other in tenants]
    earlier = neighbours[: tenants.index((node.id, worker))]

    def ranks(workers: Iterable[WorkerEntry]) -> int:
        return sum(other.local_ranks for other in workers)

    spare_cores = cores - sum(other.threads or 0 for other in neighbours)
    unpinned, first = (ranks(other for other in some if other.threads is None) for some in (neighbours, earlier))
    shares = (max(1, even_share(spare_cores, unpinned, first + rank)) for rank in range(worker.local_ranks))
    peers = [other.local_ranks for other in neighbours if other.device == worker.device]
    named = _named_gpus(fleet, node) if worker.device == "auto" else set()
    places = _first_places(peers, len(set(gpu_order) - named))
    urls = {other.id: other.url for other in fleet.nodes}
    return WorkerSpec(
        id=worker.id,
        model=worker.model,
        source=fleet.source_of(worker.model),
        role=worker.role,
        host=host_and_port(node.url)[0],
        transport=fleet.transport,
        wire=fleet.wire,
        device=worker.device,
        peer_index=places[sum(other.device == worker.device for other in earlier)],
        peer_count=sum(peers),
        peer_dir=str(state_root(fleet) / "memory"),
        sole_reader=ranks(other for other in neighbours if other.model == worker.model) == 1,
        threads=worker.threads or sum(shares),
        kv_device_bytes=None if worker.kv_device is None else int(worker.kv_device),
        kv_budget=tier_budget(node, worker.kv_host, max(1, len(own_workers(node)))),
        kv_disk_dirs=tuple(map(str, disk_directories(fleet, node))),
        kv_cluster_master=fleet.cluster_cache.master if fleet.cluster_cache else None,
        kv_dtype=worker.kv_dtype,
        block_size=worker.block_size,
        step_tokens=worker.step_tokens,
        kernels=worker.kernels,
        graphs=UNSET if worker.graphs is None else worker.graphs,
        overlap=UNSET if worker.overlap is None else worker.overlap,
        layout=layout if layout.ranks > 1 else UNSET,
        spans=tuple(Span(other, urls[other]) for other in worker.spans) or UNSET,
        gpu_order=gpu_order if worker.device == "auto" and list(gpu_order) != sorted(gpu_order) else UNSET,
        named_gpus=tuple(sorted(named)) or UNSET,
    )


def _adapter_spec(fleet: FleetConfig, node: NodeEntry, worker: WorkerEntry) -> AdapterSpec:
    model = next(model for model in fleet.models if model.name == worker.model)
    return AdapterSpec(
        id=worker.id,
        model=model.name,
        source=model.source,
        role=worker.role,
        host=host_and_port(node.url)[0],
        engine=None if model.engine == "auto" else Engine(model.engine),
        hand_off=model.hand_off,
        url=worker.url,
        command=worker.command,
        environment=worker.environment,
        device=worker.device,
        api_key_file=worker.api_key_file,
        bootstrap_port=worker.bootstrap_port,
        max_running=worker.max_running,
        watch_only=fleet.watch_only,
    )


def gateway_spec(fleet: FleetConfig, node: NodeEntry) -> GatewaySpec | None:
    if node.gateway is None:
        return None
    return GatewaySpec(
        node.gateway,
        [model.name for model in fleet.models],
        node.id,
        {n.id: n.url for n in fleet.nodes},
        fleet.lead,
        {alias: model.name for model in fleet.models for alias in model.aliases},
        str(node_directory(state_root(fleet), node.id)),
        simulated=fleet.simulation is not None,
        elects=True if fleet.store else UNSET,
        inter_token_ms=fleet.targets.inter_token_ms,
        external=[model.name for model in fleet.models if model.is_external] or UNSET,
    )
