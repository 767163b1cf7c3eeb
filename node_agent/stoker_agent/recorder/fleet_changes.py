"""Tells the journal how the fleet file differs from the one that this agent last started with."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from stoker_agent.store import NodeStore
from stoker_core.errors import StokerError
from stoker_fleet.config import ByteCount, FleetConfig, QueueEntry, WebhookEntry, WorkerEntry
from stoker_fleet.event import FLEET_FILE
from stoker_fleet.fleet_file.external_entries import with_secrets_hidden
from stoker_fleet.hiding import fingerprint
from stoker_fleet.history.secrecy import Scrubber
from stoker_fleet.sizes import spell_size

log = logging.getLogger(__name__)

_MOST_LINES = 20
_UNSET = "unset"
_SECRETS = ((WebhookEntry, "url"), (QueueEntry, "webhook_url"))

Settings = dict[str, str]  # by a path such as "nodes[gpu-1].workers[w-3].role"; an item of a list is itself ""


def journal_fleet_changes(fleet: FleetConfig, node_id: str, store: NodeStore, scrubber: Scrubber) -> None:
    """The lead speaks of every node; any other agent, only of its own."""
    if node_id != fleet.lead:
        fleet = replace(fleet, nodes=tuple(node for node in fleet.nodes if node.id == node_id))
    now = {path: scrubber.text(value) for path, value in _flattened(fleet, "")}
    try:
        saved = store.exchange_settings(json.dumps(now))
        before = msgspec.json.decode(saved, type=Settings) if saved else now
    except (StokerError, msgspec.DecodeError) as error:
        log.warning("changes to the fleet file are not journalled: %s", error)
        return
    if before.get("lead") != now["lead"]:
        before, now = ({p: value for p, value in each.items() if _concerns(p, node_id)} for each in (before, now))
    lines = differences(before, now)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = [f"{len(lines) - _MOST_LINES + 1} more changes"]
    for line in lines:
        store.journal(node_id, f"{FLEET_FILE}: {scrubber.text(line)}", FLEET_FILE)


def forget_addresses(store: NodeStore) -> None:
    """For a fleet that takes free ports at each start. They would head every incident's list of what changed."""
    with suppress(msgspec.DecodeError):
        saved = msgspec.json.decode(store.exchange_settings("") or "", type=Settings)
        store.exchange_settings(json.dumps({path: value for path, value in saved.items() if not _is_address(path)}))


def _is_address(path: str) -> bool:
    return path == "cluster_cache.master" or (path.startswith("nodes[") and path.endswith(".url"))


def differences(before: Settings, now: Settings) -> list[str]:
    """A key that only one side has, outside any item that came or went, belongs to another release of Stoker."""
    lines: list[str] = []
    item = None  # that came or went, so that all under it goes without saying
    for path in {**before, **now}:
        if item and path.startswith(item):
            continue
        if path in before and path in now:
            lines += [f"{path} changed from {before[path]} to {now[path]}"] if before[path] != now[path] else []
        elif path.endswith("]"):
            item = path
            lines.append(f"{path} was {'added' if path in now else 'removed'}")
    return lines


def _concerns(path: str, node_id: str) -> bool:
    return not path.startswith("nodes[") or path.startswith(f"nodes[{node_id}]")


def _flattened(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, WorkerEntry):
        value = with_secrets_hidden(value, fingerprint)
    if isinstance(value, Struct):
        if path:
            yield path, "" if path.endswith("]") else "set"
        for name, each in asdict(value).items():
            is_secret = (type(value), name) in _SECRETS and each
            yield from _flattened(fingerprint(each) if is_secret else each, f"{path}.{name}" if path else name)
    elif isinstance(value, tuple):
        if all(isinstance(each, Struct) for each in value) and not path.endswith("dirs"):
            for index, each in enumerate(value):
                yield from _flattened(each, f"{path}[{getattr(each, 'id', None) or getattr(each, 'name', index)}]")
        else:
            yield path, ", ".join(map(str, value)) or _UNSET
    elif isinstance(value, dict):
        yield from ((f"{path}[{name}]", each) for name, each in value.items())
    elif isinstance(value, ByteCount):
        yield path, spell_size(value)
    else:
        yield path, _UNSET if value in (None, "") else f"{value:g}" if isinstance(value, float) else str(value)
