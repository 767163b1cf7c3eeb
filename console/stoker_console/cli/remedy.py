"""`stoker incidents fix`: a remedy is previewed, confirmed and awaited as its own command would be."""

from stoker_console.cli.actions import act
from stoker_console.cli.cache import change_cache
from stoker_console.cli.changes import carry_out_change
from stoker_console.cli.manner import Manner
from stoker_console.cli.queue import change_queue
from stoker_console.node_actions import subject_of_remedy
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig
from stoker_fleet.incident import Incident
from stoker_fleet.incident_text import remedy_text
from stoker_fleet.view import FleetView


def apply_remedy(config: FleetConfig, view: FleetView, incident: Incident, manner: Manner) -> None:
    remedy = incident.remedy
    if incident.closed_at is not None:
        raise StokerError(f"{incident.id} has closed, so it needs no remedy")
    if not remedy.has_fix:
        raise StokerError(f"{incident.id} takes a person: {remedy_text(remedy)}")
    manner.say(f"For {incident.id}: {incident.summary}")
    if remedy.action:
        act(config, view, remedy.action.verb, [subject_of_remedy(view, remedy.action)], manner)
    elif remedy.change:
        carry_out_change(config, remedy.change, manner)
    elif remedy.cache_change:
        change_cache(config, remedy.cache_change, manner)
    elif remedy.queue_change:
        change_queue(config, remedy.queue_change, manner)
