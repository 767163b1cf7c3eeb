"""What the lead tells a node's agent. Each states an end, so that it is safe to repeat."""

from msgspec import Struct

from stoker_core.protocol import Role
from stoker_fleet.release import Release
from stoker_fleet.stored import Version


class Fetch(Struct, frozen=True, tag=True):
    key: str
    source: str
    version_id: str | None = None  # fail if the source holds another


class StopFetch(Struct, frozen=True, tag=True):
    key: str


class Publish(Struct, frozen=True, tag=True):
    release: Release


class Assign(Struct, frozen=True, tag=True):
    """Have a worker run this version, which its node has fetched. Naming what it runs calls a replacement off."""

    key: str  # an attempt that failed is not made again under the same key
    worker: str
    model: str
    version: Version
    beside: bool  # else the old process must leave before the new one loads
    drain_s: float


class SetRole(Struct, frozen=True, tag=True):
    worker: str
    role: Role


class AddWorker(Struct, frozen=True, tag=True):
    worker: str
    model: str
    version: Version
    role: Role
    device: str


class Retire(Struct, frozen=True, tag=True):
    worker: str
    undo: bool = False  # if its process still runs


Instruction = Fetch | StopFetch | Publish | Assign | SetRole | AddWorker | Retire


class Order(Struct, frozen=True):
    epoch: int  # rises with each start of a lead; a node refuses one below the highest that it has seen
    actor: str
    instruction: Instruction | None = None  # None only announces the epoch
