"""Cordon, drain, restart and the like, as the console and the command line both plan and send them."""

from collections.abc import Sequence

from stoker_core.errors import StokerError
from stoker_fleet.action import Action
from stoker_fleet.client.agents import each, listed
from stoker_fleet.previews.direct import Subject, subjects_by_name
from stoker_fleet.view import FleetSource, FleetView


def subject_of_remedy(view: FleetView, action: Action) -> Subject:
    """Raises `StokerError` unless it is still the process that the remedy was worked out for."""
    target = action.worker or action.node
    if (subject := subjects_by_name(view).get(target)) is None:
        raise StokerError(f"{target} has left the fleet")
    if (worker := subject[1]) and action.incarnation not in (None, worker.incarnation):
        raise StokerError(f"{target} has restarted since this remedy was worked out")
    return subject


async def send_actions(source: FleetSource, actions: Sequence[Action]) -> None:
    taken, failures = await each(map(source.act, actions))
    if failures:
        raise StokerError((f"only {len(taken)} of {len(actions)} were asked: " if taken else "") + listed(failures))
