"""`stoker cache`: show, resize, trim and flush."""

import asyncio
import time
from collections.abc import Callable
from typing import Annotated

import typer

from stoker_console.cli.cache_summary import print_summary, summarize
from stoker_console.cli.common import (
    FleetOption,
    JsonOption,
    fleet_of,
    parsed_by,
    print_json,
    require_an_agent,
    size_option,
    unknown_name,
)
from stoker_console.cli.default_command import DefaultCommandGroup
from stoker_console.cli.manner import Manner, detaching, with_manner
from stoker_console.inputs import parse_share
from stoker_core.cache_report import TierName
from stoker_core.errors import StokerError
from stoker_fleet.cache_change import CacheChange, CacheVerb, DeviceResize, ResizeStage
from stoker_fleet.client.fleet_client import FleetClient, connect, read_fleet
from stoker_fleet.config import ByteCount, FleetConfig
from stoker_fleet.preview import Preview
from stoker_fleet.previews.cache import nodes_touched
from stoker_fleet.state import SERVING_STATES
from stoker_fleet.view import FleetView

_POLL_S = 0.2
_BUDGET_WAIT_S = 15.0
_RESTART_WAIT_S = 900.0  # with no worker moving on a stage


Target = Annotated[str | None, typer.Argument(help="The id of a worker or a node. Default: the whole fleet.")]
TierOption = Annotated[TierName | None, typer.Option(case_sensitive=False, help="Default: device, host and disk.")]

app = typer.Typer(
    cls=DefaultCommandGroup, rich_markup_mode=None, help="Show the KV cache, or resize, trim or flush its tiers."
)


@app.command()
def show(context: typer.Context, target: Target = None, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Show the tiers, misses and hot prefixes (the default)."""
    view = asyncio.run(read_fleet(fleet_of(context, fleet)))
    _require_target(view, target)
    summary = summarize(view, target)
    if as_json:
        print_json(summary)
    else:
        print_summary(view, summary)


@app.command()
@with_manner()
def resize(
    context: typer.Context,
    tier: Annotated[TierName, typer.Option(case_sensitive=False, metavar="device|host|disk", help="Which tier.")],
    size: Annotated[ByteCount, size_option("For each worker; for disk, for each node. 0 turns host or disk off.")],
    target: Target = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Give a tier another size. Host and disk change live; the device tier takes a drained restart."""
    change = CacheChange(CacheVerb.RESIZE, target, tier, int(size))
    change_cache(fleet_of(context, fleet), change, manner)


@app.command()
@with_manner()
def trim(
    context: typer.Context,
    target: Target = None,
    tier: TierOption = None,
    keep: Annotated[
        float | None,
        typer.Option(metavar="SHARE", parser=parsed_by(parse_share), help="Such as 25% or 0.25. Default: 50%."),
    ] = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Drop each tier's coldest blocks."""
    change = CacheChange(CacheVerb.TRIM, target, tier, keep_share=keep or 0.5)
    change_cache(fleet_of(context, fleet), change, manner)


@app.command()
@with_manner()
def flush(
    context: typer.Context,
    target: Target = None,
    tier: TierOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Drop every block that no request holds. Mooncake Store is flushed only with --tier cluster."""
    change_cache(fleet_of(context, fleet), CacheChange(CacheVerb.FLUSH, target, tier), manner)


def _require_target(view: FleetView, target: str | None) -> None:
    require_an_agent(view)
    known = [*(node.id for node in view.nodes), *(worker.id for worker in view.workers)]
    if target is not None and target not in known:
        raise unknown_name("worker or node", target, [*known, *CacheVerb])


def change_cache(config: FleetConfig, change: CacheChange, manner: Manner) -> None:
    try:
        change.check()
    except StokerError as error:
        raise typer.BadParameter(str(error)) from error
    preview = asyncio.run(_preview(config, change))
    if manner.agrees_to(preview):
        with detaching("Nodes that have the change go on with it: `stoker cache` shows the tiers"):
            asyncio.run(_carry_out(config, change, None if manner.no_wait else manner.say))
    manner.conclude({"change": change, "preview": preview})


async def _preview(config: FleetConfig, change: CacheChange) -> Preview:
    async with connect(config) as client:
        _require_target(await client.refresh(), change.target)
        return await client.check_cache(change)


async def _carry_out(config: FleetConfig, change: CacheChange, on_progress: Callable[[str], None] | None) -> None:
    """With no `on_progress`, it does not wait."""
    async with connect(config) as client:
        await client.change_cache(change)
        if on_progress and change.restarts:
            await _wait_for_restarts(client, change, on_progress)
        elif on_progress and change.verb is CacheVerb.RESIZE:
            await _wait_for_budgets(client, change)


async def _wait_for_budgets(client: FleetClient, change: CacheChange) -> None:
    deadline_s = time.monotonic() + _BUDGET_WAIT_S
    while behind := _without_budget(await client.refresh(), change):
        if time.monotonic() > deadline_s:
            raise StokerError(f"the new size is recorded, and has not reached {', '.join(behind)} yet")
        await asyncio.sleep(_POLL_S)


def _without_budget(view: FleetView, change: CacheChange) -> list[str]:
    behind = []
    for node in nodes_touched(view, change):
        for worker in (each for each in node.workers if not each.external):
            if worker.report and worker.state in SERVING_STATES and change.covers(node.id, worker.id):
                budget = worker.report.kv.budget
                size_bytes = budget.host_bytes if change.tier is TierName.HOST else budget.node_disk_bytes
                behind += [worker.id] if size_bytes != change.size_bytes else []
    return behind


async def _wait_for_restarts(client: FleetClient, change: CacheChange, on_progress: Callable[[str], None]) -> None:
    seen: dict[str, DeviceResize] = {}
    for node in nodes_touched(client.view(), change):  # the order in which they take their turns
        moved_s = time.monotonic()
        while True:
            try:
                resizes = await client.device_resizes(node.id)
            except StokerError:  # its agent may be restarting, and will go on
                resizes = None
            ours = {worker: each for worker, each in (resizes or {}).items() if change.covers(node.id, worker)}
            for worker, each in ours.items():
                if each.stage is not ResizeStage.QUEUED and (worker not in seen or seen[worker].stage != each.stage):
                    on_progress(f"{worker}: {each.stage}")
                    seen[worker], moved_s = each, time.monotonic()
            if resizes is not None and not any(each.unfinished for each in ours.values()):
                break
            if time.monotonic() - moved_s > _RESTART_WAIT_S:
                raise StokerError(f"{node.id} has not got further for {_RESTART_WAIT_S:g} s; it is still at it")
            await asyncio.sleep(_POLL_S)
    for worker, each in seen.items():
        if each.stage is ResizeStage.FAILED:
            raise StokerError(f"{worker} keeps its old size, as do those after it: {each.error}")
