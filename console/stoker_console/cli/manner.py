"""The course of every command that changes something: show what it would do, ask, do it, and say how that went."""

import inspect
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Annotated

import typer

from stoker_console.cli.common import JsonOption, complain, print_json, say
from stoker_console.formatting import plain
from stoker_core.errors import StokerError
from stoker_fleet.preview import Preview

_INTERRUPTED = 130
_OPTIONS = {  # by field of `Manner`
    "dry_run": Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")],
    "yes": Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")],
    "typed_name": Annotated[
        str | None, typer.Option("--confirm", metavar="MODEL", help="Needed to leave a model with no worker.")
    ],
    "no_wait": Annotated[bool, typer.Option("--no-wait", help="Do not wait for the result.")],
    "as_json": JsonOption,
}

_Command = Callable[..., None]


@dataclass(frozen=True)
class Manner:
    """How the command was told to go about it."""

    dry_run: bool = False
    yes: bool = False
    typed_name: str | None = None
    no_wait: bool = False
    as_json: bool = False

    def say(self, *lines: str) -> None:
        say(list(lines), self.as_json)

    def show(self, preview: Preview) -> None:
        self.say(*preview_lines(preview))

    def agrees_to(self, preview: Preview) -> bool:
        self.show(preview)
        return self.goes_ahead(preview.name_to_type)

    def goes_ahead(self, name_to_type: str | None = None) -> bool:
        """False in a dry run. Raises `StokerError` if the operator does not agree; `yes` does not stand for a name."""
        if self.dry_run:
            return False
        can_ask = sys.stdin is not None and sys.stdin.isatty()
        if name_to_type is not None:
            typed = self.typed_name
            if typed is None and can_ask and not self.yes:
                question = plain(f"Type {name_to_type} to go ahead")
                typed = typer.prompt(question, default="", show_default=False, err=True)
            if typed is None or typed.strip() != name_to_type:
                flag = f"--confirm {shlex.quote(name_to_type)}"
                raise StokerError(f"nothing was changed: this needs the model's name, as in {flag}")
        elif not self.yes:
            if not can_ask:
                raise StokerError("nothing was changed: there is no terminal to ask on, so add --yes")
            if not typer.confirm("Go ahead?", default=False, err=True):
                raise StokerError("nothing was changed")
        return True

    def conclude(self, facts: Mapping[str, object], done: str | None = None) -> None:
        """Prints `facts` as JSON, or else a last line. Give `done` where there was nothing to wait for."""
        if self.as_json:
            print_json({**facts, "dry_run": self.dry_run})
        else:
            self.say("Nothing was changed." if self.dry_run else done or ("Asked." if self.no_wait else "Done."))


def with_manner(*, may_strand: bool = False, always_waits: bool = False) -> Callable[[_Command], _Command]:
    """Gives a command the options that fill its keyword `manner`.

    One that `may_strand` a model also takes --confirm. One that `always_waits` does the work itself, so it has no
    --no-wait; any other takes that, even with nothing to wait for.
    """
    left_out = {"typed_name": not may_strand, "no_wait": always_waits}
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Manner, name), annotation=option)
        for name, option in _OPTIONS.items()
        if not left_out.get(name)
    ]

    def decorate(command: _Command) -> _Command:
        @wraps(command)
        def run(**given: object) -> None:
            manner = Manner(**{each.name: given.pop(each.name) for each in added})  # type: ignore[arg-type]
            command(**given, manner=manner)

        own = [each for each in inspect.signature(command).parameters.values() if each.name != "manner"]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]  # what Typer reads
        return run

    return decorate


def preview_lines(preview: Preview) -> list[str]:
    warning = [f"Warning: {preview.warning}"] if preview.warning else []
    return [preview.summary, *(f"  {line}" for line in (*preview.effects, *warning))]


@contextmanager
def detaching(what_goes_on: str) -> Iterator[None]:
    """Around a wait for work that does not depend on the waiting."""
    try:
        yield
    except KeyboardInterrupt:
        complain(f"detached. {what_goes_on}")
        raise typer.Exit(_INTERRUPTED) from None
