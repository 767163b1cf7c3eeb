"""`stoker gateway`."""

import asyncio
import time
from typing import Annotated

import typer

from stoker_console.cli.apply import DrainOption, SettleOption
from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    unknown_name,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_core.errors import StokerError
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.client.agents import operator_name
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.renewal import DEFAULT_DRAIN_S, DEFAULT_SETTLE_S, GATEWAY_DRAIN_PATH, GatewayDrain
from stoker_fleet.state import State

app = typer.Typer(help="Take a gateway out of a load balancer, and put it back.", no_args_is_help=True)

NodeArgument = Annotated[str, typer.Argument(help="The id of the gateway's node.")]

_POLL_S = 0.2


@app.command()
@with_manner()
def drain(
    context: typer.Context,
    node: NodeArgument,
    fleet: FleetOption = None,
    drain_s: DrainOption = DEFAULT_DRAIN_S,
    settle_s: SettleOption = DEFAULT_SETTLE_S,
    *,
    manner: Manner,
) -> None:
    """Make its /health fail, and wait for its requests to end. It still serves whoever comes."""
    config = fleet_of(context, fleet)
    alone = ["  Warning: it is the fleet's only gateway."] if _gateways(config, node) == [node] else []
    manner.say(f"Drain the gateway of {node}", "  Its /health fails until `stoker gateway resume`.", *alone)
    if manner.goes_ahead():
        asyncio.run(_order(config, node, drained=True))
        if not manner.no_wait:
            time.sleep(settle_s)
            asyncio.run(_until_idle(config, node, drain_s))
    manner.conclude({"action": "drain", "node": node}, "Done.")


@app.command()
@with_manner()
def resume(
    context: typer.Context,
    node: NodeArgument,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Let its /health pass again."""
    config = fleet_of(context, fleet)
    _gateways(config, node)
    manner.say(f"Resume the gateway of {node}")
    if manner.goes_ahead():
        asyncio.run(_order(config, node, drained=False))
    manner.conclude({"action": "resume", "node": node}, "Done.")


def _gateways(config: FleetConfig, node: str) -> list[str]:
    """The nodes that have one, of which `node` must be."""
    if config.simulation:
        raise StokerError("a simulated fleet's gateway cannot be drained: its agents do not take that order")
    nodes = [each.id for each in config.nodes if each.gateway]
    if node not in nodes:
        raise unknown_name("gateway on", node, nodes)
    return nodes


async def _order(config: FleetConfig, node: str, drained: bool) -> None:
    async with connect(config) as client:
        await client.link(node).post(GATEWAY_DRAIN_PATH, GatewayDrain(drained, operator_name()))


async def _until_idle(config: FleetConfig, node: str, drain_s: float) -> None:
    deadline_s = time.monotonic() + drain_s
    async with connect(config) as client:
        while not await _is_idle(client.link(node)):
            if time.monotonic() > deadline_s:
                raise StokerError(f"the gateway of {node} is drained, but was not seen idle within {drain_s:g} s")
            await asyncio.sleep(_POLL_S)


async def _is_idle(link: AgentLink) -> bool:
    await link.refresh()
    gateway = link.status.gateway if link.status and not link.error else None
    if gateway is None or gateway.report is None:
        return gateway is not None and gateway.state is State.DOWN
    return not (gateway.report.active or gateway.report.waiting)
