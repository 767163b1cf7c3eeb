"""Changes that go straight to a node's agent, so they work without the lead."""

from dataclasses import replace

from stoker_console.node_actions import send_actions, subject_of_remedy
from stoker_console.ui.asking import Asking, in_a_worker
from stoker_fleet.action import Action, Verb
from stoker_fleet.previews.direct import DISRUPTIVE_VERBS, Subject, plan_actions, stranded_model, subjects_by_name
from stoker_fleet.state import Pin
from stoker_fleet.view import FleetView


class NodeControls(Asking):
    @in_a_worker
    async def act(self, verb: Verb, names: list[str]) -> None:
        """On workers or nodes, under one preview. A cordon or a pin that all of them have is lifted."""
        view = self._source.view()
        if not (subjects := self._subjects(view, names)):
            return
        held = {node.id for node in view.nodes if node.status and node.status.cordoned}
        if verb is Verb.CORDON and all(worker.cordoned if worker else node in held for node, worker in subjects):
            verb = Verb.UNCORDON
        elif verb is Verb.PIN and all(worker and worker.pin in (Pin.PINNED, Pin.MOVED) for _, worker in subjects):
            verb = Verb.UNPIN
        if verb is Verb.UNCORDON:  # a worker cannot leave its node's cordon alone
            subjects = [(node, None if node in held else worker) for node, worker in subjects]
        await self._act(view, verb, subjects)

    async def _act_as_told(self, action: Action, reason: str) -> None:
        view = self._source.view()
        await self._act(view, action.verb, [subject_of_remedy(view, action)], reason)

    async def _act(self, view: FleetView, verb: Verb, subjects: list[Subject], reason: str | None = None) -> None:
        actions, preview = plan_actions(view, verb, subjects)
        if verb in DISRUPTIVE_VERBS and not preview.name_to_type:
            names = {action.worker or action.node for action in actions}
            targets = [worker for worker in view.workers if worker.id in names or worker.node in names]
            whole_fleet = view.name if 1 < len(targets) == len(view.workers) else None
            preview = replace(preview, name_to_type=stranded_model(view, targets) or whole_fleet)
        if len(actions) == 1:
            them, done = "it", f"Asked {actions[0].node} to {verb} {actions[0].worker or 'itself'}"
        else:
            them, done = f"all {len(actions)}", f"Asked to {verb} all {len(actions)}"
        if await self._agrees(verb.capitalize(), f"Yes, {verb} {them}", preview, reason):
            await self._call(send_actions(self._source, actions), done, f"Cannot {verb}")

    def _subjects(self, view: FleetView, names: list[str]) -> list[Subject]:
        """None at all if any has gone: the rest are not what the operator chose."""
        known = subjects_by_name(view)
        if gone := next((name for name in names if name not in known), None):
            self.tell(f"{gone} has left the fleet", "warning")
            return []
        return [known[name] for name in names]
