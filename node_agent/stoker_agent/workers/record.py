"""What a node remembers of one worker. Its processes are started and stopped to match."""

from msgspec import Struct

from stoker_core.protocol import Role
from stoker_fleet.cache_change import DeviceResize
from stoker_fleet.state import Pin, Replacement
from stoker_fleet.stored import Version


class Posting(Struct, frozen=True):
    """What one process runs, through any number of restarts."""

    model: str
    origin: str  # that model's source in the fleet file
    version: Version | None = None  # None until it has loaded whatever `origin` holds
    generation: int = 0


class Succession(Struct, frozen=True):
    key: str
    posting: Posting
    beside: bool
    drain_s: float
    drain_deadline: float | None = None  # Unix time; set once the old process of a swap is told to leave
    vacated: bool = False  # it has left
    gateways: int = 0  # that it had before it was told to


class Addition(Struct, frozen=True):
    model: str  # that it took its settings from
    role: Role
    device: str
    actor: str


class WorkerRecord(Struct, frozen=True):
    configured: str  # its model in the fleet file, or "" if it is not there
    current: Posting
    succession: Succession | None = None
    failure: Replacement | None = None  # of the last succession
    leaving: tuple[Posting, ...] = ()
    generations: int = 1  # that have been given out
    earlier_incarnations: int = 0  # of the generations before `current`
    pin: Pin | None = None
    addition: Addition | None = None
    retiring: bool = False
    retired: bool = False
    resize: DeviceResize | None = None
