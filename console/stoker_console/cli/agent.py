"""`stoker agent`."""

import asyncio
import signal
import socket
from functools import partial
from typing import Annotated

import typer

from stoker_agent.agent import run_agent, stop_on_interrupt
from stoker_agent.renewal.duty import RenewalDuty, reap_inherited_children
from stoker_agent.renewal.own_file import OwnFile
from stoker_console.cli.common import FleetOption, fleet_file_of
from stoker_core.launch import configure_logging
from stoker_fleet.config import FleetConfig, NodeEntry, SimulationEntry
from stoker_fleet.fleet_file.files import parse_fleet


def agent(
    context: typer.Context,
    fleet: FleetOption = None,
    node: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Which node this is. Default: the only one, or the one named as this host."),
    ] = None,
    stop_with_stdin: Annotated[bool, typer.Option("--stop-with-stdin", hidden=True)] = False,
) -> None:
    """Run one node's agent. Ctrl+C stops its workers too; after SIGTERM they go on, for the next agent to adopt."""
    file = OwnFile(fleet_file_of(context, fleet))
    config = parse_fleet(file.text, file.path)
    configure_logging()
    if config.simulation is None:
        reap_inherited_children()
        entry, duties = _find_node(config, node), (partial(RenewalDuty, file),)
        asyncio.run(run_agent(config, entry, stop_with_stdin=stop_with_stdin, more_duties=duties))
    elif node is None:
        asyncio.run(_simulate(config, config.simulation, stop_with_stdin))
    else:
        raise typer.BadParameter("leave it out: a simulated fleet's nodes all run in one process", param_hint="--node")


async def _simulate(config: FleetConfig, settings: SimulationEntry, stop_with_stdin: bool) -> None:
    from stoker_agent.simulation.cluster import run_simulation  # no other command needs a worker's code

    stop = stop_on_interrupt(stop_with_stdin)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)  # its workers cannot outlive this process
    await run_simulation(config, settings, stop)


def _find_node(config: FleetConfig, node_id: str | None) -> NodeEntry:
    if node_id is None and len(config.nodes) == 1:
        return config.nodes[0]
    hostname = socket.gethostname()
    names = [node_id] if node_id else [hostname, hostname.partition(".")[0]]
    for entry in config.nodes:
        if entry.id in names:
            return entry
    known = ", ".join(entry.id for entry in config.nodes)
    raise typer.BadParameter(f"the fleet has no node {names[0]!r}; it has {known}", param_hint="--node")
