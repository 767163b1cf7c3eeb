"""Finds, reads and writes fleet files."""

import codecs
import math
import os
import re
import tomllib
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import tomli_w
from msgspec.structs import replace

from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_core.launch import gpu_numbers
from stoker_core.mooncake import LENDING_UNIT_BYTES
from stoker_core.network import http_url, is_loopback
from stoker_core.speculation.settings import NGRAM
from stoker_core.tls import TlsFiles
from stoker_fleet import config
from stoker_fleet.config import FLEET_FILE_VERSION, ByteCount, FleetConfig, ModelEntry, NodeEntry, WebhookEntry
from stoker_fleet.fleet_file import external_entries
from stoker_fleet.fleet_file.errors import explain, line_of
from stoker_fleet.fleet_file.exposure import check_exposure, is_secure
from stoker_fleet.fleet_file.store_url import check_store
from stoker_fleet.fleet_file.webhook_urls import (
    PAGERDUTY_URL,
    check_queue,
    check_url,
    check_webhook,
    masked,
    webhook_name,
)
from stoker_fleet.fleet_file.zones import with_checked_places
from stoker_fleet.hiding import fingerprint
from stoker_fleet.sizes import parse_size
from stoker_fleet.speculation import names_ngram
from stoker_fleet.split import check_splits

FLEET_VARIABLE = "STOKER_FLEET"
FILE_NAME = "fleet.toml"
_MAX_FILE_BYTES = 4 * 2**20
_MIN_SECRET_LENGTH = 16
_KEYWORD_KEYS = {"role", "transport", "device", "kernels", "kv_dtype", "mode", "gpus", "wire", "routing"}
_KEYWORD_KEYS |= {"format", "min_severity", "speculate_tokens", "hand_off"}
_OWN_TIDYING = {
    "engine": external_entries.tidy_engine,
    "command": external_entries.tidy_command,
    "environment": external_entries.tidy_environment,
}
_SECRET_KEYS = {
    "store",
    "url",
    "url_file",
    "key_file",
    "webhook_url",
    "webhook_key_file",
}  # whose values may be secrets
_IMAGE_HOST = re.compile(r"(?:(?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9A-Fa-f:.]+\])(?::([1-9]\d{0,4}))?", re.ASCII)
_RESERVED_IDS = (config.GATEWAY_ID, config.AGENT_ID, config.CACHE_MASTER_ID, config.CACHE_STORAGE_ID)


class FleetFileError(StokerError):
    """The fleet file, or a file that it names, is missing or wrong."""


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "stoker"


def find_fleet_file(given: Path | None) -> Path:
    if named := given or os.environ.get(FLEET_VARIABLE):
        return expand_home(named)
    default = default_state_dir() / FILE_NAME
    if not default.exists():
        raise FleetFileError(f"no fleet at {default}: run `stoker up`, or give --fleet FILE or {FLEET_VARIABLE}")
    return default


def load_fleet(path: Path) -> FleetConfig:
    return parse_fleet(read_fleet_text(path), path)


def parse_fleet(text: str, path: Path) -> FleetConfig:
    """For a caller that needs the text too, since a pipe can be read only once."""
    try:
        raw = _tidy(tomllib.loads(text), "")
        _check_version(raw.get("version"))
        fleet = msgspec.convert(raw, FleetConfig, strict=False, dec_hook=_decode_size)
        _check_paging(fleet)
        check_queue(fleet.queue)
        check_store(fleet.store, fleet.store_password_file)
        fleet = _complete(fleet, path.absolute().parent)
        _check_references(fleet)
        splits = {model.name: model.split.to for model in fleet.models if model.split}
        check_splits(splits, [model.name for model in fleet.models])
        fleet = with_checked_places(fleet)
        fleet = external_entries.with_checked_servers(fleet)
        _check_prices(fleet)
        _check_layouts(fleet)
        _check_speculation(fleet)
        _check_cluster_cache(fleet)
        check_exposure(fleet)
    except msgspec.ValidationError as error:
        raise FleetFileError(f"{path}: {explain(error)}") from error
    except tomllib.TOMLDecodeError as error:
        raise FleetFileError(f"{path}: {error}{line_of(error, text)}") from error
    except (ValueError, RecursionError, OSError) as error:
        raise FleetFileError(f"{path}: {error}") from error
    return fleet


def as_plain_data(fleet: FleetConfig) -> Any:
    """For showing: a webhook's URL is cut after its host, and a server's environment is hidden."""

    def shown(node: NodeEntry) -> NodeEntry:
        workers = (external_entries.with_secrets_hidden(worker, fingerprint) for worker in node.workers)
        return replace(node, workers=tuple(workers))

    webhooks = tuple(replace(each, url=each.url and masked(each.url)) for each in fleet.webhooks)
    queue = replace(fleet.queue, webhook_url=fleet.queue.webhook_url and masked(fleet.queue.webhook_url))
    return _builtins(replace(fleet, webhooks=webhooks, queue=queue, nodes=tuple(map(shown, fleet.nodes))))


def _builtins(fleet: FleetConfig) -> Any:
    return msgspec.json.decode(msgspec.json.encode(fleet, enc_hook=int))


def save_fleet(fleet: FleetConfig, path: Path, comment: str) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(fleet_text(fleet, comment), "utf-8")
    draft.replace(path)


def fleet_text(fleet: FleetConfig, comment: str) -> str:
    return f"# {comment}\n{tomli_w.dumps(_without_none(_builtins(fleet)))}"


def read_secrets(path: str) -> list[str]:
    """One a line; blank lines and `#` comments are skipped."""
    secrets = _meant_lines(path)
    if not secrets or not all(re.fullmatch(rf"[!-~]{{{_MIN_SECRET_LENGTH},512}}", secret) for secret in secrets):
        raise FleetFileError(
            f"{path} must hold secrets of {_MIN_SECRET_LENGTH} to 512 ASCII characters without spaces, one a line"
        )
    return secrets


def read_token(fleet: FleetConfig) -> str:
    token, *others = read_secrets(fleet.token_file)
    if others:
        raise FleetFileError(f"{fleet.token_file} must hold one token, not {1 + len(others)}")
    return token


def read_webhook(entry: WebhookEntry) -> tuple[str, str | None]:
    """Its URL, and its key if it has one."""
    url = entry.url or PAGERDUTY_URL
    if entry.url_file:
        url = _read_one_line(entry.url_file, "URL")
        try:
            check_url(url)
        except ValueError as error:
            raise FleetFileError(f"{entry.url_file}: {error}") from None
    key = _read_one_line(entry.key_file, "key") if entry.key_file else None
    if key and not re.fullmatch(r"[A-Za-z0-9._~+/-]{1,4096}=*", key):
        raise FleetFileError(f"{entry.key_file} must hold the key alone, without a name, quotes or spaces")
    return url, key


def _read_one_line(path: str, what: str) -> str:
    lines = _meant_lines(path)
    if len(lines) != 1:
        raise FleetFileError(f"{path} must hold one {what} on one line, and has {len(lines)} lines")
    return lines[0]


def _meant_lines(path: str) -> list[str]:
    lines = [line.strip() for line in read_fleet_text(Path(path)).splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def read_fleet_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise FleetFileError(f"{path} is over {_MAX_FILE_BYTES // 2**20} MiB")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise FleetFileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise FleetFileError(f"{path} is not UTF-8 text: {error}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _tidy(value: Any, key: str) -> Any:
    """Letter case in keys and keywords, and spaces around values, carry no meaning."""
    if key in _OWN_TIDYING:
        return _OWN_TIDYING[key](value)
    if isinstance(value, dict):
        names = [name.strip().lower().replace("-", "_") for name in value]
        _check_unique("key", names)
        return {name: _tidy(item, name) for name, item in zip(names, value.values(), strict=True)}
    if isinstance(value, list):
        return [_tidy(item, key) for item in value]
    if isinstance(value, str):
        if any(unicodedata.category(character) == "Cc" for character in value.strip()):
            shown = "" if key in _SECRET_KEYS else f": {value!r}"
            raise ValueError(f"{key} holds a control character{shown}")
        return value.strip().lower().replace("-", "_") if key in _KEYWORD_KEYS else value.strip()
    return value


def _check_version(version: object) -> None:
    if version is None:
        raise ValueError(f"`version = {FLEET_FILE_VERSION}` is missing from the top")
    newest = config.NEWEST_FLEET_FILE_VERSION
    if str(version) not in map(str, range(1, newest + 1)):
        raise ValueError(f"its version is {version!r}, and this Stoker reads versions 1 to {newest}")


def _decode_size(_: type, value: object) -> ByteCount:
    return ByteCount(parse_size(str(value)))


def _complete(fleet: FleetConfig, folder: Path) -> FleetConfig:
    def absolute(path: str) -> str:
        return os.path.normpath(folder / expand_home(path))

    def canonical(url: str) -> str:
        return http_url(*config.host_and_port(url), is_secure(url))

    def located(source: str) -> str:
        is_path = source.startswith((".", "~")) or (folder / source).is_dir()
        is_path = is_path and fleet.simulation is None  # where a source is only a name
        return absolute(source) if is_path else source

    def complete_model(model: ModelEntry) -> ModelEntry:
        draft = model.speculate and (NGRAM if names_ngram(model.speculate) else located(model.speculate))
        is_file = model.is_external and (folder / model.source).is_file()
        source = absolute(model.source) if is_file else located(model.source)
        return replace(model, source=source, name=model.name or model.source, speculate=draft)

    def complete_node(node: NodeEntry) -> NodeEntry:
        if gateway := node.gateway:
            keys_file = gateway.api_keys_file and absolute(gateway.api_keys_file)
            gateway = replace(gateway, url=canonical(gateway.url), api_keys_file=keys_file)
        workers = tuple(
            replace(worker, model=worker.model or only_model, device=worker.device.replace(" ", ""))
            for worker in (external_entries.completed(each, absolute) for each in node.workers)
        )
        disk_dirs = tuple(map(absolute, node.kv_disk_dirs))
        return replace(node, url=canonical(node.url), gateway=gateway, workers=workers, kv_disk_dirs=disk_dirs)

    def complete_webhook(entry: WebhookEntry) -> WebhookEntry:
        url_file, key_file = (path and absolute(path) for path in (entry.url_file, entry.key_file))
        return replace(entry, url_file=url_file, key_file=key_file)

    if cluster := fleet.cluster_cache:
        try:
            cluster = replace(cluster, master=config.canonical_address(cluster.master))
        except ValueError as error:
            raise ValueError(f"cluster_cache.master: {error}") from None

    key_file = fleet.queue.webhook_key_file
    models = tuple(map(complete_model, fleet.models))
    only_model = models[0].name if len(models) == 1 else ""
    return replace(
        fleet,
        token_file=absolute(fleet.token_file),
        tls=fleet.tls and TlsFiles(*map(absolute, msgspec.structs.astuple(fleet.tls))),
        store_password_file=fleet.store_password_file and absolute(fleet.store_password_file),
        state_dir=absolute(fleet.state_dir) if fleet.state_dir else None,
        lead=fleet.lead or fleet.nodes[0].id,
        cluster_cache=cluster,
        webhooks=tuple(map(complete_webhook, fleet.webhooks)),
        queue=replace(fleet.queue, webhook_key_file=key_file and absolute(key_file)),
        models=models,
        nodes=tuple(map(complete_node, fleet.nodes)),
    )


def _check_references(fleet: FleetConfig) -> None:
    workers = [worker for node in fleet.nodes for worker in node.workers]
    names = [model.name for model in fleet.models]
    _check_unique("model name", names + [alias for model in fleet.models for alias in model.aliases])
    _check_unique("id", [node.id for node in fleet.nodes] + [worker.id for worker in workers])
    _check_unique("node url", [node.url for node in fleet.nodes])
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
        _check_unique(f"folder in {node.id}'s kv_disk_dirs", list(node.kv_disk_dirs))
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


def _check_unique(what: str, values: list[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"the {what} {value!r} is used {count} times")


def _without_none(value: Any) -> Any:
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item not in (None, {}, "")}
        return {key: item if key == "environment" else _without_none(item) for key, item in kept.items()}
    return [_without_none(item) for item in value] if isinstance(value, list) else value
