"""`stoker context`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from stoker_console.cli.common import JsonOption, complain, parsed, print_json, say
from stoker_console.cli.ssh import SshOption
from stoker_console.contexts import check_name, editing_contexts, load_contexts
from stoker_core.errors import StokerError
from stoker_core.host import expand_home
from stoker_fleet.fleet_file.files import FLEET_VARIABLE, load_fleet

app = typer.Typer(help="Name your fleets, to switch between them.", no_args_is_help=True, rich_markup_mode=None)

NameArgument = Annotated[str, typer.Argument(help="The context's name.")]


@app.command()
def add(
    name: NameArgument,
    file: Annotated[Path, typer.Argument(help="Its fleet file.")],
    replace: Annotated[bool, typer.Option("--replace", help="Even if the name means another file now.")] = False,
    ssh: SshOption = None,
) -> None:
    """Save a fleet file under a name."""
    parsed(check_name, name, "NAME")
    path = expand_home(file).absolute()
    load_fleet(path)
    with editing_contexts() as contexts:
        if contexts.fleets.get(name, str(path)) != str(path) and not replace:
            raise StokerError(f"{name} already means {contexts.fleets[name]}; add --replace to change that")
        contexts.fleets[name] = str(path)
        contexts.bastions.pop(name, None)
        if ssh:
            contexts.bastions[name] = ssh
    say([f"{name} is {path}. Open it with `stoker console --context {name}`."], as_json=False)


@app.command("list")
def list_contexts(as_json: JsonOption = False) -> None:
    """List them. `*` marks the one that commands use."""
    contexts = load_contexts()
    if as_json:
        rows = [{"name": name, "file": file} for name, file in contexts.fleets.items()]
        rows = [row | {"ssh": ssh} if (ssh := contexts.bastions.get(row["name"])) else row for row in rows]
        print_json({"current": contexts.current or None, "contexts": rows})
        return
    width = max(map(len, contexts.fleets), default=0)
    lines = []
    for name, file in contexts.fleets.items():
        mark, missing = "*" if name == contexts.current else " ", "" if _is_there(file) else " (missing)"
        through = f", through {contexts.bastions[name]}" if name in contexts.bastions else ""
        lines.append(f"{mark} {name:{width}}  {file}{missing}{through}")
    say(lines or ["There is no context. `stoker context add NAME FILE` saves one."], as_json)


@app.command()
def remove(name: NameArgument) -> None:
    """Forget a name. The fleet and its file are left alone."""
    with editing_contexts() as contexts:
        contexts.file_of(name)
        del contexts.fleets[name]
        contexts.bastions.pop(name, None)
        if was_current := contexts.current == name:
            contexts.current = ""
    say([f"Removed {name}." + (" Commands now use the fleet of `stoker up`." if was_current else "")], as_json=False)


@app.command()
def use(
    name: Annotated[str | None, typer.Argument(help="The context's name.")] = None,
    none: Annotated[bool, typer.Option("--none", help="Go back to the fleet of `stoker up`.")] = False,
) -> None:
    """Make it the fleet of every command that is given no other."""
    if (name is None) != none:
        raise typer.BadParameter("give a name or --none", param_hint="NAME")
    with editing_contexts() as contexts:
        if name is not None:
            contexts.file_of(name)
        contexts.current = name or ""
    say([f"Commands now use {name or 'the fleet of `stoker up`'}."], as_json=False)
    if os.environ.get(FLEET_VARIABLE):
        complain(f"{FLEET_VARIABLE} is set in this shell, and it comes first")


def _is_there(file: str) -> bool:
    return os.access(file, os.F_OK)  # `Path.exists` raises in a folder that cannot be read
