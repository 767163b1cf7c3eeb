"""What can be done to a worker. The console's keys, the previews and the remedies all ask here."""

from stoker_core.errors import StokerError
from stoker_core.external import Ability
from stoker_fleet.action import Verb
from stoker_fleet.state import WorkerStatus
from stoker_fleet.view import FleetView

ONLY_WATCHED = "this fleet only watches its servers, and changes nothing"

_LACKS = {
    Ability.RESTART: "is an adopted server, which Stoker does not restart",
    Ability.ROLE: "is a server whose role Stoker cannot change",
    Ability.RELOAD: "is a server whose weights Stoker cannot change",
}


def refuse_if_watching(watch_only: bool) -> None:
    if watch_only:
        raise StokerError(ONLY_WATCHED)


def refusal(view: FleetView, worker: WorkerStatus, deed: Verb | Ability) -> str | None:
    """Why not, if it cannot. While an adapter has not said what it can do, that is for its agent to judge."""
    if view.watch_only:
        return ONLY_WATCHED
    if not worker.external:
        return None
    if deed is Verb.RECLAIM:
        return f"{worker.id} is another engine's server, which keeps its own KV"
    ability = Ability.RESTART if deed is Verb.RESTART else deed
    server = worker.report.external if worker.report else None
    if isinstance(ability, Ability) and server and ability not in server.abilities:
        return f"{worker.id} {_LACKS[ability]}"
    return None


def model_refusal(view: FleetView, model: str, ability: Ability) -> str | None:
    """For a change that reaches all of its workers."""
    reasons = (refusal(view, worker, ability) for worker in view.workers if worker.model == model)
    return next(filter(None, reasons), None)


def is_external(view: FleetView, model: str) -> bool:
    return any(worker.external for worker in view.workers if worker.model == model)
