"""Options and habits that commands share."""

import asyncio
import difflib
import json
import math
import signal
import sys
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import typer

from stoker_console.contexts import context_in_use, default_fleet_file, use_bastion_of
from stoker_console.formatting import plain
from stoker_core.errors import StokerError
from stoker_core.parallel.layout import MAX_RANKS, Layout
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.config import ByteCount, FleetConfig
from stoker_fleet.fleet_file.files import find_fleet_file, load_fleet
from stoker_fleet.sizes import parse_size
from stoker_fleet.view import FleetView

Value = TypeVar("Value")

FleetOption = Annotated[
    Path | None,
    typer.Option("--fleet", metavar="FILE", help="The fleet file. Else $STOKER_FLEET, the context, or `up`'s."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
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


def parsed(parse: Callable[[str], Value], typed: str, option: str | None = None) -> Value:
    """A `ValueError` becomes bad usage."""
    try:
        return parse(typed)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def parsed_by(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """For an option's `parser`."""
    return lambda typed: parsed(parse, typed)


def size_option(meaning: str) -> object:
    return typer.Option(metavar="SIZE", parser=parsed_by(lambda typed: ByteCount(parse_size(typed))), help=meaning)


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


def read_view(config: FleetConfig) -> FleetView:
    """Raises `StokerError` if no agent answers."""
    view = asyncio.run(read_fleet(config))
    require_an_agent(view)
    return view


def require_an_agent(view: FleetView) -> None:
    if all(node.status is None for node in view.nodes):
        first = view.nodes[0]
        raise StokerError(f"no node agent answers; {first.id} at {first.url}: {first.error}. Is the fleet running?")


def unknown_name(kind: str, name: str, known: Iterable[str]) -> StokerError:
    close = difflib.get_close_matches(name, list(known), n=3)
    hint = f"did you mean {' or '.join(sorted(close))}?" if close else "`stoker status` lists them"
    return StokerError(f"there is no {kind} {name!r}; {hint}")


def say(lines: list[str], as_json: bool) -> None:
    for line in lines:
        print(plain(line), file=sys.stderr if as_json else sys.stdout, flush=True)
