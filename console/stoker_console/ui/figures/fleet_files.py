"""Whether every agent runs the same fleet file."""

from stoker_core.words import named
from stoker_fleet.view import FleetView

_MOST_NAMED = 5


def file_problem(view: FleetView) -> str | None:
    """The file that was saved last counts as current. The reader's own may be the old one, and so may most nodes'."""
    statuses = (node.status for node in view.nodes if node.status and not node.stale)
    stamps = {status.id: status.fleet_file for status in statuses if status.fleet_file}
    if not stamps:
        return None
    newest = max(stamps, key=lambda node: stamps[node].saved_at)
    if not (behind := [node for node, stamp in stamps.items() if stamp.digest != stamps[newest].digest]):
        return None
    subject = f"{named(behind, _MOST_NAMED)} {'runs' if len(behind) == 1 else 'run'}"
    return f"{subject} an older fleet file than {newest}: run `stoker apply` with the current one"
