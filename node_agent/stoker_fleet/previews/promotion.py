"""What handing the lead to another node would do."""

import shlex

from stoker_core.errors import StokerError
from stoker_fleet.preview import Preview
from stoker_fleet.view import FleetView


def preview_promotion(view: FleetView, node_id: str) -> Preview:
    """Raises `StokerError` if that node could not lead."""
    node = next((node for node in view.nodes if node.id == node_id), None)
    if node is None:
        raise StokerError(f"the fleet has no node {node_id!r}")
    if node.stale or node.status is None:
        raise StokerError(f"{node_id} cannot lead, since its agent is down: {node.error or 'it is silent'}")
    if node.status.leadership is None:
        raise StokerError(f"{node_id} cannot lead: its agent was started without a `store`")
    if error := node.status.leadership.store_error:
        raise StokerError(f"{node_id} cannot lead: {error}")
    command = shlex.join(["stoker", "promote", node_id])
    if node_id == view.lead_id:
        return Preview(f"{node_id} leads already", [], None, command)
    running = [each for each in (view.lead.operations if view.lead else ()) if each.ended_at is None]
    effects = [
        "Serving goes on. Operations, queued work and changes to keys pause for a moment",
        *(f"Operation #{each.id} resumes there: {each.summary}" for each in running),
        "Open incidents move too. The autopilot forgets how long its advice has held",
    ]
    return Preview(f"Hand the lead from {view.lead_id} to {node_id}", effects, None, command)
