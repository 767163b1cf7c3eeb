"""Whether the tiers of all the nodes on this host fit its volumes and its RAM. It reads the disk, so it may be slow."""

import os
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from stoker_agent.cluster_cache.parts import SSD_FOLDER
from stoker_agent.placement import disk_directories, node_directory, state_root
from stoker_core.errors import StokerError
from stoker_core.host import total_memory_bytes
from stoker_fleet.config import FleetConfig, NodeEntry, host_of
from stoker_fleet.sizes import about_size

_MOST_LISTED_CLAIMS = 4
_STAT_BLOCK_BYTES = 512


@dataclass(frozen=True)
class _Claim:
    owner: str
    size_bytes: int
    folder: Path | None = None


def nodes_beside(fleet: FleetConfig, node: NodeEntry) -> list[NodeEntry]:
    """Those of its host, itself included. Simulated nodes are each a host."""
    return [node] if fleet.simulation else [other for other in fleet.nodes if host_of(other) == host_of(node)]


def disk_shortage(fleet: FleetConfig, node: NodeEntry) -> str | None:
    """What a cache already occupies counts as room, so that a full one can start again."""
    if fleet.simulation:
        return None
    volumes: dict[int, list[tuple[Path, _Claim]]] = defaultdict(list)
    try:
        for claim in (claim for each in nodes_beside(fleet, node) for claim in _disk_claims(fleet, each)):
            assert claim.folder is not None
            existing = next(path for path in (claim.folder, *claim.folder.parents) if path.exists())
            if not existing.is_dir():
                return f"{claim.owner} cannot be kept in {claim.folder}: {existing} is not a folder"
            volumes[existing.stat().st_dev].append((existing, claim))
        for entries in volumes.values():
            if shortage := _volume_shortage(entries[0][0], [claim for _, claim in entries]):
                return shortage
    except OSError as error:
        return f"cannot tell how much room {error.filename} has: {error.strerror}"
    return None


def memory_shortage(fleet: FleetConfig, node: NodeEntry) -> str | None:
    """A host tier that is left to its worker takes only what is free, so it does not count."""
    if fleet.simulation:
        return None
    nodes, lent = nodes_beside(fleet, node), fleet.cluster_cache.memory if fleet.cluster_cache else None
    claims = [_Claim(f"{w.id}'s host tier", w.kv_host) for each in nodes for w in each.workers if w.kv_host]
    claims += [_Claim(f"{each.id}'s cluster memory", lent) for each in nodes if lent]
    if sum(claim.size_bytes for claim in claims) <= (total_bytes := total_memory_bytes()):
        return None
    return f"the cache would overcommit this host's RAM: {_listed(claims)}, and it has {about_size(total_bytes)}"


def shortage(fleet: FleetConfig, node: NodeEntry) -> str | None:
    return disk_shortage(fleet, node) or memory_shortage(fleet, node)


def require_room(fleet: FleetConfig, node: NodeEntry) -> None:
    if problem := shortage(fleet, node):
        raise StokerError(problem)


def _disk_claims(fleet: FleetConfig, node: NodeEntry) -> list[_Claim]:
    folders = disk_directories(fleet, node) if node.kv_disk else []
    claims = [_Claim(f"{node.id}'s disk tier", (node.kv_disk or 0) // len(folders), folder) for folder in folders]
    if fleet.cluster_cache and fleet.cluster_cache.ssd:
        folder = node_directory(state_root(fleet), node.id) / SSD_FOLDER
        claims.append(_Claim(f"{node.id}'s cluster SSD", fleet.cluster_cache.ssd, folder))
    return claims


def _volume_shortage(on_volume: Path, claims: list[_Claim]) -> str | None:
    wanted_bytes, free_bytes = sum(claim.size_bytes for claim in claims), shutil.disk_usage(on_volume).free
    if wanted_bytes <= free_bytes:
        return None
    held_bytes = sum(_occupied_bytes(claim.folder) for claim in claims if claim.folder)
    if wanted_bytes <= free_bytes + held_bytes:
        return None
    held = f", besides the {about_size(held_bytes)} that the cache holds there" if held_bytes else ""
    return (
        f"the cache would overcommit the volume of {on_volume}: {_listed(claims)}, "
        f"and {about_size(free_bytes)} is free{held}"
    )


def _occupied_bytes(folder: Path) -> int:
    total_bytes = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a running worker has evicted it
                total_bytes += Path(parent, name).lstat().st_blocks * _STAT_BLOCK_BYTES
    return total_bytes


def _listed(claims: list[_Claim]) -> str:
    parts = [f"{about_size(claim.size_bytes)} for {claim.owner}" for claim in claims[:_MOST_LISTED_CLAIMS]]
    if len(claims) == 1:
        return f"it needs {parts[0]}"
    if more := claims[_MOST_LISTED_CLAIMS:]:
        parts.append(f"{about_size(sum(claim.size_bytes for claim in more))} for {len(more)} more")
    return f"it needs {about_size(sum(claim.size_bytes for claim in claims))} in all ({', '.join(parts)})"
