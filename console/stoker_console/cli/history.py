"""`stoker history`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from stoker_console.cli.common import FleetOption, JsonOption, complain, fleet_of, print_json
from stoker_console.cli.output import Output
from stoker_console.ui.panels.audit import printed_timeline
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.history.archive import Archive
from stoker_fleet.history.entries import is_change
from stoker_fleet.history.times import iso_time, parse_time
from stoker_fleet.timeline import TimelineEntry
from stoker_fleet.view import FleetView


def _checked_time(text: str) -> str:
    try:
        parse_time(text, time.time())
    except StokerError as error:
        raise typer.BadParameter(str(error)) from error
    return text


SinceOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", parser=_checked_time, help="From 03:05, 2h ago as 2h, or an ISO time. All are UTC."),
]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", parser=_checked_time, help="Up to then, and not now.")]
BundleOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Read a bundle, and not a fleet.")]


def history(
    context: typer.Context,
    fleet: FleetOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    actions: Annotated[bool, typer.Option("--actions", help="Only actions, and changes to the fleet file.")] = False,
    bundle: BundleOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what happened, oldest first: alerts, actions, changes to the fleet file, events and gaps."""

    async def read() -> tuple[FleetView, list[TimelineEntry]]:
        async with opened_past(context, fleet, bundle) as (past, view, now):
            return view, await past.timeline(*stretch_of(since, until, now))

    view, entries = asyncio.run(read())
    entries = [entry for entry in entries if is_change(entry) or not actions]
    if as_json:
        print_json({"entries": [{"time": iso_time(entry.at), **msgspec.to_builtins(entry)} for entry in entries]})
        return
    output = Output()
    output.label_if_simulated(view)
    if entries:
        output.draw(printed_timeline(entries, output.width))
    else:
        output.say("Nothing happened then." if since or until else "Nothing has happened yet.")


def stretch_of(since: str | None, until: str | None, now: float) -> tuple[float, float]:
    """A time of day in `since` is the last one before `until`, so that 23:50 to 00:10 is twenty minutes."""
    end = parse_time(until, now) if until else now
    start = parse_time(since, now) if since else 0.0
    if start > end and since and ":" in since and "-" not in since and start - end > 12 * 3600:
        start = parse_time(since, end)
    if start > end:
        raise typer.BadParameter(f"{iso_time(start)} is after {iso_time(end)}", param_hint="--since")
    return start, end


@asynccontextmanager
async def opened_past(
    context: typer.Context, fleet: Path | None, bundle: Path | None
) -> AsyncIterator[tuple[Archive, FleetView, float]]:
    """With a view, and the time to count back from."""
    if bundle:
        from stoker_fleet.history.bundle import Bundle, open_bundle

        with open_bundle(bundle) as replay:
            assert isinstance(replay.past, Bundle)
            yield replay.past, replay.view(), replay.past.manifest.until
        return
    async with connect(fleet_of(context, fleet)) as client:
        view = await client.refresh()
        for node in view.nodes:
            if node.status and node.status.recorder.error:
                complain(f"warning: {node.id} is not recording: {node.status.recorder.error}")
        yield client.past, view, view.at
