"""Cordon, drain and restart, on screens where the subject may be a worker or a node."""

from textual.binding import Binding


def subject_bindings(screen: str, whose: str) -> list[Binding]:
    """The screen needs `action_change_state(verb)`."""
    return [
        Binding(key, f"change_state('{verb}')", verb, tooltip=f"{verb} {whose}", id=f"{screen}.{verb}")
        for key, verb in (("R", "restart"), ("D", "drain"), ("C", "cordon"))
    ]
