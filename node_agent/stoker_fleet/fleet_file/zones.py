"""The fleet file's zones and reservations."""

import re

from msgspec.structs import replace

from stoker_fleet.api_keys import checked_tenant
from stoker_fleet.config import FleetConfig, NodeEntry, WorkerEntry

_ZONE = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")


def with_checked_places(fleet: FleetConfig) -> FleetConfig:
    """Raises `ValueError`. Letter case carries no meaning, so that a slip does not split a zone."""
    nodes = tuple(map(_checked_node, fleet.nodes))
    if 0 < len(without := [node.id for node in nodes if not node.zone]) < len(nodes):
        raise ValueError(f"node {without[0]!r} has no `zone`, and others have: give all nodes one, or none")
    zones = {node.id: node.zone for node in nodes}
    for node in nodes:
        for worker in node.workers:
            if far := [other for other in worker.spans if zones.get(other, node.zone) != node.zone]:
                raise ValueError(f"worker {worker.id!r} is in zone {node.zone!r}, and spans {far[0]!r}, which is not")
    return replace(fleet, nodes=nodes)


def _checked_node(node: NodeEntry) -> NodeEntry:
    if node.zone and not _ZONE.fullmatch(node.zone.lower()):
        raise ValueError(
            f"the zone of node {node.id!r} must be 1 to 63 letters, digits, dots, dashes or underscores,"
            " from a letter or digit"
        )
    return replace(node, zone=node.zone.lower(), workers=tuple(map(_checked_worker, node.workers)))


def _checked_worker(worker: WorkerEntry) -> WorkerEntry:
    try:
        return replace(worker, reserved_for=worker.reserved_for and checked_tenant(worker.reserved_for))
    except ValueError as error:
        raise ValueError(f"`reserved_for` of worker {worker.id!r}: {error}") from None
