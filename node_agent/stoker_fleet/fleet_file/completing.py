"""From what was typed to what is meant: spellings, absolute paths and defaults. It raises `ValueError`."""

import os
import unicodedata
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from stoker_core.host import expand_home
from stoker_core.network import http_url
from stoker_core.speculation.settings import NGRAM
from stoker_core.tls import TlsFiles
from stoker_fleet import config
from stoker_fleet.config import FleetConfig, ModelEntry, NodeEntry, WebhookEntry
from stoker_fleet.fleet_file import external_entries
from stoker_fleet.fleet_file.checks import check_unique
from stoker_fleet.fleet_file.exposure import is_secure
from stoker_fleet.speculation import names_ngram

_KEYWORD_KEYS = {"role", "transport", "device", "kernels", "kv_dtype", "mode", "gpus", "wire", "routing"}
_KEYWORD_KEYS |= {"format", "min_severity", "speculate_tokens", "hand_off"}
_OWN_TIDYING = {
    "engine": external_entries.tidy_engine,
    "command": external_entries.tidy_command,
    "environment": external_entries.tidy_environment,
}
# Their values may be secrets, so no error repeats one.
_SECRET_KEYS = {"store", "url", "url_file", "key_file", "webhook_url", "webhook_key_file"}


def tidied(value: Any, key: str = "") -> Any:
    """Letter case in keys and keywords, and spaces around values, carry no meaning."""
    if key in _OWN_TIDYING:
        return _OWN_TIDYING[key](value)
    if isinstance(value, dict):
        names = [name.strip().lower().replace("-", "_") for name in value]
        check_unique("key", names)
        return {name: tidied(item, name) for name, item in zip(names, value.values(), strict=True)}
    if isinstance(value, list):
        return [tidied(item, key) for item in value]
    if isinstance(value, str):
        if any(unicodedata.category(character) == "Cc" for character in value.strip()):
            shown = "" if key in _SECRET_KEYS else f": {value!r}"
            raise ValueError(f"{key} holds a control character{shown}")
        return value.strip().lower().replace("-", "_") if key in _KEYWORD_KEYS else value.strip()
    return value


def completed(fleet: FleetConfig, folder: Path) -> FleetConfig:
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
