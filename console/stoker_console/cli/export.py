"""`stoker export`."""

import asyncio
import dataclasses
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from stoker_console.cli.common import FleetOption, JsonOption, print_json
from stoker_console.cli.history import BundleOption, SinceOption, UntilOption, opened_past, stretch_of
from stoker_console.cli.output import Output
from stoker_console.formatting import UNKNOWN, size
from stoker_core.errors import StokerError
from stoker_core.words import counted
from stoker_fleet.history import export as exporting
from stoker_fleet.history.times import utc_range


def export(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle. The timeline goes beside it, as .md.")],
    fleet: FleetOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    incident: Annotated[str | None, typer.Option(metavar="ID", help="That incident, with 10 min either side.")] = None,
    bundle: BundleOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Write the history as a bundle that opens offline, and a Markdown timeline. Neither holds prompts or secrets."""
    for path in exporting.export_paths(file):
        if os.path.lexists(path) and not force:
            raise StokerError(f"{path} exists already: name another file, or add --force")

    async def write() -> exporting.Exported:
        async with opened_past(context, fleet, bundle) as (past, _, now):
            start, end = stretch_of(since, until, now)
            opened_at = None
            if incident is not None:
                opened_at, closed_at = await exporting.incident_times(past, incident.strip())
                before, after = exporting.around_incident(opened_at, closed_at, now)
                start, end = start if since else before, end if until else after
            return await exporting.export(past, file, start, end, opened_at, overwrite=force)

    done = asyncio.run(write())
    if as_json:
        print_json(dataclasses.asdict(done) | {"bundle": str(done.bundle), "timeline": str(done.timeline)})
        return
    impact = done.impact
    failed, rejected = (UNKNOWN if each is None else f"{each:,}" for each in (impact.failed, impact.rejected))
    ended = f"{UNKNOWN} requests" if impact.requests is None else counted(impact.requests, "request")
    requests = f"{ended}, {failed} failed, {rejected} rejected"
    Output().say(
        f"Wrote {done.bundle} ({size(done.bundle_bytes)}) and {done.timeline}",
        f"  {utc_range(done.since, done.until)}: {counted(len(done.incidents), 'incident')}; {requests}",
        f"  To open it: stoker console --replay {shlex.quote(str(done.bundle.absolute()))}",
    )
