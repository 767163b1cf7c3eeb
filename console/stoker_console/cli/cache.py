"""`stoker cache`: show, resize, trim and flush."""

import asyncio
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stoker_console.cli.cache_summary import print_summary, summarize
from stoker_console.cli.common import (
    DryRunOption,
    FleetOption,
    JsonOption,
    NoWaitOption,
    YesOption,
    complain,
    confirm,
    fleet_of,
    print_json,
    require_an_agent,
    say,
    show_preview,
    size_option,
    unknown_name,
)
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
_INTERRUPTED = 130


class _ShowByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Options may come before the subcommand, and any other first word is a target."""
        words = [at for at, arg in enumerate(args) if not arg.startswith("-") and args[at - 1 : at] != ["--fleet"]]
        if words and args[words[0]] in self.commands:
            args = [args[words[0]], *args[: words[0]], *args[words[0] + 1 :]]
        elif args != ["--help"]:
            args = ["show", *args]
        return super().parse_args(ctx, args)


def _checked_share(typed: str) -> float:
    try:
        return parse_share(typed)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


Target = Annotated[str | None, typer.Argument(help="The id of a worker or a node. Default: the whole fleet.")]
TierOption = Annotated[TierName | None, typer.Option(case_sensitive=False, help="Default: device, host and disk.")]

app = typer.Typer(
    cls=_ShowByDefault, rich_markup_mode=None, help="Show the KV cache, or resize, trim or flush its tiers."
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
def resize(
    context: typer.Context,
    tier: Annotated[TierName, typer.Option(case_sensitive=False, metavar="device|host|disk", help="Which tier.")],
    size: Annotated[ByteCount, size_option("For each worker; for disk, for each node. 0 turns host or disk off.")],
    target: Target = None,
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Give a tier another size. Host and disk change live; the device tier takes a drained restart."""
    change = CacheChange(CacheVerb.RESIZE, target, tier, int(size))
    change_cache(fleet_of(context, fleet), change, dry_run, yes, no_wait, as_json)


@app.command()
def trim(
    context: typer.Context,
    target: Target = None,
    tier: TierOption = None,
    keep: Annotated[
        float | None, typer.Option(metavar="SHARE", parser=_checked_share, help="Such as 25% or 0.25. Default: 50%.")
    ] = None,
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Drop each tier's coldest blocks."""
    change = CacheChange(CacheVerb.TRIM, target, tier, keep_share=keep or 0.5)
    change_cache(fleet_of(context, fleet), change, dry_run, yes, no_wait, as_json)


@app.command()
def flush(
    context: typer.Context,
    target: Target = None,
    tier: TierOption = None,
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Drop every block that no request holds. Mooncake Store is flushed only with --tier cluster."""
    change_cache(fleet_of(context, fleet), CacheChange(CacheVerb.FLUSH, target, tier), dry_run, yes, no_wait, as_json)


def _require_target(view: FleetView, target: str | None) -> None:
    require_an_agent(view)
    known = [*(node.id for node in view.nodes), *(worker.id for worker in view.workers)]
    if target is not None and target not in known:
        raise unknown_name("worker or node", target, [*known, *CacheVerb])


def change_cache(
    config: FleetConfig, change: CacheChange, dry_run: bool, yes: bool, no_wait: bool, as_json: bool
) -> None:
    try:
        change.check()
    except StokerError as error:
        raise typer.BadParameter(str(error)) from error
    preview = asyncio.run(_preview(config, change))
    show_preview(preview, as_json)
    if not dry_run:
        confirm(yes)
        try:
            asyncio.run(_carry_out(config, change, None if no_wait else lambda line: say([line], as_json)))
        except KeyboardInterrupt:
            complain("detached. Nodes that have the change go on with it: `stoker cache` shows the tiers")
            raise typer.Exit(_INTERRUPTED) from None
    if as_json:
        print_json({"dry_run": dry_run, "change": change, "preview": preview})
    else:
        print("Nothing was changed." if dry_run else "Asked." if no_wait else "Done.")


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
