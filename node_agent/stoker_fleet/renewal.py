"""How an agent is given a new fleet file or new code, and how its gateway is drained."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker_fleet.operation import Actor

PLAN_PATH = "/v1/renewal/plan"
START_PATH = "/v1/renewal/start"
PROGRESS_PATH = "/v1/renewal/progress"
GATEWAY_DRAIN_PATH = "/v1/gateway/drain"
MAX_TEXT_BYTES = 2**19  # escaped, it must fit in the body of a call to an agent
DEFAULT_DRAIN_S = 300.0
DEFAULT_SETTLE_S = 5.0

Seconds = Annotated[float, Meta(ge=0, le=3600)]


class Renewal(Struct, frozen=True, forbid_unknown_fields=True):
    text: str | None = None  # of the new fleet file; None keeps the file, and takes up the code that is installed
    keep_workers: bool = False  # on the code that they run
    drain_s: Seconds = DEFAULT_DRAIN_S
    settle_s: Seconds = DEFAULT_SETTLE_S  # for a load balancer to notice a failing `/health`
    force: bool = False  # go on after `drain_s`, whatever is still running
    actor: Actor = ""


class NodePlan(Struct, frozen=True):
    node: str
    needed: bool  # false if it already runs that text
    nodes: dict[str, str]  # each agent's URL, by node id, in the file that it runs
    changes: list[str] = []  # from that file to the new one
    restarts: list[str] = []  # workers, here and below
    starts: list[str] = []
    stops: list[str] = []
    ends_gateway: bool = False
    leaves: bool = False  # the new file does not have it


class Progress(Struct, frozen=True):
    life: str  # changes whenever the agent starts, which its process id does not
    error: str | None = None  # why the last renewal was called off


class GatewayDrain(Struct, frozen=True, forbid_unknown_fields=True):
    drained: bool
    actor: Actor = ""
