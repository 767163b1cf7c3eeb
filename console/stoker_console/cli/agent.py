"""`stoker agent`."""

import asyncio
import socket
from typing import Annotated

import typer

from stoker_agent.agent import run_agent
from stoker_console.cli.common import FleetOption, fleet_of
from stoker_core.launch import configure_logging
from stoker_fleet.config import FleetConfig, NodeEntry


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
    config = fleet_of(context, fleet)
    entry = _find_node(config, node)
    configure_logging()
    asyncio.run(run_agent(config, entry, stop_with_stdin=stop_with_stdin))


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
