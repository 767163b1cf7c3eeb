"""`stoker keys`."""

from typing import Annotated

import typer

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
from stoker_console.cli.manner import Manner, preview_lines, with_manner
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.ui.panels.usage import keys_table
from stoker_core.errors import StokerError
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.api_keys import MAX_LIMIT, ApiKey, KeyChange, KeyTerms, checked_name, checked_tenant, id_of
from stoker_fleet.history.times import iso_time
from stoker_fleet.preview import Preview
from stoker_fleet.previews.keys import lag_words, preview_creation, preview_opening, preview_revocation

app = typer.Typer(rich_markup_mode=None)


def _limit_option(unit: str) -> object:
    return typer.Option(min=1, max=MAX_LIMIT, metavar="N", help=f"{unit} a minute, at each gateway. Default: no limit.")


@app.callback(invoke_without_command=True)
def keys(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Create, list and revoke clients' API keys."""
    context.obj = Globals(fleet or context.obj.fleet)
    if context.invoked_subcommand is None:
        list_keys(context, None, as_json)


@app.command("list")
def list_keys(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """List them, revoked ones too. Those of a gateway's `api_keys_file` are not among them."""
    found = ask(fleet_of(context, fleet), lambda client: client.accounts.keys())
    if as_json:
        print_json({"required": found.required, "keys": list(map(_key_json, found.keys))})
        return
    output = Output()
    if found.keys:
        output.draw(keys_table(found.keys, UNFOLDED_COLUMNS))
    else:
        output.say("There is no key. `stoker keys create TENANT` makes one.")
    if found.required and all(key.revoked_at for key in found.keys):
        output.say("No key is in force, and gateways still require one. `stoker keys open` ends that.")


@app.command()
@with_manner()
def create(
    context: typer.Context,
    tenant: Annotated[str, typer.Argument(help="Whose it is. Tenants share no cache and no batch.")],
    name: Annotated[str, typer.Option(help="What it is for.", show_default=False)] = "",
    rpm: Annotated[int | None, _limit_option("Requests")] = None,
    tpm: Annotated[int | None, _limit_option("Input and output tokens")] = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Make one. Its secret alone goes to stdout, and is never shown again."""
    try:
        terms = KeyTerms(checked_tenant(tenant), checked_name(name), rpm, tpm)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    config = fleet_of(context, fleet)
    refuse_if_watching(config.watch_only)
    if not _agreed(preview_creation(ask(config, lambda client: client.accounts.keys()), terms), manner):
        return
    secret, change = ask(config, lambda client: client.accounts.create_key(terms))
    _report(change, f"Created {id_of(secret)}. Copy its secret now:", manner.as_json, secret=secret)
    if not manner.as_json:
        print(secret)


@app.command()
@with_manner()
def revoke(
    context: typer.Context,
    key: Annotated[str, typer.Argument(help="Its id, or its secret.")],
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """End one for good. It fails if a gateway has not learnt of that, and may be run again to check."""
    config = fleet_of(context, fleet)
    known = ask(config, lambda client: client.accounts.keys())
    if (found := next((each for each in known.keys if each.id == id_of(key)), None)) is None:
        raise StokerError("there is no such key; `stoker keys list` has their ids")  # what was typed may be a secret
    if _agreed(preview_revocation(known, found), manner):
        change = ask(config, lambda client: client.accounts.revoke_key(found.id))
        _report(change, f"Revoked {found.id}.", manner.as_json)
        if change.behind and not manner.no_wait:
            raise typer.Exit(1)


@app.command("open")
@with_manner()
def open_gateways(
    context: typer.Context,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Once every key is revoked, let gateways on loopback serve without one again."""
    config = fleet_of(context, fleet)
    if _agreed(preview_opening(), manner):
        _report(ask(config, lambda client: client.accounts.stop_requiring_keys()), "Done.", manner.as_json)


def _agreed(preview: Preview, manner: Manner) -> bool:
    """Talk goes to stderr, so that a script can take a secret from stdout."""
    say(preview_lines(preview), manner.as_json or not manner.dry_run)
    if manner.dry_run:
        manner.conclude({})
    return manner.goes_ahead()


def _report(change: KeyChange, done: str, as_json: bool, **more: str) -> None:
    if lag := lag_words(change):
        complain(f"warning: this is {lag}")
    if as_json:
        key = _key_json(change.key) if change.key else {}
        print_json({**key, **more, "gateways_behind": change.behind, "dry_run": False})
    else:
        say([done], as_json=True)


def _key_json(key: ApiKey) -> dict[str, object]:
    return {
        "id": key.id,
        **{name: getattr(key.terms, name) for name in key.terms.__struct_fields__},
        "created_at": iso_time(key.created_at),
        "created_by": key.created_by,
        "revoked_at": key.revoked_at and iso_time(key.revoked_at),
        "revoked_by": key.revoked_by,
    }
