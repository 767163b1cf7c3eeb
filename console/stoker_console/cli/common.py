"""Options and habits that commands share."""

import difflib
import json
import math
import shlex
import signal
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from stoker_console.contexts import context_in_use, default_fleet_file, use_bastion_of
from stoker_console.formatting import plain
from stoker_core.errors import StokerError
from stoker_core.parallel.layout import MAX_RANKS, Layout
from stoker_fleet.config import ByteCount, FleetConfig
from stoker_fleet.fleet_file.files import find_fleet_file, load_fleet
from stoker_fleet.preview import Preview
from stoker_fleet.sizes import parse_size
from stoker_fleet.view import FleetView

FleetOption = Annotated[
    Path | None,
    typer.Option("--fleet", metavar="FILE", help="The fleet file. Else $STOKER_FLEET, the context, or `up`'s."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
NoWaitOption = Annotated[bool, typer.Option("--no-wait", help="Do not wait for the result.")]
ConfirmOption = Annotated[
    str | None, typer.Option("--confirm", metavar="MODEL", help="Needed to leave a model with no worker.")
]
TpOption = Annotated[int | None, typer.Option(min=1, max=MAX_RANKS, metavar="N", help="Ranks that share each layer.")]
PpOption = Annotated[int | None, typer.Option(min=1, max=MAX_RANKS, metavar="N", help="Pipeline stages.")]
EpOption = Annotated[
    int | None, typer.Option(min=1, max=MAX_RANKS, metavar="N", help="Groups of ranks that hold different experts.")
]


class KvDtypeChoice(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT8 = "float8"


KvDtypeOption = Annotated[
    KvDtypeChoice | None, typer.Option(case_sensitive=False, help="Of the KV cache. Default: that of activations.")
]
StepTokensOption = Annotated[
    int | None, typer.Option(min=8, max=65_536, metavar="N", help="Tokens a step. Default: by role and device.")
]


@dataclass(frozen=True)
class Globals:
    """Options given before the command's name."""

    fleet: Path | None


def layout_of(tp: int | None, pp: int | None, ep: int | None) -> Layout:
    layout = Layout.asked(tp or 1, pp or 1, ep or 1)
    if layout.problem:
        raise typer.BadParameter(layout.problem, param_hint="--tp, --pp, --ep")
    return layout


def size_option(meaning: str) -> object:
    return typer.Option(metavar="SIZE", parser=_checked_size, help=meaning)


def _checked_size(text: str) -> ByteCount:
    try:
        return ByteCount(parse_size(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def target_option(latency: str) -> object:
    return typer.Option(metavar="MS", callback=_checked_target, help=f"The fleet's p90 target for {latency}.")


def _checked_target(target_ms: float | None) -> float | None:
    if target_ms is not None and not 0 < target_ms < math.inf:
        raise typer.BadParameter("it must be above 0")
    return target_ms


def checked_text(text: str, option: str) -> str:
    if not text.strip() or any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise typer.BadParameter("it must be UTF-8 text, not empty and with no control characters", param_hint=option)
    return text


def fleet_of(context: typer.Context, given: Path | None) -> FleetConfig:
    return load_fleet(fleet_file_of(context, given))


def fleet_file_of(context: typer.Context, given: Path | None) -> Path:
    """A context that was chosen long ago is easily forgotten, so its use is said."""
    if named := given or context.obj.fleet:
        return find_fleet_file(named)
    if name := context_in_use():
        complain(f"using context {name}")
        use_bastion_of(name)
    return default_fleet_file()


def accept_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})


def has_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()


def complain(message: str) -> None:
    print(f"stoker: {plain(message)}", file=sys.stderr)


def print_json(body: object) -> None:
    """As ASCII, so that it is safe on a terminal too."""
    print(json.dumps(msgspec.to_builtins(body), indent=2))


def require_an_agent(view: FleetView) -> None:
    if all(node.status is None for node in view.nodes):
        first = view.nodes[0]
        raise StokerError(f"no node agent answers; {first.id} at {first.url}: {first.error}. Is the fleet running?")


def show_preview(preview: Preview, as_json: bool) -> None:
    warning = [f"Warning: {preview.warning}"] if preview.warning else []
    say([preview.summary, *(f"  {line}" for line in (*preview.effects, *warning))], as_json)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> StokerError:
    close = difflib.get_close_matches(name, list(known), n=3)
    hint = f"did you mean {' or '.join(sorted(close))}?" if close else "`stoker status` lists them"
    return StokerError(f"there is no {kind} {name!r}; {hint}")


def confirm(yes: bool) -> None:
    if yes:
        return
    if sys.stdin is None or not sys.stdin.isatty():
        raise StokerError("nothing was changed: there is no terminal to ask on, so add --yes")
    if not typer.confirm("Go ahead?", default=False, err=True):
        raise StokerError("nothing was changed")


def confirm_preview(preview: Preview, yes: bool, typed: str | None) -> None:
    """`yes` is not enough where the preview wants a name."""
    if (model := preview.name_to_type) is None:
        confirm(yes)
        return
    if typed is None and not yes and sys.stdin and sys.stdin.isatty():
        typed = typer.prompt(plain(f"Type {model} to go ahead"), default="", show_default=False, err=True)
    if typed is None or typed.strip() != model:
        raise StokerError(f"nothing was changed: this needs the model's name, as in --confirm {shlex.quote(model)}")


def say(lines: list[str], as_json: bool) -> None:
    for line in lines:
        print(plain(line), file=sys.stderr if as_json else sys.stdout, flush=True)
