"""`stoker queue`."""

from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    Globals,
    JsonOption,
    fleet_of,
    parsed,
    print_json,
    read_view,
)
from stoker_console.cli.lead import ask
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import UNFOLDED_COLUMNS, Output
from stoker_console.formatting import duration
from stoker_console.inputs import parse_throttle
from stoker_console.ui.drawing.lines import Line, text
from stoker_console.ui.drawing.table import table
from stoker_console.ui.figures.lead import lead_problem
from stoker_console.ui.panels.queue import lane_table, state_mark, summary_lines
from stoker_core.errors import StokerError
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.config import FleetConfig
from stoker_fleet.previews.queue import preview_queue_change
from stoker_fleet.queue import BatchesQuery, BatchSummary, QueueChange, QueueStatus, QueueVerb
from stoker_fleet.view import FleetView

app = typer.Typer(rich_markup_mode=None)

_BATCH_HEADINGS = ("BATCH", "TENANT", "MODEL", "STATE", "ITEMS", "SUCCEEDED", "FAILED", "RUNNING", "AGE")
_LONGEST_ID_CHARS = 128


@app.callback(invoke_without_command=True)
def queue(context: typer.Context, fleet: FleetOption = None, as_json: JsonOption = False) -> None:
    """Show the async queue's depth, age and rate; or pause, throttle and cancel."""
    if context.invoked_subcommand:
        context.obj = Globals(fleet or context.obj.fleet)
        return
    view, status = _read(fleet_of(context, fleet))
    output = Output(as_json)
    output.label_if_simulated(view)
    if as_json:
        print_json({name: getattr(status, name) for name in status.__struct_fields__})
        return
    lanes = [[], *lane_table(status.lanes, output.width)] if status.lanes else []
    output.draw([text("queue: ") + state_mark(view, status), *summary_lines(view, status, output.width), *lanes])


@app.command()
def batches(
    context: typer.Context,
    last: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many to list.")] = 50,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the unfinished batches, oldest first, and then the latest of the rest."""
    config, output = fleet_of(context, fleet), Output(as_json)
    view, _ = _read(config)
    output.label_if_simulated(view)
    found = ask(config, lambda client: client.queue.batches(BatchesQuery(last)))
    if as_json:
        print_json({"batches": found})
    elif found:  # at full width, since a cut id is of no use
        output.draw(
            table(_BATCH_HEADINGS, [_row(batch, view.at) for batch in found], UNFOLDED_COLUMNS, right=range(4, 9))
        )
    else:
        output.say("The queue holds no batch.")


@app.command()
@with_manner()
def pause(
    context: typer.Context,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Start no more items. Batches are still accepted."""
    change_queue(fleet_of(context, fleet), QueueChange(QueueVerb.PAUSE), manner)


@app.command()
@with_manner()
def resume(
    context: typer.Context,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """End a pause."""
    change_queue(fleet_of(context, fleet), QueueChange(QueueVerb.RESUME), manner)


@app.command()
@with_manner()
def throttle(
    context: typer.Context,
    items: Annotated[str, typer.Argument(metavar="N|off", help="The most items that run at once, in the fleet.")],
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Limit the items that run at once."""
    most = parsed(parse_throttle, items, "N|off")
    change_queue(fleet_of(context, fleet), QueueChange(QueueVerb.THROTTLE, most), manner)


@app.command()
@with_manner()
def cancel(
    context: typer.Context,
    batch: Annotated[str, typer.Argument(metavar="ID", help="The batch's request_id.")],
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Cancel any tenant's batch."""
    config, query = fleet_of(context, fleet), BatchesQuery(id=batch)
    plausible = 0 < len(batch) <= _LONGEST_ID_CHARS and batch.isascii()
    if not (found := ask(config, lambda client: client.queue.batches(query)) if plausible else []):
        raise StokerError(f"there is no batch {batch[:_LONGEST_ID_CHARS]!r}; `stoker queue batches` lists them")
    if found[0].ended_at is not None:
        raise StokerError(f"nothing was changed: batch {batch} is {found[0].state} already")
    change_queue(config, QueueChange(QueueVerb.CANCEL, batch=batch), manner)


def change_queue(config: FleetConfig, change: QueueChange, manner: Manner) -> None:
    view, status = _read(config)
    refuse_if_watching(view.watch_only)
    Output(manner.as_json).label_if_simulated(view)
    if manner.agrees_to(preview_queue_change(status, change)):
        ask(config, lambda client: client.queue.change(change))
    manner.conclude({"change": change}, "Done.")


def _read(config: FleetConfig) -> tuple[FleetView, QueueStatus]:
    view = read_view(config)
    if view.queue is None:
        raise StokerError(f"{lead_problem(view) or f'The lead ({view.lead_id}) has no queue yet'}. It keeps the queue")
    return view, view.queue


def _row(batch: BatchSummary, now: float) -> list[Line]:
    counts = (f"{number:,}" for number in (batch.items, batch.succeeded, batch.failed, batch.running))
    return list(
        map(text, (batch.id, batch.tenant, batch.model, batch.state, *counts, duration(now - batch.created_at)))
    )
