"""`stoker tokens`."""

import re
import time
from typing import Annotated, NoReturn

import typer
from msgspec.structs import replace

from stoker_console.cli.common import (
    FleetOption,
    Globals,
    JsonOption,
    complain,
    fleet_of,
    print_json,
    say,
)
from stoker_console.cli.lead import ask
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.ui.drawing.lines import text
from stoker_console.ui.drawing.table import table
from stoker_core.errors import StokerError
from stoker_fleet.client.agents import each, listed, operator_name
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig
from stoker_fleet.history.times import iso_time
from stoker_fleet.tokens import EXCHANGE_PATH, NAME_PATTERN, Exchange, NamedToken, TokenRole, merged, new_token

app = typer.Typer(rich_markup_mode=None)

NameArgument = Annotated[str, typer.Argument(help="Whose it is, as the audit will say.")]


@app.callback(invoke_without_command=True)
def tokens(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Create, list, rotate and revoke people's tokens. It takes the fleet's own token."""
    context.obj = Globals(fleet or context.obj.fleet)
    if context.invoked_subcommand is None:
        list_tokens(context, None, as_json)


@app.command("list")
def list_tokens(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """List them, revoked ones too."""
    found = _known(fleet_of(context, fleet))
    rows = [
        (one.name, one.role, iso_time(one.created_at), one.revoked_at and iso_time(one.revoked_at)) for one in found
    ]
    if as_json:
        print_json([dict(zip(("name", "role", "created", "revoked"), row, strict=True)) for row in rows])
    elif rows:
        cells = [[text(str(cell or "")) for cell in row] for row in rows]
        Output().draw(table(["NAME", "ROLE", "CREATED", "REVOKED"], cells, UNFOLDED_COLUMNS, range(0)))
    else:
        print("There is no named token. `stoker tokens create NAME` makes one.")


@app.command()
@with_manner(always_waits=True)
def create(
    context: typer.Context,
    name: NameArgument,
    role: Annotated[TokenRole, typer.Option(case_sensitive=False, help="A viewer changes nothing.")] = TokenRole.VIEWER,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Print a new token, this once."""
    if not re.match(NAME_PATTERN, name):
        raise typer.BadParameter("it is up to 63 letters, digits and _.@-", param_hint="NAME")
    config = fleet_of(context, fleet)
    if _in_force(_known(config), name):
        raise StokerError(f"{name} has a token already; `stoker tokens rotate {name}` replaces it")
    if manner.dry_run:
        _end_dry_run(f"{name} would get a token as {role}.", name, manner.as_json)
    _issue(config, name, role, [], manner.as_json)


@app.command()
@with_manner(always_waits=True)
def rotate(
    context: typer.Context,
    name: NameArgument,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Revoke a token, and print its successor."""
    config = fleet_of(context, fleet)
    revoked = _revocations(config, name, manner)
    _issue(config, revoked[-1].name, revoked[-1].role, revoked, manner.as_json)


@app.command()
@with_manner(always_waits=True)
def revoke(
    context: typer.Context,
    name: NameArgument,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """End a token, and the connections that use it."""
    config = fleet_of(context, fleet)
    _spread(config, _revocations(config, name, manner))
    print_json({"name": name, "revoked": True}) if manner.as_json else print(f"The token of {name} is revoked.")


def _in_force(known: list[NamedToken], name: str) -> list[NamedToken]:
    """Several only if they were made on two sides of a partition."""
    return [token for token in known if token.name.lower() == name.lower() and token.revoked_at is None]


def _revocations(config: FleetConfig, name: str, manner: Manner) -> list[NamedToken]:
    if not (found := _in_force(_known(config), name)):
        raise StokerError(f"{name!r} has no token in force; `stoker tokens` lists them")
    effect = f"The {found[-1].role} token of {name} will stop working at once."
    if manner.dry_run:
        _end_dry_run(effect, name, manner.as_json)
    say([effect], as_json=True)
    manner.goes_ahead()
    return [replace(token, revoked_at=time.time()) for token in found]


def _end_dry_run(effect: str, name: str, as_json: bool) -> NoReturn:
    say([effect], as_json)
    if as_json:
        print_json({"name": name, "dry_run": True})
    raise typer.Exit


def _issue(config: FleetConfig, name: str, role: TokenRole, revoked: list[NamedToken], as_json: bool) -> None:
    token, secret = new_token(name, role)
    _spread(config, [*revoked, token])
    print_json({"name": name, "role": role, "token": secret}) if as_json else print(secret)


def _known(config: FleetConfig) -> list[NamedToken]:
    answers, failures = ask(config, lambda client: _exchange(client, Exchange()))
    if not answers:
        raise StokerError(listed(failures[:1]))
    return merged(token for answer in answers for token in answer)


def _spread(config: FleetConfig, changed: list[NamedToken]) -> None:
    async def spread(client: FleetClient) -> list[StokerError]:
        for node in config.nodes:  # until one has journaled it
            signed = Exchange(tuple(changed), operator_name())
            done, failures = await each([client.link(node.id).ask(EXCHANGE_PATH, signed, list[NamedToken])])
            if done:
                return (await _exchange(client, Exchange(tuple(done[0]))))[1]
        raise failures[0]

    if missed := ask(config, spread):
        complain(f"warning: some agents go on as before until they hear of it from the others: {listed(missed)}")


async def _exchange(client: FleetClient, exchange: Exchange) -> tuple[list[list[NamedToken]], list[StokerError]]:
    return await each(
        client.link(node.id).ask(EXCHANGE_PATH, exchange, list[NamedToken]) for node in client.config.nodes
    )
