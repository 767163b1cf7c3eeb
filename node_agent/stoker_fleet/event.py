"""A line of a node's journal."""

from msgspec import Struct

FLEET_FILE = "fleet file"  # the actor of a change that an agent found there as it started


class Event(Struct, frozen=True, omit_defaults=True):
    """A start, an exit, a role change."""

    id: int  # rises within a node
    at: float  # Unix time
    subject: str
    text: str
    actor: str | None = None  # who asked for it, if it is a change that someone asked for


def by(actor: str) -> str:
    """The end of a line of the journal."""
    return f" by {actor}" if actor else ""
