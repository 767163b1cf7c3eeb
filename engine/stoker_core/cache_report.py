"""What a worker says of its KV cache, and what its agent may ask of that. Counts run from the worker's start."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct, field

Size = Annotated[int, Meta(ge=0)]


class TierName(StrEnum):
    """From fastest to slowest."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"
    CLUSTER = "cluster"


class TierBudget(Struct, frozen=True, forbid_unknown_fields=True):
    """The sizes that can change while a worker runs. 0 turns a tier off."""

    host_bytes: Size | None = None  # None: the worker chooses
    disk_bytes: Size = 0  # this worker's share of `node_disk_bytes`
    node_disk_bytes: Size = 0  # what all of the node's workers may take together, whatever their shares say
    disk_write_bytes_per_s: Size = 0  # this worker's share; 0 is no limit


class Trim(Struct, frozen=True, forbid_unknown_fields=True):
    """Drop each tier's coldest blocks until it uses at most this much. Blocks that a request holds stay."""

    keep_bytes: dict[TierName, Size]


class TierReport(Struct, gc=False):
    """Tiers are inclusive: a block on the device is in the lower ones too, once it has been copied down."""

    used_bytes: int = 0  # active, leased and reusable
    capacity_bytes: int = 0  # 0 when the tier is off
    hit_tokens: int = 0  # of new prompts
    active_bytes: int = 0  # in use by a running request; below the device, being read
    leased_bytes: int = 0  # held, but by no request: for another worker to pull, or leaked
    written_bytes: int = 0  # came down into it; for the device, newly named blocks
    read_bytes: int = 0  # went up from it, or out to a peer
    evicted_blocks: int = 0
    evicted_idle_s: float = 0.0  # summed over those: the time from a block's last use to its eviction
    dropped_blocks: int = 0  # never reached it, because it lagged or was full
    failed_reads: int = 0  # damaged, gone or too slow; each was a miss
    declined_tokens: int = 0  # it held them, but computing them was faster
    warning: str | None = None
    full: bool = False  # its volume has no room, so writes bypass it
    volume_free_bytes: int | None = None  # of several, on the fullest
    write_errors: int = 0
    checksum_failures: int = 0  # among `failed_reads`: altered, cut short or gone
    rejoining: bool = False  # it was full, and its writes are still held back
    leaked_bytes: int = 0  # of `leased_bytes`


class Tiers(Struct, gc=False):
    device: TierReport = field(default_factory=TierReport)
    host: TierReport = field(default_factory=TierReport)
    disk: TierReport = field(default_factory=TierReport)
    cluster: TierReport = field(default_factory=TierReport)  # its sizes and evictions are the whole store's

    def __getitem__(self, name: TierName) -> TierReport:
        report: TierReport = getattr(self, name)
        return report


class PeerReport(Struct, gc=False):
    """Cached prefixes pulled from other workers. Hand-offs are not among them."""

    hit_tokens: int = 0
    read_bytes: int = 0
    failed_reads: int = 0
    declined_tokens: int = 0


class LeaseReport(Struct, frozen=True):
    id: str
    age_s: float
    blocks: int
    expired: bool  # past its time, yet still held
    owner_gone: bool  # whoever was to release it is no longer connected


class Reclaimed(Struct, frozen=True):
    blocks: int  # those that a copy is using follow when it ends
    leases: int


class KvReport(Struct, gc=False):
    total_blocks: int = 0
    held_blocks: int = 0  # by a request or a lease
    reusable_blocks: int = 0  # held by nobody, kept for the next request with that prefix
    leases: int = 0
    expired_leases: int = 0
    received_bytes: int = 0  # from other workers, for any reason
    sent_bytes: int = 0
    failed_transfers: int = 0
    tiers: Tiers = field(default_factory=Tiers)
    peers: PeerReport = field(default_factory=PeerReport)
    prompt_tokens: int = 0  # of new prompts: what the tiers' and the peers' `hit_tokens` are shares of
    token_bytes: int = 0  # the KV of one token
    budget: TierBudget = TierBudget()  # as last given
    oldest_leases: list[LeaseReport] = []  # a few
    leaked_blocks: int = 0  # of `held_blocks`: held by an expired lease, or by nothing at all
