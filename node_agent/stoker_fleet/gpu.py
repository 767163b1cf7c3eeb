"""What a node knows of its GPUs. None always means unknown."""

from enum import StrEnum

from msgspec import Struct


class Recovery(StrEnum):
    """What NVIDIA advises after an Xid, from least to most."""

    NONE = "none"
    UNKNOWN = "unknown"
    RESTART_WORKER = "restart the worker"
    CHECK_NVLINK = "check the NVLinks"
    RESET_GPU = "reset the GPU"
    RESTART_HOST = "restart the host"


class Xid(Struct, frozen=True):
    code: int
    at: float  # Unix time
    meaning: str
    recovery: Recovery


class GpuStatus(Struct, frozen=True):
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
    xids: list[Xid] = []  # the last few, oldest first
    recovery: Recovery = Recovery.NONE  # what it needs now
