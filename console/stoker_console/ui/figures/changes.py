"""The last thing that someone did to the fleet."""

from dataclasses import dataclass

from stoker_console.formatting import percent
from stoker_console.ui.figures.lead import canary_share, operations_of
from stoker_fleet.event import Event
from stoker_fleet.incident import TRIAGE_PREFIX
from stoker_fleet.operation import Operation, OperationState
from stoker_fleet.view import FleetView


@dataclass(frozen=True)
class LastChange:
    at: float  # Unix time
    actor: str
    what: str
    state: str | None = None  # unless it is simply done
    failed: bool = False


def last_change(view: FleetView) -> LastChange | None:
    """An operation that is under way outranks the orders that it gives, and a canary outranks all."""
    operations = operations_of(view)
    if running := [each for each in operations if each.ended_at is None]:
        return _of_operation(
            view, max(running, key=lambda each: (bool(canary_share(view, each.change.model)), each.id))
        )
    last = max(operations, key=lambda each: each.ended_at or 0.0, default=None)
    asked = (event for node in view.nodes if node.status for event in node.status.events if event.actor)
    changes = (event for event in asked if not event.text.startswith(TRIAGE_PREFIX))
    event = max(changes, key=lambda each: each.at, default=None)
    if last and (event is None or event.at <= (last.ended_at or 0.0) or _tells_of(event, last)):
        return _of_operation(view, last)
    if event is None:
        return None
    actor = event.actor or ""
    return LastChange(event.at, actor, f"{event.subject}: {event.text.replace(f' by {actor}', '', 1)}")


def _tells_of(event: Event, operation: Operation) -> bool:
    """The journal's line about an operation's end is written just after it."""
    return event.text.startswith(f"operation {operation.id} ")


def _of_operation(view: FleetView, operation: Operation) -> LastChange:
    state = None if operation.state is OperationState.DONE else str(operation.state)
    if operation.state is OperationState.RUNNING and (share := canary_share(view, operation.change.model)):
        state = f"canary at {percent(share)}"
    at, failed = operation.ended_at or operation.started_at, operation.state is OperationState.FAILED
    return LastChange(at, operation.actor, operation.summary, state, failed)
