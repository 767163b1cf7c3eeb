"""Fixes, each with the command that does the same."""

from stoker_fleet.abilities import is_external, refusal
from stoker_fleet.action import Action, Verb
from stoker_fleet.diagnosis.scene import Scene
from stoker_fleet.incident import Remedy
from stoker_fleet.operation import Rebalance, Rollback, Scale
from stoker_fleet.preview import command
from stoker_fleet.previews.direct import advised_command
from stoker_fleet.state import WorkerStatus


def if_supported(scene: Scene, remedy: Remedy) -> Remedy:
    """A fix that would be refused is left to a person, with no key and no command."""
    view, action, change = scene.view, remedy.action, remedy.change
    if action:
        workers = [each for each in view.workers if each.node == action.node and action.worker in (None, each.id)]
        refused = bool(workers) and all(refusal(view, each, action.verb) for each in workers)
    else:
        refused = isinstance(change, Scale) and is_external(view, change.model)
    return Remedy(remedy.text) if refused or (remedy.has_fix and view.watch_only) else remedy


def on_worker(text: str, verb: Verb, worker: WorkerStatus) -> Remedy:
    """For any process of it."""
    return Remedy(text, command(verb.value, worker.id), action=Action(verb, worker.node, worker.id))


def on_process(text: str, verb: Verb, worker: WorkerStatus) -> Remedy:
    """Refused if the worker has restarted since."""
    action = Action(verb, worker.node, worker.id, worker.incarnation or None)
    return Remedy(text, command(verb.value, worker.id), action=action)


def on_node(text: str, verb: Verb, node_id: str) -> Remedy:
    return Remedy(text, command(verb.value, node_id), action=Action(verb, node_id))


def resize_pools(scene: Scene, text: str, change: Rebalance | Scale) -> Remedy:
    return Remedy(text, advised_command(change, scene.has_several_models), change=change)


def roll_back(scene: Scene, text: str, model: str, version_id: str) -> Remedy:
    words = ["--name", model] if scene.has_several_models else []
    return Remedy(text, command("rollback", *words), change=Rollback(model, away_from=version_id))
