"""Whether the entries of a fleet file go together. Whatever is wrong raises `ValueError`."""

import math
import re
from collections import Counter

import msgspec

from stoker_core.launch import gpu_numbers
from stoker_core.mooncake import LENDING_UNIT_BYTES
from stoker_core.network import is_loopback
from stoker_core.speculation.settings import NGRAM
from stoker_fleet import config
from stoker_fleet.config import FLEET_FILE_VERSION, FleetConfig, NodeEntry
from stoker_fleet.fleet_file import external_entries
from stoker_fleet.fleet_file.exposure import check_exposure
from stoker_fleet.fleet_file.store_url import check_store
from stoker_fleet.fleet_file.webhook_urls import (
    check_queue,
    check_webhook,
    webhook_name,
)
from stoker_fleet.fleet_file.zones import with_checked_places
from stoker_fleet.split import check_splits

_IMAGE_HOST = re.compile(r"(?:(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9A-Fa-f:.]+\])(?::([1-9]\d{0,4}))?", re.ASCII)
_RESERVED_IDS = (config.GATEWAY_ID, config.AGENT_ID, config.CACHE_MASTER_ID, config.CACHE_STORAGE_ID)


def check_version(version: object) -> None:
    if version is None:
        raise ValueError(f"`version = {FLEET_FILE_VERSION}` is missing from the top")
    newest = config.NEWEST_FLEET_FILE_VERSION
    if str(version) not in map(str, range(1, newest + 1)):
        raise ValueError(f"its version is {version!r}, and this Stoker reads versions 1 to {newest}")


def check_as_typed(fleet: FleetConfig) -> None:
    """Before paths are made absolute, which would disguise a secret that was typed in place of its file."""
    _check_paging(fleet)
    check_queue(fleet.queue)
    check_store(fleet.store, fleet.store_password_file)


def checked(fleet: FleetConfig) -> FleetConfig:
    """Of one that is complete. Zones, tenants and hand-offs come back in their one spelling."""
    _check_references(fleet)
    splits = {model.name: model.split.to for model in fleet.models if model.split}
    check_splits(splits, [model.name for model in fleet.models])
    fleet = external_entries.with_checked_servers(with_checked_places(fleet))
    _check_prices(fleet)
    _check_layouts(fleet)
    _check_speculation(fleet)
    _check_cluster_cache(fleet)
    check_exposure(fleet)
    return fleet


def _check_references(fleet: FleetConfig) -> None:
    workers = [worker for node in fleet.nodes for worker in node.workers]
    names = [model.name for model in fleet.models]
    check_unique("model name", names + [alias for model in fleet.models for alias in model.aliases])
    check_unique("id", [node.id for node in fleet.nodes] + [worker.id for worker in workers])
    check_unique("node url", [node.url for node in fleet.nodes])
    if fleet.lead not in (node.id for node in fleet.nodes):
        raise ValueError(f"the lead {fleet.lead!r} is not among the nodes")
    for key, target_ms in msgspec.structs.asdict(fleet.targets).items():
        if target_ms is not None and not 0 < target_ms < math.inf:
            raise ValueError(f"targets.{key} must be above 0")
    for worker in workers:
        if worker.id in _RESERVED_IDS:
            raise ValueError(f"the worker id {worker.id!r} is reserved")
        if worker.model not in names:
            raise ValueError(f"worker {worker.id}: its model {worker.model!r} is not among {names}")
        if worker.kv_device == 0:
            raise ValueError(f"worker {worker.id}: kv_device cannot be 0; only the lower tiers can be turned off")
        if worker.block_size & (worker.block_size - 1):
            raise ValueError(f"worker {worker.id}: block_size must be a power of two")
    for node in fleet.nodes:
        if node.id in (config.CACHE_MASTER_ID, config.CACHE_STORAGE_ID):
            raise ValueError(f"the node id {node.id!r} is reserved")
        check_unique(f"folder in {node.id}'s kv_disk_dirs", list(node.kv_disk_dirs))
        if config.host_and_port(node.url)[0] in config.WILDCARD_HOSTS:
            raise ValueError(f"node {node.id}: its url must be an address that others can reach, not a wildcard")
        if fleet.simulation and not is_loopback(config.host_and_port(node.url)[0]):
            raise ValueError(f"node {node.id}: a simulated fleet runs in one process, so its url must be on loopback")
        if node.gateway:
            _check_gateway(node.id, node.gateway)


def _check_gateway(node_id: str, gateway: config.GatewayEntry) -> None:
    if not (gateway.api_keys_file or gateway.require_key or is_loopback(config.host_and_port(gateway.url)[0])):
        needs = "api_keys_file, or require_key = true for the keys of `stoker keys`"
        raise ValueError(f"node {node_id}: a gateway that listens beyond loopback needs {needs}")
    for host in gateway.image_hosts:
        if not (match := _IMAGE_HOST.fullmatch(host)) or int(match[1] or 0) > 65_535:
            forms = "HOST, *.DOMAIN or [IPV6], in ASCII, with or without :PORT, and with no scheme or path"
            raise ValueError(f"node {node_id}: each of image_hosts is {forms}; {host!r} is not")


def _check_prices(fleet: FleetConfig) -> None:
    for model in fleet.models:
        if model.price and (model.price.cached_input or 0) > model.price.input:
            raise ValueError(f"model {model.name}: price.cached_input is above price.input; it is a price, not a share")


def _check_speculation(fleet: FleetConfig) -> None:
    for model in fleet.models:
        has_weights = model.speculate not in (None, NGRAM)
        if model.speculate is None and model.speculate_tokens is not None:
            raise ValueError(f"model {model.name}: speculate_tokens needs speculate: ngram, or a draft's source")
        if has_weights and fleet.simulation:
            raise ValueError(f"model {model.name}: drafts are not simulated, so speculate can only be ngram")
        for worker in (worker for node in fleet.nodes for worker in node.workers if worker.model == model.name):
            if model.speculate and worker.overlap:
                raise ValueError(f"worker {worker.id}: overlap = true does not go with speculate, which its model has")


def _check_layouts(fleet: FleetConfig) -> None:
    for node in fleet.nodes:
        for worker in node.workers:
            if not worker.is_external and (problem := _layout_problem(fleet, node, worker)):
                raise ValueError(f"worker {worker.id}: {problem}")


def _layout_problem(fleet: FleetConfig, node: NodeEntry, worker: config.WorkerEntry) -> str | None:
    layout, gpus = worker.layout, gpu_numbers(worker.device)
    others = {other.id: other for other in fleet.nodes if other is not node}
    if fleet.simulation and layout.ranks > 1:
        return "tp, pp and ep are not simulated"
    if worker.overlap and layout.ranks > 1:
        return f"overlap = true is only for a worker with one rank, and {layout} has {layout.ranks}"
    if len(set(worker.spans) & others.keys()) < len(worker.spans):
        return f"spans must name other nodes, each once; there are: {', '.join(others) or 'none'}"
    if layout.ranks % (1 + len(worker.spans)):
        return f"the ranks of {layout} cannot be divided evenly among {1 + len(worker.spans)} nodes"
    if len({config.host_of(each) == "localhost" for each in (node, *map(others.__getitem__, worker.spans))}) > 1:
        return "some of its nodes are on loopback, where the others cannot reach them"
    if len(gpus) > 1 == worker.local_ranks:
        return "device must name one GPU, since it has one rank on a node; to use more, set tp or pp"
    beside = (other for each in fleet.nodes if config.host_of(each) == config.host_of(node) for other in each.workers)
    for other in beside if gpus and not fleet.simulation else ():
        if other.device != worker.device and set(gpus) & set(gpu_numbers(other.device)):
            return f"it shares some of its GPUs with {other.id}; workers that share must have the same device"
    if gpus and not len(gpus) == len(set(gpus)) == worker.local_ranks:
        return f"device must name {worker.local_ranks} different GPUs, one for each of its ranks on a node"
    return layout.problem


def _check_paging(fleet: FleetConfig) -> None:
    for number, entry in enumerate(fleet.webhooks, 1):
        try:
            check_webhook(entry)
        except ValueError as error:
            raise ValueError(f"{webhook_name(number, entry)}: {error}") from None
    if fleet.history.max_size is not None and fleet.history.max_size < config.MIN_HISTORY_BYTES:
        raise ValueError(f"history.max_size must be at least {config.MIN_HISTORY_BYTES // 2**20}MiB")


def _check_cluster_cache(fleet: FleetConfig) -> None:
    if (cluster := fleet.cluster_cache) is None:
        return
    if fleet.simulation:
        raise ValueError("a simulated fleet cannot have [cluster_cache]: Mooncake Store is not simulated")
    if cluster.master_node not in ("", *(node.id for node in fleet.nodes)):
        raise ValueError(f"cluster_cache.master_node {cluster.master_node!r} is not among the nodes")
    if 0 < (cluster.memory or 0) < LENDING_UNIT_BYTES:
        raise ValueError(f"cluster_cache.memory must be at least {LENDING_UNIT_BYTES // 2**20}MiB")
    if cluster.ssd and not cluster.memory:
        raise ValueError("cluster_cache.ssd needs cluster_cache.memory: blocks reach the SSD through it")
    hosts = set(map(config.host_of, fleet.nodes))
    if len(hosts) > 1 and is_loopback(config.host_and_port(f"http://{cluster.master}")[0]):
        raise ValueError(f"cluster_cache.master is {cluster.master}, on loopback, where other hosts cannot reach it")


def check_unique(what: str, values: list[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"the {what} {value!r} is used {count} times")
