"""The `stoker` command. Exit status: 0 done, 1 failed or refused, 2 bad usage or a bad file."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from stoker_console.cli import (
    actions,
    agent,
    autopilot,
    bench,
    changes,
    console,
    down,
    fault,
    models,
    operations,
    read,
    role,
    up,
)
from stoker_console.cli.common import FleetOption, Globals, accept_signals, complain
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.fleet_file import FleetFileError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: tuple[Callable[..., None], ...] = (
    up.up,
    console.console,
    read.status,
    role.role,
    *map(actions.action_command, Verb),
    changes.rebalance,
    changes.scale,
    changes.reload,
    changes.rollback,
    changes.move,
    operations.operations,
    operations.cancel,
    autopilot.autopilot,
    fault.fault,
    down.down,
    agent.agent,
    read.check,
    bench.bench,
)
for command in _COMMANDS:
    app.command()(command)
app.add_typer(models.app, name="models")


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    fleet: FleetOption = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run a fleet of LLM servers. With no command, open the console."""
    context.obj = Globals(fleet)
    if context.invoked_subcommand != "up":  # which first sets its own handlers
        accept_signals()
    if version:
        from importlib import metadata

        print(f"stoker {metadata.version('stoker')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        console.console(context)


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        try:
            app(prog_name="stoker")
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except StokerError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, FleetFileError) else 1)
    except OSError as error:
        complain(str(error))
        os._exit(1)  # a normal exit would try to flush stdout again
