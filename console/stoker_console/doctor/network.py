"""This host's RDMA ports, and the TCP ports that its nodes need."""

import resource
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stoker_console.doctor.finding import Finding, Verdict
from stoker_console.doctor.software import spans_hosts
from stoker_console.formatting import size
from stoker_core.errors import StokerError
from stoker_core.network import family_of, listen
from stoker_fleet.config import FleetConfig, NodeEntry, host_and_port, host_of
from stoker_fleet.view import FleetView

_ENOUGH_LOCKED_BYTES = 2**30


def nodes_here(fleet: FleetConfig) -> list[NodeEntry]:
    """Those at an address of this host: no other can be bound."""
    hosts = {host_of(node): host_and_port(node.url)[0] for node in fleet.nodes}
    own = set()
    for name, host in hosts.items():
        with suppress(OSError, UnicodeError), socket.socket(family_of(host)) as probe:
            probe.bind((host, 0))
            own.add(name)
    return [node for node in fleet.nodes if host_of(node) in own]


def check_rdma(sysfs: Path, fleet: FleetConfig | None, lockable_bytes: int) -> Iterator[Finding]:
    ports = {f"{path.parents[1].name}/{path.name}": path for path in sorted(sysfs.glob("class/infiniband/*/ports/*"))}
    up = {name: path for name, path in ports.items() if "ACTIVE" in (path / "state").read_text()}
    lacking = Verdict.FAILED if fleet and fleet.wire == "rdma" else Verdict.WARNING
    if not ports and not (fleet and (fleet.wire == "rdma" or (fleet.wire == "auto" and spans_hosts(fleet)))):
        yield Finding("RDMA", Verdict.SKIPPED, "no RDMA device")
    elif not ports:
        fix = 'load the NIC\'s RDMA driver, such as `sudo modprobe mlx5_ib`; or set wire = "tcp"'
        yield Finding("RDMA", lacking, "no RDMA device, so KV moves between hosts over TCP", fix)
    elif not up:
        fix = "check the cables, and on InfiniBand that a subnet manager runs"
        yield Finding("RDMA", lacking, f"no port is up, of {', '.join(ports)}", fix)
    elif lockable_bytes != resource.RLIM_INFINITY and lockable_bytes < _ENOUGH_LOCKED_BYTES:
        fix = "set LimitMEMLOCK=infinity in the agent's service, or `ulimit -l unlimited`"
        yield Finding("RDMA", lacking, f"a process may lock only {size(lockable_bytes)} of memory", fix)
    else:
        rates = (f"{name} at {(path / 'rate').read_text().strip()}" for name, path in up.items())
        yield Finding("RDMA", Verdict.OK, ", ".join(rates))


def check_ports(nodes: list[NodeEntry], view: FleetView) -> Iterator[Finding]:
    """Each must be free, or held by the fleet itself."""
    statuses = {node.id: node.status for node in view.nodes}
    ours, free, taken = 0, 0, []
    for node in nodes:
        status = statuses[node.id]
        urls = {f"{node.id}'s agent": (node.url, status is not None)}
        if node.gateway:
            urls[f"{node.id}'s gateway"] = (node.gateway.url, bool(status and status.gateway and status.gateway.pid))
        for owner, (url, running) in urls.items():
            host, port = host_and_port(url)
            try:
                if not running:
                    listen(host, port).close()
                ours, free = ours + running, free + (not running)
            except StokerError as error:
                fix = f"see who has it with `ss -ltnp 'sport = :{port}'`; stop that, or change the fleet file's url"
                taken.append(Finding("ports", Verdict.FAILED, f"for {owner}, {error}", fix))
    yield from taken or [Finding("ports", Verdict.OK, f"{ours} in use by this fleet, {free} free")]
