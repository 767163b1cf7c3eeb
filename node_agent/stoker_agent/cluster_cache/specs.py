"""What an agent tells its parts of the store, and what they answer."""

from msgspec import Struct

from stoker_core.launch import WireChoice

HEALTH_PATH = "/health"  # Mooncake's master serves it beside its metrics, and a storage process does likewise
METRICS_PORT_PARAMETER = "metrics_port"  # tells a storage process where the master on its node has them
CLIENT_TTL_S = 5  # how long an agent's master keeps a silent storage process
MOONCAKE_CLIENT_TTL_S = 10  # assumed of anybody else's


class MasterSpec(Struct, frozen=True):
    address: str
    offloads: bool


class StorageSpec(Struct, frozen=True):
    master: str
    host: str
    wire: WireChoice
    memory_bytes: int
    ssd_bytes: int
    folder: str
    own_master: bool  # an agent of this fleet runs it
    beside_master: bool  # they stop together


class Health(Struct, frozen=True):
    service_ready: bool = True  # Mooncake's name
    waiting_for: str | None = None
    wants_restart: bool = False  # its SSD can be emptied only before it joins the store
