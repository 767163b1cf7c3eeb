"""`stoker split`."""

from typing import Annotated, Any

import msgspec
import typer

from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    parsed,
    print_json,
    read_view,
    unknown_name,
)
from stoker_console.cli.lead import ask
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import Output
from stoker_console.inputs import parse_percent
from stoker_console.ui.drawing.lines import Line
from stoker_console.ui.panels.split import split_rows, split_title, verdict_line
from stoker_core.errors import StokerError
from stoker_fleet.split_view import Comparison, SplitSide, compare, preview_split, splits_of
from stoker_fleet.view import FleetView

_WIDEST_COLUMNS = 100


@with_manner()
def split(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The model that clients ask for.")] = None,
    share: Annotated[str | None, typer.Argument(metavar="[N%]", help="Of its new requests: 0% to 100%.")] = None,
    to: Annotated[str | None, typer.Option(metavar="MODEL", help="Which takes them; by default, as now.")] = None,
    off: Annotated[bool, typer.Option("--off", help="End the split.")] = False,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Send a share of a name's requests to another model, or compare the two."""
    percent = _asked_percent(name, share, to, off)
    config = fleet_of(context, fleet)
    names = [model.name for model in config.models]
    for given in (name, to):
        if given is not None and given not in names:
            raise unknown_name("model", given, names)
    view = read_view(config)
    if name is None or percent is None:
        _show(view, name, manner.as_json)
        return
    target = "" if off else to or _target_now(view, name)
    preview = preview_split(view, names, name, target, percent)
    if manner.agrees_to(preview):
        ask(config, lambda client: client.set_split(name, target, percent))
    manner.conclude({"model": name, "to": target or None, "percent": percent, "preview": preview}, "Done.")


def _asked_percent(name: str | None, share: str | None, to: str | None, off: bool) -> float | None:
    """None if no change is asked for."""
    if off and (share is not None or to is not None):
        raise typer.BadParameter("it takes neither a share nor --to", param_hint="--off")
    if (off and name is None) or (to is not None and share is None):
        raise typer.BadParameter("use `stoker split NAME --to MODEL 25%`, or `stoker split NAME --off`")
    return 0.0 if off else None if share is None else parsed(parse_percent, share)


def _target_now(view: FleetView, name: str) -> str:
    if now := splits_of(view).get(name):
        return now.to
    raise StokerError(f"{name} is not split yet, so name the other model with --to")


def _show(view: FleetView, name: str | None, as_json: bool) -> None:
    comparisons = [compare(view, each) for model, each in splits_of(view).items() if name in (None, model)]
    if as_json:
        print_json({"splits": [_comparison_json(each) for each in comparisons]})
        return
    output = Output()
    output.label_if_simulated(view)
    lines: list[Line] = []
    for each in comparisons:
        lines += [[], split_title(each), *split_rows(each, min(output.width, _WIDEST_COLUMNS)), verdict_line(each)]
    if lines:
        output.draw(lines[1:])
    else:
        output.say(f"{name} is not split." if name else "No model is split.")
    output.say(*(f"! {node.id} at {node.url}: {node.error}" for node in view.nodes if node.error))


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    return {
        "model": comparison.split.model,
        "to": comparison.split.to,
        "percent": comparison.split.percent,
        "old": _side_json(comparison.old),
        "new": _side_json(comparison.new),
        "verdict": comparison.verdict,
        "advice": comparison.advice,
    }


def _side_json(side: SplitSide) -> dict[str, Any]:
    figures = {
        key: value for key, value in msgspec.structs.asdict(side.traffic).items() if key not in ("version", "probe")
    }
    pool = {"model": side.model, "engine": side.engine, "workers": side.workers, "ready_workers": side.ready_workers}
    return pool | figures
