"""`stoker routes`."""

import asyncio
from typing import Annotated

import typer

from stoker_console.cli.common import FleetOption, JsonOption, complain, fleet_of, print_json
from stoker_console.cli.output import Output
from stoker_console.route_words import describe_route
from stoker_console.ui.panels.marks import utc_clock
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.routes import MAX_ROUTE_RECORDS, RouteRecord, RoutesQuery

_LONGEST_ID_CHARS = 128


def routes(
    context: typer.Context,
    request_id: Annotated[str | None, typer.Argument(help="As in an answer's x-request-id. Default: any.")] = None,
    count: Annotated[int, typer.Option(min=1, max=MAX_ROUTE_RECORDS, metavar="N", help="The last N requests.")] = 20,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say why recent requests went to the workers that they did."""
    wanted = (request_id or "").strip()
    if request_id is not None and not (0 < len(wanted) <= _LONGEST_ID_CHARS and wanted.isprintable()):
        raise typer.BadParameter(f"it is 1 to {_LONGEST_ID_CHARS} printable characters", param_hint="REQUEST_ID")
    records, gaps = asyncio.run(_read(fleet_of(context, fleet), RoutesQuery(count, wanted)))
    for gap in gaps:
        complain(f"one gateway's requests are missing: {gap}")
    if wanted and not records:
        raise StokerError(
            f"no gateway has a record of {wanted!r}; each keeps the last {MAX_ROUTE_RECORDS:,} that got a first token"
        )
    if as_json:
        print_json({"routes": records, "warnings": list(map(str, gaps))})
    else:
        Output().say(*([line for record in records for line in _describe(record)] or ["No request has come yet."]))


async def _read(config: FleetConfig, query: RoutesQuery) -> tuple[list[RouteRecord], list[StokerError]]:
    async with connect(config) as client:
        return await client.routes_and_gaps(query)


def _describe(record: RouteRecord) -> list[str]:
    heading = f"{utc_clock(record.at)} UTC  {record.request_id}  {record.model}"
    return [heading, *(f"  {sentence}" for sentence in describe_route(record))]
