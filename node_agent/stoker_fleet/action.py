"""What an operator can ask of one node or worker."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.operation import Actor


class Verb(StrEnum):
    CORDON = "cordon"
    UNCORDON = "uncordon"
    DRAIN = "drain"
    RESTART = "restart"
    PIN = "pin"
    UNPIN = "unpin"
    RECLAIM = "reclaim"  # leaked KV blocks


class Action(Struct, frozen=True, forbid_unknown_fields=True):
    verb: Verb
    node: str
    worker: str | None = None  # None: the whole node
    incarnation: int | None = None  # refuse if the worker has restarted since
    drain_s: Annotated[float, Meta(ge=0, le=3600)] = 0.0  # how long a restart waits for streams to leave
    actor: Actor = ""
