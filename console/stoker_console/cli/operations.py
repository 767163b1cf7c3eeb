"""`stoker operations` and `stoker cancel`."""

from typing import Annotated

import typer

from stoker_console.cli.common import (
    FleetOption,
    JsonOption,
    fleet_of,
    print_json,
)
from stoker_console.cli.following import follow, require_done
from stoker_console.cli.lead import ask, read_led_fleet, read_operation
from stoker_console.cli.manner import Manner, with_manner
from stoker_console.cli.output import Output
from stoker_console.ui.figures.lead import running_operations
from stoker_console.ui.panels.operation import history_lines, operation_lines
from stoker_core.errors import StokerError
from stoker_fleet.operation import OperationState
from stoker_fleet.previews.direct import preview_cancellation
from stoker_fleet.view import FleetView

_LARGEST_ID = 2**53


def operations(
    context: typer.Context,
    operation_id: Annotated[int | None, typer.Argument(metavar="[ID]", min=1, max=_LARGEST_ID)] = None,
    following: Annotated[
        bool, typer.Option("--follow", "-f", help="Show its progress until it ends. With no ID, the running one's.")
    ] = False,
    last: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="How many to list.")] = 20,
    before: Annotated[int | None, typer.Option(metavar="ID", min=1, max=_LARGEST_ID, help="List older ones.")] = None,
    fleet: FleetOption = None,
    as_json: JsonOption = False,
) -> None:
    """List who changed the fleet, when, why and with what outcome. With an ID, show that operation's steps."""
    config = fleet_of(context, fleet)
    view, _ = read_led_fleet(config)
    output = Output(as_json)
    output.label_if_simulated(view)
    if operation_id is None and not following:
        listed = ask(config, lambda client: client.history(last, before))
        if as_json:
            print_json({"operations": listed})
        elif listed:
            output.draw(history_lines(listed, view.at, output.width))
        else:
            output.say("No operation is on record.")
        return

    chosen_id = operation_id or _the_running_one(view)
    operation = ask(config, lambda client: read_operation(client, chosen_id))
    if following:
        output.say(f"#{operation.id} {operation.summary}")
        operation = follow(config, operation, output)
    elif not as_json:
        output.draw(operation_lines(operation, output.width))
    if as_json:
        print_json(operation)
    if following:
        require_done(operation, output)


@with_manner()
def cancel(
    context: typer.Context,
    operation_id: Annotated[int, typer.Argument(metavar="ID", min=1, max=_LARGEST_ID)],
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Stop a running operation, and undo it."""
    config = fleet_of(context, fleet)
    read_led_fleet(config)
    operation = ask(config, lambda client: read_operation(client, operation_id))
    if operation.ended_at is not None:
        raise StokerError(f"operation #{operation_id} has already ended: {operation.state}")
    preview, output = preview_cancellation(operation), Output(manner.as_json)
    if manner.agrees_to(preview):
        ask(config, lambda client: client.cancel(operation_id))
        operation = ask(config, lambda client: read_operation(client, operation_id))
        if not manner.no_wait:
            operation = follow(config, operation, output)
    if manner.as_json:
        manner.conclude({"preview": preview, "operation": operation})
    if operation.state in (OperationState.DONE, OperationState.FAILED):
        cause = f": {operation.cause}" if operation.cause else ""
        raise StokerError(f"operation #{operation_id} was not cancelled, but ended as {operation.state}{cause}")
    output.say("Nothing was changed." if manner.dry_run else "Asked." if manner.no_wait else "Cancelled.")


def _the_running_one(view: FleetView) -> int:
    running = running_operations(view)
    if not running:
        raise StokerError("no operation is running")
    if len(running) > 1:
        raise StokerError(f"several are running, so give an ID: {', '.join(str(each.id) for each in running)}")
    return running[0].id
