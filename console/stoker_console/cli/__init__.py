"""The `stoker` command. Exit status: 0 done, 1 failed or refused, 2 bad usage or a bad file."""

import sys
from typing import Annotated

import typer

from stoker_console.cli import agent, change, console, read, up
from stoker_console.cli.common import FleetOption, Globals, complain
from stoker_core.errors import StokerError
from stoker_fleet.fleet_file import FleetFileError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (up.up, console.console, read.status, change.role, change.down, agent.agent, read.check):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    fleet: FleetOption = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run a fleet of LLM servers. With no command, open the console."""
    context.obj = Globals(fleet)
    if version:
        from importlib import metadata

        print(f"stoker {metadata.version('stoker')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        console.console(context)


def main() -> None:
    try:
        app(prog_name="stoker")
    except StokerError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, FleetFileError) else 1)
