"""`stoker fault`."""

import asyncio
from typing import Annotated

import typer

from stoker_agent.simulation.faults import EFFECTS, FAULTS_PATH, Fault, FaultKind
from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    read_view,
    unknown_name,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_core.errors import StokerError
from stoker_fleet.client.agents import operator_name
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.view import FleetView


@with_manner()
def fault(
    context: typer.Context,
    kind: Annotated[
        FaultKind, typer.Argument(case_sensitive=False, metavar="KIND", help="--dry-run says what each does.")
    ],
    target: Annotated[str | None, typer.Argument(help="The id of a worker or a node. `clear` needs none.")] = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Break part of a simulated fleet, or mend it."""
    if target is None and kind is not FaultKind.CLEAR:
        raise typer.BadParameter(f"{kind} needs the id of a worker or a node", param_hint="TARGET")
    config = fleet_of(context, fleet)
    if config.simulation is None:
        raise StokerError(f"{config.name} is a real fleet; faults are only for one from `stoker up --simulate N`")
    view = read_view(config)
    if target is not None:
        _check_target(view, kind, target)
    manner.say(f"SIMULATED: {kind} {target or 'every node'}", f"  {EFFECTS[kind]}")
    if manner.goes_ahead():
        asyncio.run(_send(config, view, Fault(kind, target, operator_name())))
    manner.conclude({"fault": kind, "target": target}, "Done.")


def _check_target(view: FleetView, kind: FaultKind, target: str) -> None:
    known = [node.id for node in view.nodes]
    if not kind.needs_node:
        known += [worker.id for worker in view.workers]
    if target not in known:
        raise unknown_name("node" if kind.needs_node else "worker or node", target, known)


async def _send(config: FleetConfig, view: FleetView, fault: Fault) -> None:
    """Any agent takes it. One that is not about to die is the surest to answer."""
    messenger = min((node for node in view.nodes if node.status), key=lambda node: node.id == fault.target)
    async with connect(config) as client:
        await client.link(messenger.id).post(FAULTS_PATH, fault)
