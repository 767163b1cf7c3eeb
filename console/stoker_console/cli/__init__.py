"""The `stoker` command. Exit status: 0 done, 1 failed or refused, 2 bad usage or a bad file."""

import io
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from stoker_console.cli.common import FleetOption, Globals, accept_signals, complain
from stoker_console.cli.ssh import SshOption
from stoker_core.errors import StokerError
from stoker_fleet.action import Verb
from stoker_fleet.client.bastion import BASTION
from stoker_fleet.fleet_file.files import FleetFileError

_MODULES = {  # of each command, in the order of the help
    "demo": "demo",
    "up": "up",
    "watch": "watch",
    "console": "console",
    "status": "read",
    **{name: name for name in ("incidents", "requests", "transfers", "logs", "history", "export", "prompt")},
    "role": "role",
    **dict.fromkeys(map(str, Verb), "actions"),
    **dict.fromkeys(("rebalance", "scale", "reload", "rollback", "move"), "changes"),
    "split": "split",
    **dict.fromkeys(("operations", "cancel"), "operations"),
    "autopilot": "autopilot",
    "promote": "promote",
    "cache": "cache",
    "speculation": "speculation",
    "routes": "routes",
    "queue": "queue",
    "usage": "usage",
    "keys": "keys",
    "store": "store",
    **dict.fromkeys(("backup", "restore"), "backup"),
    "fault": "fault",
    "down": "down",
    **dict.fromkeys(("init", "invite", "join"), "setting_up"),
    "agent": "agent",
    **dict.fromkeys(("apply", "upgrade"), "apply"),
    "gateway": "gateway",
    "plan": "plan",
    "check": "check",
    "doctor": "doctor",
    "context": "context",
    "token": "token",
    "tokens": "tokens",
    "bench": "bench",
    "models": "models",
    "train-draft": "train_draft",
}


def build_app(wanted: str = "") -> typer.Typer:
    """With only that command, if it is one: loading them all would double the time that most take."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(_top)
    for name in [wanted] if wanted in _MODULES else _MODULES:
        module = import_module(f"{__name__}.{_MODULES[name]}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        elif name in list(Verb):
            app.command()(module.action_command(Verb(name)))
        else:
            app.command()(getattr(module, name.replace("-", "_")))
    return app


def _top(
    context: typer.Context,
    fleet: FleetOption = None,
    ssh: SshOption = None,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Run a fleet of LLM servers. With no command, open the console."""
    context.obj = Globals(fleet)
    BASTION.set(ssh)
    if context.invoked_subcommand not in ("up", "demo"):  # which first set their own handlers
        accept_signals()
    if version:
        from importlib import metadata

        print(f"stoker {metadata.version('stoker')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        from stoker_console.cli.console import console

        console(context)


def run() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        try:
            build_app("".join(sys.argv[1:2]))(prog_name="stoker")
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except StokerError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, FleetFileError) else 1)
    except OSError as error:
        complain(str(error))
        os._exit(1)  # a normal exit would try to flush stdout again
