"""Cordon, drain and restart, on screens where the subject may be a worker or a node."""

from textual.binding import Binding

from stoker_console.ui.screens.base import Desk
from stoker_fleet.action import Verb


def subject_bindings(screen: str, whose: str) -> list[Binding]:
    """The screen needs `action_change_state(verb)`."""
    return [
        Binding(key, f"change_state('{verb}')", verb, tooltip=f"{verb} {whose}", id=f"{screen}.{verb}")
        for key, verb in (("R", "restart"), ("D", "drain"), ("C", "cordon"))
    ]


def act_on_subjects(desk: Desk, verb: Verb, subjects: list[str]) -> None:
    if len(subjects) > 1:
        desk.controls.act_on_many(verb, subjects)
    elif any(node.id == subjects[0] for node in desk.source.view().nodes):
        desk.controls.act_on_node(verb, subjects[0])
    else:
        desk.controls.act(verb, subjects[0])
