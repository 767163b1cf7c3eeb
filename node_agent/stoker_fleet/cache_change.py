"""What an operator can ask of the KV cache."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from stoker_core.cache_report import KvReport, Size, TierName
from stoker_core.errors import StokerError
from stoker_fleet.operation import Actor
from stoker_fleet.sizes import MAX_SIZE_BYTES

LOCAL_TIERS = (TierName.DEVICE, TierName.HOST, TierName.DISK)
TRIM_TIMEOUT_S = 30.0  # for one worker


class CacheVerb(StrEnum):
    RESIZE = "resize"
    TRIM = "trim"
    FLUSH = "flush"


class CacheChange(Struct, frozen=True, forbid_unknown_fields=True):
    verb: CacheVerb
    target: str | None = None  # a worker or a node; None: the whole fleet
    tier: TierName | None = None  # None: each worker's device, host and disk. A resize needs one
    size_bytes: int | None = None  # resize: the new capacity of each worker's tier, or of each node's disk tier
    keep_share: float = 0.5  # trim: how much of what each tier holds is left

    @property
    def tiers(self) -> tuple[TierName, ...]:
        return (self.tier,) if self.tier else LOCAL_TIERS

    @property
    def restarts(self) -> bool:
        return self.verb is CacheVerb.RESIZE and self.tier is TierName.DEVICE

    def covers(self, node_id: str, worker_id: str | None = None) -> bool:
        return self.target in (None, node_id, worker_id)

    def kept_bytes(self, used_bytes: int) -> int:
        """What a trim or a flush leaves of a tier."""
        return int(used_bytes * self.keep_share) if self.verb is CacheVerb.TRIM else 0

    def check(self) -> None:
        """Raises `StokerError` if it makes no sense in any fleet."""
        if self.tier is TierName.CLUSTER and self.verb is not CacheVerb.FLUSH:
            raise StokerError("the cluster tier can only be flushed; the fleet file's [cluster_cache] sets its size")
        if self.tier is TierName.CLUSTER and self.target:
            raise StokerError(f"the cluster tier is the whole fleet's, so it cannot be flushed for {self.target} alone")
        if self.verb is CacheVerb.TRIM and not 0 <= self.keep_share < 1:
            raise StokerError("a trim keeps a share from 0 to below 100%")
        if self.verb is not CacheVerb.RESIZE:
            return
        if self.tier is None or self.size_bytes is None or not 0 <= self.size_bytes <= MAX_SIZE_BYTES:
            raise StokerError("a resize needs a tier (device, host or disk) and a size")
        if self.tier is TierName.DEVICE and self.size_bytes == 0:
            raise StokerError("only the lower tiers can be turned off")


class CacheOrder(Struct, frozen=True, forbid_unknown_fields=True):
    """A change as each node that it touches gets it. The node does its own part."""

    change: CacheChange
    key: Annotated[str, Meta(max_length=64)] = ""  # the same at every node
    actor: Actor = ""
    sizes: dict[str, Size] = {}  # of a resized tier, by worker or for disk by node, as they will be across the fleet
    check_only: bool = False


class ResizeStage(StrEnum):
    QUEUED = "queued"
    RESTARTING = "restarting"
    DONE = "done"
    FAILED = "failed"  # the worker keeps the size that it had
    SKIPPED = "skipped"  # because another failed


class DeviceResize(Struct, frozen=True):
    """The last one asked of a worker."""

    key: str
    size_bytes: int
    stage: ResizeStage = ResizeStage.QUEUED
    incarnation: int = 0  # of the process that its restart replaces
    error: str | None = None

    @property
    def unfinished(self) -> bool:
        return self.stage in (ResizeStage.QUEUED, ResizeStage.RESTARTING)


def pool_has_size(kv: KvReport, size_bytes: int) -> bool:
    """A device tier is a whole number of blocks."""
    capacity_bytes = kv.tiers.device.capacity_bytes
    return 0 <= size_bytes - capacity_bytes < capacity_bytes / max(1, kv.total_blocks)
