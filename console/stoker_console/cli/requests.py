"""`stoker requests`."""

import asyncio
from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    complain,
    fleet_of,
    print_json,
)
from stoker_console.cli.lead import ask
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import Output
from stoker_console.request_cancelling import cancel_requests, preview_cancel
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.palette import MUTED, STRONG
from stoker_console.ui.panels.marks import utc_moment
from stoker_console.ui.panels.requests.marks import outcome_mark, phase_legend
from stoker_console.ui.panels.requests.table import request_rows, short_id
from stoker_console.ui.panels.requests.timeline import routing, summary, waterfall
from stoker_core.errors import StokerError
from stoker_core.words import counted
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.config import FleetConfig
from stoker_fleet.tracing import MAX_FOUND, SHORT_ID_CHARS, Outcome, RequestRecord, RequestsQuery, Selection

PIPED_COLUMNS = 200

_LONGEST_ID_CHARS = 128
_NOTHING = {
    Selection.LIVE: "No request is running. --show recent lists those that have ended.",
    Selection.SLOWEST: "No request has come in the last 15 minutes.",
    Selection.RECENT: "No request has ended yet.",
}


@with_manner()
def requests(
    context: typer.Context,
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="As in x-request-id or in the list: show these requests' timelines."),
    ] = None,
    which: Annotated[Selection, typer.Option("--show", help="Which requests to list.")] = Selection.LIVE,
    count: Annotated[int, typer.Option(min=1, max=MAX_FOUND, metavar="N", help="At most N requests.")] = 20,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the requests that are named.")] = False,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """List live, slow or recent requests; show where one's time went; or cancel some."""
    ids = list(dict.fromkeys(given.strip() for given in ids or ()))
    if not all(0 < len(given) <= _LONGEST_ID_CHARS and given.isprintable() for given in ids):
        raise typer.BadParameter(f"each is 1 to {_LONGEST_ID_CHARS} printable characters", param_hint="ID")
    if cancel and not ids:
        raise typer.BadParameter("name the requests to cancel", param_hint="ID")
    config, output = fleet_of(context, fleet), Output(manner.as_json)
    queries = [RequestsQuery(count=MAX_FOUND if cancel else count, request_id=given) for given in ids]
    found, warnings = asyncio.run(_read(config, queries or [RequestsQuery(which, count)], output))
    if cancel:
        _cancel(config, list(map(_the_live_one, ids, found)), manner)
        return
    records, width = [record for answer in found for record in answer], min(output.width, PIPED_COLUMNS)
    if manner.as_json:
        print_json({"requests": records, "warnings": warnings})
    elif ids:
        output.draw([line for record in records for line in (*timeline_lines(record, width), [])][:-1])
    elif records:
        id_width = max(SHORT_ID_CHARS, *(len(short_id(record)) for record in records))
        output.draw([*request_rows(records, width, min(id_width, width // 4)), phase_legend(width)])
    else:
        output.say(_NOTHING[which])


def timeline_lines(record: RequestRecord, width: int) -> list[Line]:
    width = min(width, 120)
    arrival = text(f"  {utc_moment(record.arrived_at)} UTC at {record.node}  ", MUTED)
    scale, blocks = waterfall(record, width)
    return [
        text(record.id, STRONG) + arrival + outcome_mark(record.outcome),
        *summary(record, width),
        scale,
        *(line for block in blocks for line in block),
        *routing(record, width),
    ]


async def _read(
    config: FleetConfig, queries: list[RequestsQuery], output: Output
) -> tuple[list[list[RequestRecord]], list[str]]:
    async with connect(config) as client:
        output.label_if_simulated(await client.refresh())
        answers = [await client.requests.find_with_gaps(query) for query in queries]
    warnings = list(dict.fromkeys(str(gap) for _, gaps in answers for gap in gaps))
    for warning in warnings:
        complain(f"one gateway's requests are missing: {warning}")
    for query, (records, _) in zip(queries, answers, strict=True):
        if query.request_id and not records:
            kept = f"each keeps those that are live, the last {MAX_FOUND:,} and the slowest"
            raise StokerError(f"no gateway has a record of {query.request_id!r}; {kept}")
    return [records for records, _ in answers], warnings


def _the_live_one(given: str, records: list[RequestRecord]) -> RequestRecord:
    live = [record for record in records if record.outcome is Outcome.RUNNING]
    if not live:
        raise StokerError(f"nothing was changed: request {given} has already ended ({records[0].outcome})")
    if len(live) > 1:
        keys = ", ".join(record.key for record in live[:5])
        raise StokerError(f"nothing was changed: {len(live)} live requests are called {given}; name one of {keys}")
    return live[0]


def _cancel(config: FleetConfig, records: list[RequestRecord], manner: Manner) -> None:
    records = list({record.key: record for record in records}.values())
    if manner.agrees_to(preview_cancel(records)):
        ask(config, lambda client: cancel_requests(client.requests, records))
    done = f"Cancelled {counted(len(records), 'request')}."
    manner.conclude({"action": "cancel", "requests": [record.key for record in records]}, done)
