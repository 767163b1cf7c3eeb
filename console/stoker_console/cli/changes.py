"""`stoker rebalance`, `scale`, `reload`, `rollback` and `move`: the lead previews each, then carries it out."""

from typing import Annotated, Any

import typer
from msgspec.structs import replace

from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    parsed_by,
    print_json,
    unknown_name,
)
from stoker_console.cli.following import follow, how_to_return, require_done
from stoker_console.cli.lead import ask, choose_model, read_led_fleet
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import Output
from stoker_console.inputs import MOST_WORKERS, parse_seconds, parse_share, parse_source
from stoker_console.ui.drawing.lines import hanging, text
from stoker_console.ui.drawing.palette import WARNING
from stoker_console.ui.figures.lead import ready_split_of
from stoker_console.ui.panels.forecast import list_choices, load_lines, splits_table, targets_line, traffic_lines
from stoker_core.errors import StokerError
from stoker_core.protocol import Role
from stoker_fleet.client.agent_link import UnreachableError
from stoker_fleet.config import FleetConfig
from stoker_fleet.forecast import Forecast
from stoker_fleet.operation import Change, Move, Rebalance, Reload, Rollback, Scale
from stoker_fleet.view import FleetView

_WIDEST_FORECAST_COLUMNS = 100


def _seconds(flag: str, meaning: str) -> Any:
    return typer.Option(flag, metavar="SECONDS", parser=parsed_by(parse_seconds), help=meaning)


_NameOption = Annotated[str | None, typer.Option("--name", metavar="MODEL", help="Needed with several models.")]
_DrainOption = Annotated[
    float | None, _seconds("--drain-for", "Call it off if a worker that must swap still has streams by then. [300]")
]
_PoolOption = Annotated[int | None, typer.Option(metavar="N", min=0, max=MOST_WORKERS, help="Workers in this pool.")]


@with_manner()
def rebalance(
    context: typer.Context,
    prefill: _PoolOption = None,
    decode: _PoolOption = None,
    name: _NameOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Split a model's workers between the pools; any others become mixed. With no sizes, forecast each split."""
    if (prefill is None) != (decode is None):
        raise typer.BadParameter("give both --prefill and --decode, or neither")
    config = fleet_of(context, fleet)
    model = choose_model(config, name)
    if prefill is not None and decode is not None:
        carry_out_change(config, Rebalance(model, prefill, decode), manner)
        return
    view, _ = read_led_fleet(config)
    forecast = ask(config, lambda client: client.forecast(model))
    output = Output(manner.as_json)
    output.label_if_simulated(view)
    if manner.as_json:
        print_json(forecast)
    else:
        _print_forecast(forecast, view, model, output)


@with_manner(may_strand=True)
def scale(
    context: typer.Context,
    workers: Annotated[int, typer.Argument(metavar="N", min=0, max=MOST_WORKERS, help="How many it is to have.")],
    role: Annotated[Role | None, typer.Option(case_sensitive=False, help="Of those added or retired.")] = None,
    name: _NameOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Start a model's workers on spare GPUs, or retire some."""
    config = fleet_of(context, fleet)
    change = Scale(choose_model(config, name), workers, role)
    carry_out_change(config, change, manner)


@with_manner(may_strand=True)
def reload(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", parser=parsed_by(parse_source), help="A Hugging Face id or a folder.")
    ],
    canary: Annotated[
        float | None,
        typer.Option(metavar="SHARE", parser=parsed_by(parse_share), help="First try it on this share, such as 10%."),
    ] = None,
    canary_s: Annotated[float | None, _seconds("--canary-for", "How long the canary runs. [60]")] = None,
    swap: Annotated[bool, typer.Option("--swap", help="Drain and swap, even where both versions fit.")] = False,
    drain_s: _DrainOption = None,
    name: _NameOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Replace the weights behind a served name, while it serves."""
    if canary_s and not canary:
        raise typer.BadParameter("it needs --canary SHARE", param_hint="--canary-for")
    config = fleet_of(context, fleet)
    change = Reload(choose_model(config, name), source, canary, swap=swap)
    change = replace(change, canary_s=canary_s or change.canary_s, drain_s=drain_s or change.drain_s)
    carry_out_change(config, change, manner)


@with_manner(may_strand=True)
def rollback(
    context: typer.Context,
    drain_s: _DrainOption = None,
    name: _NameOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Go back to a model's previous weights."""
    config = fleet_of(context, fleet)
    change = Rollback(choose_model(config, name))
    change = replace(change, drain_s=drain_s or change.drain_s)
    carry_out_change(config, change, manner)


@with_manner(may_strand=True)
def move(
    context: typer.Context,
    worker: Annotated[str, typer.Argument(help="A worker's id, as `stoker status` shows it.")],
    model: Annotated[str, typer.Option("--to", metavar="MODEL", help="The model that it is to serve.")],
    drain_s: _DrainOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Give a worker to another model."""
    config = fleet_of(context, fleet)
    change = Move(choose_model(config, model), worker)
    change = replace(change, drain_s=drain_s or change.drain_s)
    carry_out_change(config, change, manner)


def carry_out_change(config: FleetConfig, change: Change, manner: Manner) -> None:
    view, _ = read_led_fleet(config)
    if isinstance(change, Move) and change.worker not in (workers := [worker.id for worker in view.workers]):
        raise unknown_name("worker", change.worker, workers)
    preview = ask(config, lambda client: client.preview(change))
    output = Output(manner.as_json)
    output.label_if_simulated(view)
    if preview.forecast:
        _print_forecast(preview.forecast, view, change.model, output)
        output.say("")
    operation = None
    if manner.agrees_to(preview):
        try:
            operation = ask(config, lambda client: client.submit(change, preview.name_to_type))
        except UnreachableError as error:
            raise StokerError(f"{error}. It may have begun all the same: see `stoker operations`") from error
        if not manner.no_wait:
            output.say(f"Operation #{operation.id} has begun.")
            operation = follow(config, operation, output)
    if manner.as_json:
        print_json({"dry_run": manner.dry_run, "preview": preview, "operation": operation})
    if operation is None:
        output.say("Nothing was changed.")
    elif operation.ended_at is None:
        output.say(how_to_return(operation))
    else:
        require_done(operation, output)


def _print_forecast(forecast: Forecast, view: FleetView, model: str, output: Output) -> None:
    width = min(output.width, _WIDEST_FORECAST_COLUMNS)
    lines = [*traffic_lines(forecast, width), *load_lines(forecast, min(width, 50))]
    if forecast.splits:
        choices = list_choices(forecast, ready_split_of(view, model))
        lines += [[], *splits_table(choices, view.targets, width), targets_line(view.targets, width)]
    if forecast.caveat:
        lines += hanging(text("▲ ", WARNING), forecast.caveat, output.width, WARNING)
    output.draw(lines)
