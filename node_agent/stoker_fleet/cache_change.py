"""What an operator can ask of the KV cache."""

from enum import StrEnum

from msgspec import Struct

from stoker_core.cache_report import TierName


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
