"""`stoker incidents`. Every agent keeps some, so all of it works with the lead down, except a fix that needs it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer
from msgspec.structs import replace

from stoker_console.cli.common import (
    FleetOption,
    JsonOption,
    complain,
    fleet_of,
    parsed_by,
    print_json,
    require_an_agent,
)
from stoker_console.cli.default_command import DefaultCommandGroup
from stoker_console.cli.lead import ask
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import Output
from stoker_console.triage_inputs import parse_note, parse_silence
from stoker_console.ui.panels.incident import incident_lines, incident_list
from stoker_core.errors import StokerError
from stoker_core.words import counted, named
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig
from stoker_fleet.incident import Incident, IncidentsQuery, Triage, TriageVerb
from stoker_fleet.incident_text import in_order, incident_record, preview_test_page, preview_triage
from stoker_fleet.view import FleetView

_MOST_INCIDENTS = 1000
_WIDEST_COLUMNS = 120


class _ListByDefault(DefaultCommandGroup):
    WITH_NO_WORD = "list"


_Id = Annotated[str, typer.Argument(metavar="ID", help="An incident's id.")]
_Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="The ids of incidents.")]

app = typer.Typer(cls=_ListByDefault, rich_markup_mode=None, help="List incidents; acknowledge, silence or fix one.")


@app.command("list")
def list_incidents(
    context: typer.Context,
    only_open: Annotated[bool, typer.Option("--open", help="Leave out closed ones.")] = False,
    last: Annotated[int, typer.Option(metavar="N", min=0, max=_MOST_INCIDENTS, help="How many closed ones.")] = 50,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the open incidents, most pressing first, and then the last closed ones (the default)."""
    view, known = _read(fleet_of(context, fleet))
    still_open = sum(incident.closed_at is None for incident in known)
    listed = known[: still_open + (0 if only_open else last)]
    unheard = [node.id for node in view.nodes if node.status is None]
    output = Output(as_json)
    output.label_if_simulated(view)
    if as_json:
        print_json({"incidents": [incident_record(incident) for incident in listed], "unheard_nodes": unheard})
    elif listed:
        output.draw(incident_list(listed, view.at, output.width))
    if not (as_json or still_open):
        output.say("No open incident is known." if unheard else "No incident is open.")
    if unheard:
        missing = f"{counted(len(unheard), 'agent')} did not answer, so some may be missing"
        complain(f"warning: {missing}: {named(unheard, 8)}")


@app.command()
def show(context: typer.Context, incident_id: _Id, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Show one in full: its cause, evidence, remedy and notes."""
    view, (incident,) = _find(fleet_of(context, fleet), [incident_id])
    output = Output(as_json)
    output.label_if_simulated(view)
    if as_json:
        print_json(incident_record(incident))
    else:
        output.draw(incident_lines(incident, view.at, min(output.width, _WIDEST_COLUMNS)))


@app.command()
@with_manner()
def ack(
    context: typer.Context,
    ids: _Ids,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Say that you have it in hand."""
    _triage(fleet_of(context, fleet), ids, Triage(TriageVerb.ACKNOWLEDGE, ""), manner)


@app.command()
@with_manner()
def silence(
    context: typer.Context,
    ids: _Ids,
    span_s: Annotated[
        float | None,
        typer.Option("--for", metavar="TIME", parser=parsed_by(parse_silence), help="Such as 30m; 0 ends it. [1h]"),
    ] = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Keep it from paging for a while."""
    triage = Triage(TriageVerb.SILENCE, "")
    triage = triage if span_s is None else replace(triage, silence_s=span_s)
    _triage(fleet_of(context, fleet), ids, triage, manner)


@app.command()
@with_manner()
def note(
    context: typer.Context,
    incident_id: _Id,
    text: Annotated[str, typer.Argument(metavar="TEXT", parser=parsed_by(parse_note), help="In quotes.")],
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Add a note to it, open or closed."""
    _triage(fleet_of(context, fleet), [incident_id], Triage(TriageVerb.NOTE, "", text=text), manner)


@app.command()
@with_manner(may_strand=True)
def fix(
    context: typer.Context,
    incident_id: _Id,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Preview its remedy, and apply it."""
    from stoker_console.cli.remedy import apply_remedy  # it loads every command that changes a fleet

    config = fleet_of(context, fleet)
    view, (incident,) = _find(config, [incident_id])
    apply_remedy(config, view, incident, manner)


@app.command("test-page")
@with_manner()
def page_as_a_test(
    context: typer.Context,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Have an agent send each webhook a page that is marked as a test."""
    config = fleet_of(context, fleet)
    outcomes: list[str] = []
    if manner.agrees_to(preview_test_page()):
        outcomes = _with_view(config, lambda client: client.incidents.send_test_page())
    if manner.as_json:
        manner.conclude({"webhooks": outcomes})
    else:
        manner.say(*outcomes or ["Nothing was sent."])


def _read(config: FleetConfig) -> tuple[FleetView, list[Incident]]:
    async def read(client: FleetClient) -> tuple[FleetView, list[Incident]]:
        finding = client.incidents.find(IncidentsQuery(_MOST_INCIDENTS))
        _, found = await asyncio.gather(client.refresh(), finding, return_exceptions=True)
        require_an_agent(view := client.view())
        if isinstance(found, StokerError):
            complain(f"warning: older incidents are missing: {found}")
        elif isinstance(found, BaseException):
            raise found
        return view, in_order(found if isinstance(found, list) else [], view.incidents)

    return ask(config, read)


def _find(config: FleetConfig, ids: list[str]) -> tuple[FleetView, list[Incident]]:
    view, known = _read(config)
    by_id = {incident.id.casefold(): incident for incident in known}
    for each in ids:
        if each.casefold() not in by_id:
            raise StokerError(f"there is no incident {each[:128]!r}; `stoker incidents` lists them")
    return view, [by_id[each] for each in dict.fromkeys(map(str.casefold, ids))]


def _with_view(config: FleetConfig, call: Callable[[FleetClient], Awaitable[list[str]]]) -> list[str]:
    """The view tells the client which agents answer, and which keeps an incident."""

    async def calling(client: FleetClient) -> list[str]:
        require_an_agent(await client.refresh())
        return await call(client)

    return ask(config, calling)


def _triage(config: FleetConfig, ids: list[str], triage: Triage, manner: Manner) -> None:
    _, incidents = _find(config, ids)
    for incident in incidents:
        if incident.closed_at is not None and triage.verb is not TriageVerb.NOTE:
            raise StokerError(f"{incident.id} is already closed")
    ids = [incident.id for incident in incidents]

    async def record(client: FleetClient) -> list[str]:
        for each in ids:
            await client.incidents.triage(replace(triage, incident_id=each))
        return ids

    if manner.agrees_to(preview_triage(incidents, triage)):
        _with_view(config, record)
    manner.conclude({"action": triage.verb, "incidents": ids}, "Done.")
