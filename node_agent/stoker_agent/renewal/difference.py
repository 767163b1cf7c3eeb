"""What a new fleet file changes, and which of a node's processes that ends."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from stoker_agent.placement import GpuOrder, adapter_specs, gateway_spec, worker_specs
from stoker_agent.workers.kinds import Spec, fixed_settings
from stoker_agent.workers.record import WorkerRecord
from stoker_agent.workers.roster import entry_for, record_holds
from stoker_core.errors import StokerError
from stoker_core.host import usable_cores
from stoker_fleet.config import FleetConfig, NodeEntry
from stoker_fleet.fleet_file.files import as_plain_data
from stoker_fleet.gateway_notice import fixed_part
from stoker_fleet.renewal import NodePlan

_NAMED_BY = {"nodes": "id", "workers": "id", "models": "name"}
# Agents that disagreed on one of these could not reach each other, or would both lead.
_FLEET_WIDE = ("token_file", "tls", "state_dir", "store")

Records = Mapping[str, WorkerRecord]


def entry_of(fleet: FleetConfig, node_id: str) -> NodeEntry | None:
    return next((node for node in fleet.nodes if node.id == node_id), None)


def check_reachable(old: FleetConfig, new: FleetConfig, node_id: str) -> None:
    """Raises `StokerError` for a change that cannot be made one node at a time."""
    keys = [key for key in _FLEET_WIDE if getattr(old, key) != getattr(new, key)]
    keys += ["lead"] if old.lead != new.lead and not new.store else []  # with a store, it is only a preference
    before, after = entry_of(old, node_id), entry_of(new, node_id)
    keys += [f"the url of {node_id}"] if before and after and before.url != after.url else []
    if keys:
        remedy = "stop the agents, give each the file, and start them"
        hint = "; `lead` is the first node unless it is given" if "lead" in keys else ""
        raise StokerError(f"{' and '.join(keys)} cannot change one node at a time: {remedy}{hint}")


def plan_node(old: FleetConfig, new: FleetConfig, node_id: str, records: Records, gpu_order: GpuOrder) -> NodePlan:
    before, after = (_worker_settings(fleet, node_id, records, gpu_order) for fleet in (old, new))
    gateway = _gateway_settings(old, node_id)
    return NodePlan(
        node=node_id,
        needed=True,
        nodes={node.id: node.url for node in old.nodes},
        changes=list(_changes(as_plain_data(old), as_plain_data(new), "")),
        restarts=[worker for worker in before if worker in after and before[worker] != after[worker]],
        starts=[worker for worker in after if worker not in before],
        stops=[worker for worker in before if worker not in after],
        ends_gateway=gateway is not None and gateway != _gateway_settings(new, node_id),
        leaves=entry_of(new, node_id) is None,
    )


def _gateway_settings(fleet: FleetConfig, node_id: str) -> object:
    spec = gateway_spec(fleet, node) if (node := entry_of(fleet, node_id)) else None
    return fixed_part(spec) if spec else None


def _worker_settings(fleet: FleetConfig, node_id: str, records: Records, gpu_order: GpuOrder) -> dict[str, object]:
    """Of each worker that the node would run under that file, with those added, moved and retired by commands."""
    if (node := entry_of(fleet, node_id)) is None:
        return {}
    models = {model.name: (model.source, model.speculate) for model in fleet.models}
    entries = {worker.id: worker for worker in node.workers}
    kept = {
        worker: record
        for worker, record in records.items()
        if record_holds(fleet, record, entries[worker].model if worker in entries else "")
    }
    for worker, record in kept.items():
        if record.addition:
            model = record.current.model
            entries[worker] = replace(entry_for(fleet, node, worker, record.addition), model=model)
    node = replace(node, workers=tuple(entries.values()))
    fleet = replace(fleet, nodes=tuple(node if each.id == node_id else each for each in fleet.nodes))
    specs: list[Spec] = [*worker_specs(fleet, node, usable_cores(), gpu_order), *adapter_specs(fleet, node)]
    return {
        spec.id: (fixed_settings(spec), models[kept[spec.id].current.model if spec.id in kept else spec.model])
        for spec in specs
        if not (spec.id in kept and kept[spec.id].retired)
    }


def _changes(old: Any, new: Any, place: str) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, list) and isinstance(new, list) and (key := _NAMED_BY.get(place.rpartition(".")[2])):
        before, after = ({item[key]: item for item in items} for items in (old, new))
        yield from (f"- {place}.{name}" for name in before if name not in after)
        for name, item in after.items():
            yield from _changes(before[name], item, f"{place}.{name}") if name in before else [f"+ {place}.{name}"]
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), f"{place}.{name}".lstrip("."))
    else:
        yield f"~ {place}: {_shown(old)} -> {_shown(new)}"


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)
