"""The machines under a fleet."""

import math
from dataclasses import dataclass

from stoker_fleet.state import HostStatus
from stoker_fleet.view import FleetView, NodeView


@dataclass(frozen=True)
class Host:
    status: HostStatus
    stale_for_s: float | None  # None while live


def list_hosts(view: FleetView) -> list[Host]:
    """Each hostname once, as its first live node reports it, or else the node heard last."""
    hosts: dict[str, Host] = {}
    for node in view.nodes:
        if node.status:
            host = Host(node.status.host, _stale_for_s(node))
            known = hosts.setdefault(host.status.hostname, host)
            if _staleness(host) < _staleness(known):
                hosts[host.status.hostname] = host
    return list(hosts.values())


def _stale_for_s(node: NodeView) -> float | None:
    return (node.age_s or 0.0) if node.stale else None


def _staleness(host: Host) -> float:
    return -math.inf if host.stale_for_s is None else host.stale_for_s
