"""What `stoker fault` can ask of a simulated fleet."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

FAULTS_PATH = "/v1/simulation/faults"
SLOW_STEP_FACTOR = 4
SLOW_TRANSFER_FACTOR = 100
THROTTLED_STEP_FACTOR = 2
LEAKED_SHARE = 0.9
AGENT_RESTART_S = 3.0


class FaultKind(StrEnum):
    CRASH = "crash"
    CRASH_LOOP = "crash-loop"
    STALL = "stall"
    SLOW = "slow"
    SLOW_TRANSFERS = "slow-transfers"
    FAILING_TRANSFERS = "failing-transfers"
    LEAK = "leak"
    FULL_DISK = "full-disk"
    GPU_ERROR = "gpu-error"
    ECC_ERROR = "ecc-error"
    OVERHEAT = "overheat"
    NVLINK_ERROR = "nvlink-error"
    AGENT_CRASH = "agent-crash"
    LOST_NODE = "lost-node"
    CLEAR = "clear"

    @property
    def needs_node(self) -> bool:
        return self in (FaultKind.AGENT_CRASH, FaultKind.LOST_NODE)


EFFECTS = {
    FaultKind.CRASH: "The process dies once, and its agent restarts it.",
    FaultKind.CRASH_LOOP: "The process dies, and so does each new one while it loads, until cleared.",
    FaultKind.STALL: "Its next step hangs while its listener answers, until cleared or restarted.",
    FaultKind.SLOW: f"Steps take {SLOW_STEP_FACTOR} times as long, until cleared.",
    FaultKind.SLOW_TRANSFERS: f"KV takes {SLOW_TRANSFER_FACTOR} times as long to arrive or leave, until cleared.",
    FaultKind.FAILING_TRANSFERS: "No KV arrives or leaves, until cleared.",
    FaultKind.LEAK: "Most of its free KV blocks are held by nothing, until reclaimed, cleared or restarted.",
    FaultKind.FULL_DISK: "Its disk tier takes no more writes, until trimmed, cleared or restarted.",
    FaultKind.GPU_ERROR: "Xid 79, the GPU falls off the bus: its processes die and none can start, until cleared.",
    FaultKind.ECC_ERROR: "Xid 48, uncorrected ECC error: its processes die and the GPU needs a reset, until cleared.",
    FaultKind.OVERHEAT: f"The GPU throttles, and steps take {THROTTLED_STEP_FACTOR} times as long, until cleared.",
    FaultKind.NVLINK_ERROR: "Xid 74: one of the GPU's NVLinks is down, until cleared.",
    FaultKind.AGENT_CRASH: f"The agent dies. Its workers go on, and a new agent adopts them in {AGENT_RESTART_S:g} s.",
    FaultKind.LOST_NODE: "The agent, the workers and any gateway of the node are gone, until cleared.",
    FaultKind.CLEAR: "Its faults end. A worker that its agent cordoned stays so, until `stoker uncordon`.",
}


class Fault(Struct, frozen=True, forbid_unknown_fields=True):
    kind: FaultKind
    target: Annotated[str, Meta(max_length=200)] | None  # a worker's or a node's id; None clears the whole fleet
    actor: Annotated[str, Meta(max_length=200)]
