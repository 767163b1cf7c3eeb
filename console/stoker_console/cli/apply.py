"""`stoker apply` and `stoker upgrade`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    fleet_file_of,
    fleet_of,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_fleet.client.agents import operator_name
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.client.renewal_client import FleetPlan, Renewer
from stoker_fleet.config import FleetConfig
from stoker_fleet.fleet_file.files import FleetFileError, parse_fleet, read_fleet_text
from stoker_fleet.renewal import DEFAULT_DRAIN_S, DEFAULT_SETTLE_S, MAX_TEXT_BYTES, NodePlan, Renewal

DrainOption = Annotated[
    float, typer.Option("--drain-timeout", min=0, max=3600, metavar="SECONDS", help="For requests to end or move.")
]
SettleOption = Annotated[
    float, typer.Option("--settle", min=0, max=3600, metavar="SECONDS", help="For a load balancer to notice.")
]
ForceOption = Annotated[bool, typer.Option("--force", help="Go on after the drain's time, and cut what is left.")]


@with_manner(always_waits=True)
def apply(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="The new fleet file. Default: the usual one.")] = None,
    fleet: FleetOption = None,
    drain_s: DrainOption = DEFAULT_DRAIN_S,
    settle_s: SettleOption = DEFAULT_SETTLE_S,
    force: ForceOption = False,
    *,
    manner: Manner,
) -> None:
    """Show how the fleet differs from its file, and bring it into line, one node at a time."""
    if file and (fleet or context.obj.fleet):
        raise typer.BadParameter("give it or --fleet, not both", param_hint="FILE")
    path = expand_home(file) if file else fleet_file_of(context, fleet)
    text = read_fleet_text(path)
    config = parse_fleet(text, path)
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise FleetFileError(f"{path} is over {MAX_TEXT_BYTES // 1024} KiB, the most that can be applied")
    _run(config, Renewal(text, False, drain_s, settle_s, force, operator_name()), manner)


@with_manner(always_waits=True)
def upgrade(
    context: typer.Context,
    fleet: FleetOption = None,
    keep_workers: Annotated[bool, typer.Option("--keep-workers", help="Only agents and gateways.")] = False,
    drain_s: DrainOption = DEFAULT_DRAIN_S,
    settle_s: SettleOption = DEFAULT_SETTLE_S,
    force: ForceOption = False,
    *,
    manner: Manner,
) -> None:
    """Restart each node on the Stoker that is installed there, one at a time."""
    renewal = Renewal(None, keep_workers, drain_s, settle_s, force, operator_name())
    _run(fleet_of(context, fleet), renewal, manner)


def _run(config: FleetConfig, renewal: Renewal, manner: Manner) -> None:
    if config.simulation:
        raise StokerError("a simulated fleet's nodes all run in one process: stop it, and start it again")
    plan = asyncio.run(_plan(config, renewal))
    manner.say(*_preview(config.name, plan))
    if plan.steps and manner.goes_ahead():
        asyncio.run(_carry_out(config, renewal, plan, manner))
    is_partial = plan.absent and not manner.dry_run
    if manner.as_json or (plan.steps and not is_partial):
        parts = {"steps": plan.steps, "unreachable": plan.absent, "gone": plan.gone, "warnings": plan.warnings}
        manner.conclude({"changes": plan.changes, **parts})
    if is_partial:
        raise StokerError(f"{', '.join(plan.absent)} could not be reached: run this again when they can")


async def _plan(config: FleetConfig, renewal: Renewal) -> FleetPlan:
    async with connect(config) as client:
        return await Renewer(client, renewal).plan()


async def _carry_out(config: FleetConfig, renewal: Renewal, shown: FleetPlan, manner: Manner) -> None:
    async with connect(config) as client:
        renewer = Renewer(client, renewal)
        if (await renewer.plan()).steps != shown.steps:
            raise StokerError("nothing was changed: the fleet has changed since that was shown, so run it again")
        await renewer.carry_out(shown, manner.say)


def _preview(name: str, plan: FleetPlan) -> list[str]:
    lines = [
        *plan.changes,
        *(f"{step.node}: {_effects(step)}" for step in plan.steps),
        *(f"{node}: does not answer, and is forgotten; if it still runs, stop it there" for node in plan.gone),
        *(f"Warning: {warning}" for warning in (*plan.absent.values(), *plan.warnings)),
    ]
    heading = f"Change {name}, in this order" if plan.steps else f"Every node of {name} that answers runs this file."
    return [heading, *(f"  {line}" for line in lines)]


def _effects(step: NodePlan) -> str:
    if step.leaves:
        return "drained and stopped" + (f", with {', '.join(step.stops)}" if step.stops else "")
    verbs = {"restarts": step.restarts, "starts": step.starts, "stops": step.stops}
    effects = [f"{verb} {', '.join(workers)}" for verb, workers in verbs.items() if workers]
    effects += ["replaces or stops its gateway"] if step.ends_gateway else []
    return "; ".join(effects) or "only its agent restarts"
