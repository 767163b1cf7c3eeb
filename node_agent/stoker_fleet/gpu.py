"""What a node knows of its GPUs. None always means unknown."""

from enum import StrEnum

from msgspec import Struct

GPU_GUARD = "the GPU guard"  # the actor of the cordons that an agent makes by itself


class Recovery(StrEnum):
    """What NVIDIA advises after an Xid, from least to most."""

    NONE = "none"
    UNKNOWN = "unknown"
    RESTART_WORKER = "restart the worker"
    CHECK_NVLINK = "check the NVLinks"
    RESET_GPU = "reset the GPU"
    RESTART_HOST = "restart the host"

    @property
    def rank(self) -> int:
        return list(Recovery).index(self)

    @property
    def needs_a_person(self) -> bool:
        """Before the GPU can be used again. Its agent cordons and halts its workers."""
        return self in (Recovery.RESET_GPU, Recovery.RESTART_HOST)


class Xid(Struct, frozen=True):
    code: int
    at: float  # Unix time
    meaning: str
    recovery: Recovery


class GpuProcess(Struct, frozen=True):
    pid: int  # the host's, which differs inside a container
    memory_bytes: int | None


class GpuStatus(Struct, frozen=True, gc=False):
    index: int
    uuid: str | None = None
    name: str | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    utilisation_percent: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: int | None = None
    error: str | None = None
    workers: list[str] = []  # those placed on it, running or not
    throttled_by: list[str] | None = None  # every reason for low clocks, harmless ones too
    slowed: bool = False  # by heat, the hardware or the power brake
    ecc_corrected: int | None = None  # since the driver loaded
    ecc_uncorrected: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    nvlinks: int | None = None
    nvlinks_up: int | None = None
    nvlink_errors: int | None = None
    xids: list[Xid] = []  # the latest of each code, oldest first
    recovery: Recovery = Recovery.NONE  # what it needs now
    fault: str | None = None  # why it needs that, such as "Xid 79, fallen off the bus"
    lost: bool = False  # the driver cannot reach it
    driver_verdict: Recovery | None = None
    device: str | None = None  # "cuda:N", as a worker names it; None if workers cannot see it
    pci_address: str | None = None
    memory_reserved_bytes: int | None = None  # the driver's part of `memory_used_bytes`
    energy_j: float | None = None  # since the driver loaded
    processes: list[GpuProcess] = []

    @property
    def key(self) -> str:
        """Indices shift when a GPU goes missing."""
        return self.uuid or f"#{self.index}"
