"""`stoker incidents`. Every agent keeps some, so all of it works with the lead down, except a fix that needs it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer
from msgspec.structs import replace
from typer.core import TyperGroup

from stoker_console.cli.common import (
    ConfirmOption,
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
)
from stoker_console.cli.lead import ask
from stoker_console.cli.output import Output
from stoker_console.triage_inputs import parse_note, parse_silence
from stoker_console.ui.panels.incident import incident_lines, incident_list
from stoker_console.ui.panels.marks import counted
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig
from stoker_fleet.incident import Incident, IncidentsQuery, Triage, TriageVerb
from stoker_fleet.incident_text import in_order, incident_record, preview_test_page, preview_triage
from stoker_fleet.view import FleetView

_MOST_INCIDENTS = 1000
_WIDEST_COLUMNS = 120
_VALUE_OPTIONS = ("--fleet", "--last", "--for", "--confirm")


class _ListByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Options may come before the subcommand, and any other first word is an id to show."""
        words = [at for at, arg in enumerate(args) if arg[:1] != "-" and (not at or args[at - 1] not in _VALUE_OPTIONS)]
        if words and args[words[0]] in self.commands:
            args = [args[words[0]], *args[: words[0]], *args[words[0] + 1 :]]
        elif args != ["--help"]:
            args = ["show" if words else "list", *args]
        return super().parse_args(ctx, args)


def _parsed_by(parse: Callable[[str], object]) -> Callable[[str], object]:
    def parser(typed: str) -> object:
        try:
            return parse(typed)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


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
        names = ", ".join(unheard[:8]) + (", …" if len(unheard) > 8 else "")
        complain(f"warning: {counted(len(unheard), 'agent')} did not answer, so some may be missing: {names}")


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
def ack(
    context: typer.Context,
    ids: _Ids,
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Say that you have it in hand."""
    _triage(fleet_of(context, fleet), ids, Triage(TriageVerb.ACKNOWLEDGE, ""), dry_run, yes, as_json)


@app.command()
def silence(
    context: typer.Context,
    ids: _Ids,
    span_s: Annotated[
        float | None,
        typer.Option("--for", metavar="TIME", parser=_parsed_by(parse_silence), help="Such as 30m; 0 ends it. [1h]"),
    ] = None,
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Keep it from paging for a while."""
    triage = Triage(TriageVerb.SILENCE, "")
    triage = triage if span_s is None else replace(triage, silence_s=span_s)
    _triage(fleet_of(context, fleet), ids, triage, dry_run, yes, as_json)


@app.command()
def note(
    context: typer.Context,
    incident_id: _Id,
    text: Annotated[str, typer.Argument(metavar="TEXT", parser=_parsed_by(parse_note), help="In quotes.")],
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Add a note to it, open or closed."""
    _triage(fleet_of(context, fleet), [incident_id], Triage(TriageVerb.NOTE, "", text=text), dry_run, yes, as_json)


@app.command()
def fix(
    context: typer.Context,
    incident_id: _Id,
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    typed_name: ConfirmOption = None,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Preview its remedy, and apply it."""
    from stoker_console.cli.changes import Manner  # these load every command that changes a fleet
    from stoker_console.cli.remedy import apply_remedy

    config = fleet_of(context, fleet)
    view, (incident,) = _find(config, [incident_id])
    apply_remedy(config, view, incident, Manner(dry_run, yes, typed_name, no_wait, as_json))


@app.command("test-page")
def page_as_a_test(
    context: typer.Context,
    fleet: FleetOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    no_wait: NoWaitOption = False,
    as_json: JsonOption = False,
) -> None:
    """Have an agent send each webhook a page that is marked as a test."""
    config = fleet_of(context, fleet)
    show_preview(preview_test_page(), as_json)
    outcomes: list[str] = []
    if not dry_run:
        confirm(yes)
        outcomes = _with_view(config, lambda client: client.incidents.send_test_page())
    if as_json:
        print_json({"dry_run": dry_run, "webhooks": outcomes})
    else:
        say(outcomes or ["Nothing was sent."], as_json)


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


def _triage(config: FleetConfig, ids: list[str], triage: Triage, dry_run: bool, yes: bool, as_json: bool) -> None:
    _, incidents = _find(config, ids)
    for incident in incidents:
        if incident.closed_at is not None and triage.verb is not TriageVerb.NOTE:
            raise StokerError(f"{incident.id} is already closed")
    ids = [incident.id for incident in incidents]

    async def record(client: FleetClient) -> list[str]:
        for each in ids:
            await client.incidents.triage(replace(triage, incident_id=each))
        return ids

    show_preview(preview_triage(incidents, triage), as_json)
    if not dry_run:
        confirm(yes)
        _with_view(config, record)
    if as_json:
        print_json({"action": triage.verb, "incidents": ids, "dry_run": dry_run})
    else:
        print("Nothing was changed." if dry_run else "Done.")
