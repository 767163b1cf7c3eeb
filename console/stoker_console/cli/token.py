"""`stoker token`."""

import typer

from stoker_console.cli.common import FleetOption, JsonOption, fleet_of, print_json
from stoker_core.auth import readonly_token
from stoker_fleet.fleet_file.files import read_token


def token(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Print the fleet's read-only token. Whoever has it in their token file can watch, and change nothing."""
    readers_token = readonly_token(read_token(fleet_of(context, fleet)))
    if as_json:
        print_json({"readonly_token": readers_token})
    else:
        print(readers_token)
