"""Who leads a fleet that has a `store`, as its agents tell it."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.operation import Actor

LEADERSHIP_PATH = "/v1/read/leadership"
PROMOTE_PATH = "/v1/promote"
NOT_THE_LEAD = 421  # the HTTP status of a call that went to another agent, which did nothing


class Leadership(Struct, frozen=True):
    """What one agent last read of the lease."""

    lead: str = ""  # its last holder, even if it has run out
    epoch: int = 0
    acting: bool = False  # this agent leads, right now
    earlier: str = ""  # the node that this agent took the lease from
    store_error: str | None = None  # why this agent cannot read it


class Promotion(Struct, frozen=True, forbid_unknown_fields=True):
    node: Annotated[str, Meta(max_length=200)]
    actor: Actor = ""


class Spending(Struct, frozen=True):
    """What one gateway has let limited keys use in a moment, for the other gateways to count too."""

    serial: int  # from its process's start
    amounts: dict[str, dict[str, int]]  # by key id, and then by unit


def latest_lead(reports: Iterable[Leadership | None], preferred: str) -> str:
    """`preferred` is the fleet file's."""
    named = [report for report in reports if report and report.lead]
    return max(named, key=lambda report: report.epoch).lead if named else preferred
