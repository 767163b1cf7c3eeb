"""`stoker incidents fix`: a remedy is previewed, confirmed and awaited as its own command would be."""

import asyncio

from stoker_console.cli.actions import carry_out_actions
from stoker_console.cli.cache import change_cache
from stoker_console.cli.changes import Manner, carry_out_change
from stoker_console.cli.common import confirm_preview, print_json, say, show_preview
from stoker_console.cli.queue import change_queue
from stoker_core.errors import StokerError
from stoker_fleet.action import Action
from stoker_fleet.config import FleetConfig
from stoker_fleet.incident import Incident
from stoker_fleet.incident_text import can_be_applied, remedy_text
from stoker_fleet.previews.direct import plan_actions, subjects_by_name
from stoker_fleet.view import FleetView


def apply_remedy(config: FleetConfig, view: FleetView, incident: Incident, manner: Manner) -> None:
    remedy = incident.remedy
    if incident.closed_at is not None:
        raise StokerError(f"{incident.id} has closed, so it needs no remedy")
    if not can_be_applied(remedy):
        raise StokerError(f"{incident.id} takes a person: {remedy_text(remedy)}")
    say([f"For {incident.id}: {incident.summary}"], manner.as_json)
    if remedy.action:
        _act(config, view, remedy.action, manner)
    elif remedy.change:
        carry_out_change(config, remedy.change, manner)
    elif remedy.cache_change:
        change_cache(config, remedy.cache_change, manner.dry_run, manner.yes, manner.no_wait, manner.as_json)
    elif remedy.queue_change:
        change_queue(config, remedy.queue_change, manner.dry_run, manner.yes, manner.as_json)


def _act(config: FleetConfig, view: FleetView, action: Action, manner: Manner) -> None:
    target = action.worker or action.node
    if (subject := subjects_by_name(view).get(target)) is None:
        raise StokerError(f"nothing was changed: {target} has left the fleet")
    if (worker := subject[1]) and action.incarnation not in (None, worker.incarnation):
        raise StokerError(f"nothing was changed: {target} has restarted since this remedy was worked out")
    actions, preview = plan_actions(view, action.verb, [subject])
    show_preview(preview, manner.as_json)
    if not manner.dry_run:
        confirm_preview(preview, manner.yes, manner.typed_name)
        asyncio.run(carry_out_actions(config, actions, wait=not manner.no_wait))
    if manner.as_json:
        print_json({"action": action.verb, "target": target, "dry_run": manner.dry_run})
    else:
        print("Nothing was changed." if manner.dry_run else "Asked." if manner.no_wait else "Done.")
