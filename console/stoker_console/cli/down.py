"""`stoker down`."""

import asyncio
import os
import signal
import time
from contextlib import suppress

import typer

from stoker_agent.host.processes import find_members
from stoker_agent.node import stop_leftovers
from stoker_agent.placement import node_directory, state_root
from stoker_agent.store import NodeBusyError, open_store
from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.local.layout import owner_pid
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import FleetClient, connect, read_fleet
from stoker_fleet.config import FleetConfig
from stoker_fleet.view import FleetView, NodeView

_OWNER_WAIT_S = 30.0


@with_manner()
def down(
    context: typer.Context,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Stop the fleet: its gateways, workers and node agents."""
    config = fleet_of(context, fleet)
    view, owner = asyncio.run(read_fleet(config)), owner_pid(config)
    nodes = [node for node in view.nodes if node.status or owner or _may_be_running(config, node)]
    running = _running_requests(config, view) if nodes else 0
    if nodes:
        workers = sum(len(node.workers) for node in nodes)
        cut_off = "unknown" if running is None else running
        manner.say(f"Stop {view.name}", f"  Nodes: {len(nodes)}, workers: {workers}", f"  Requests cut off: {cut_off}")
    if nodes and manner.goes_ahead():
        if owner:
            _stop_owner(config, owner, wait=not manner.no_wait)
        else:
            asyncio.run(_stop_nodes(config, nodes, wait=not manner.no_wait))
    if nodes or manner.as_json:
        manner.conclude({"nodes": [node.id for node in nodes], "running_requests": running})
    else:
        manner.say(f"{view.name} is not running.")


def _may_be_running(config: FleetConfig, node: NodeView) -> bool:
    """For a node whose agent does not answer. Only one whose state is on this host can be known to be stopped."""
    directory = node_directory(state_root(config), node.id)
    if directory.exists():
        with suppress(NodeBusyError), open_store(directory) as store:
            return any(find_members(record.mark for record in store.processes().values()).values())
    return True


def _running_requests(config: FleetConfig, view: FleetView) -> int | None:
    reports = [gateway.report for gateway in view.gateways if gateway.report]
    complete = len(reports) == sum(node.gateway is not None for node in config.nodes)
    return sum(report.active for report in reports) if complete else None


def _stop_owner(config: FleetConfig, pid: int, wait: bool) -> None:
    """`stoker up` would restart agents that were stopped behind its back, and it can also end frozen ones."""
    try:
        os.kill(pid, signal.SIGTERM)
        os.kill(pid, signal.SIGCONT)
    except ProcessLookupError:
        return
    deadline_s = time.monotonic() + _OWNER_WAIT_S
    while wait and owner_pid(config) == pid:
        if time.monotonic() > deadline_s:
            raise StokerError(f"`stoker up` (process {pid}) did not stop within {_OWNER_WAIT_S:g} s")
        time.sleep(0.05)


async def _stop_nodes(config: FleetConfig, nodes: list[NodeView], wait: bool) -> None:
    async with connect(config) as client:
        results = await asyncio.gather(*(_stop_node(client, node, wait) for node in nodes), return_exceptions=True)
    if failures := [str(result) for result in results if result]:
        raise StokerError("; ".join(failures))


async def _stop_node(client: FleetClient, node: NodeView, wait: bool) -> None:
    if node.status:
        await client.stop_node(node.id, wait)
        return
    directory = node_directory(state_root(client.config), node.id)
    if directory.exists():
        with suppress(NodeBusyError), open_store(directory) as store:
            await stop_leftovers(store)
            return
    raise StokerError(f"{node.id} was not stopped, because its agent at {node.url} cannot be reached: {node.error}")
