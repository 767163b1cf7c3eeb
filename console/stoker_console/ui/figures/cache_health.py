"""Who holds the device's KV, and which disks are full: the facts, and their words for the console and the CLI."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from stoker_console.formatting import count_of, duration, size
from stoker_console.ui.figures.workers import Worker, searched_words
from stoker_core.cache_report import LeaseReport
from stoker_core.words import counted
from stoker_fleet.known import native
from stoker_fleet.view import FleetView

_LONGEST_NAME_CHARS = 40


class Ownership(Struct, frozen=True):
    """Of the device tier."""

    active_bytes: int
    awaiting_transfer_bytes: int
    reusable_bytes: int
    ownerless_bytes: int
    capacity_bytes: int


class WorkerLease(Struct, frozen=True):
    worker: str
    lease: LeaseReport


class NodeDisk(Struct, frozen=True):
    """The disk tiers of one node's workers, which share its volumes."""

    node: str
    full: bool
    rejoining: bool
    volume_free_bytes: int | None
    write_errors: int
    checksum_failures: int


class TopWriter(Struct, frozen=True):
    tenant: str
    tokens: int  # computed, and so stored, in the gateways' last minute


def ownership(workers: Sequence[Worker]) -> Ownership | None:
    tiers = [report.kv.tiers.device for worker in workers if (report := native(worker.report))]
    if not (capacity_bytes := sum(tier.capacity_bytes for tier in tiers)):
        return None
    active, leased = sum(tier.active_bytes for tier in tiers), sum(tier.leased_bytes for tier in tiers)
    leaked, used = sum(tier.leaked_bytes for tier in tiers), sum(tier.used_bytes for tier in tiers)
    return Ownership(active, max(0, leased - leaked), max(0, used - active - leased), leaked, capacity_bytes)


def leaked_blocks(worker: Worker) -> int:
    return worker.report.kv.leaked_blocks if worker.report else 0


def oldest_lease_s(worker: Worker) -> float:
    return max((lease.age_s for lease in worker.report.kv.oldest_leases), default=0.0) if worker.report else 0.0


def oldest_leases(workers: Sequence[Worker], most: int) -> list[WorkerLease]:
    leases = [(w.status.id, lease) for w in workers if w.report for lease in w.report.kv.oldest_leases]
    return [WorkerLease(*pair) for pair in sorted(leases, key=lambda pair: -pair[1].age_s)[:most]]


def node_disks(workers: Sequence[Worker]) -> list[NodeDisk]:
    """Full ones first, then those that are rejoining, then by how little is free."""
    disks: dict[str, NodeDisk] = {}
    for worker in workers:
        if worker.report and (tier := worker.report.kv.tiers.disk).capacity_bytes:
            known = disks.get(worker.node.id) or NodeDisk(worker.node.id, False, False, None, 0, 0)
            free = [each for each in (known.volume_free_bytes, tier.volume_free_bytes) if each is not None]
            disks[known.node] = NodeDisk(
                known.node,
                known.full or tier.full,
                known.rejoining or tier.rejoining,
                min(free, default=None),
                known.write_errors + tier.write_errors,
                known.checksum_failures + tier.checksum_failures,
            )
    return sorted(
        disks.values(), key=lambda d: (not d.full, not d.rejoining, d.volume_free_bytes is None, d.volume_free_bytes)
    )


def top_writer(view: FleetView) -> TopWriter | None:
    """Across the fleet: a gateway does not count tenants by worker."""
    tokens: Counter[str] = Counter()
    for node in view.nodes:
        if not node.stale and node.status and node.status.gateway and node.status.gateway.report:
            tokens.update(node.status.gateway.report.traces.computed_by_tenant)
    return next((TopWriter(*pair) for pair in tokens.most_common(1)), None)


def cache_words(worker: Worker) -> str:
    """What the filter searches."""
    words = [searched_words(worker)]
    if report := worker.report:
        flags = {
            "expired": any(lease.expired for lease in report.kv.oldest_leases),
            "ownerless leaked": report.kv.leaked_blocks,
            "full bypassed": report.kv.tiers.disk.full,
            "rejoining": report.kv.tiers.disk.rejoining,
        }
        words += (flag for flag, is_set in flags.items() if is_set)
    return " ".join(words)


def lease_words(lease: LeaseReport) -> str:
    facts = [f"{duration(lease.age_s)} old", "expired" * lease.expired, "its peer is gone" * lease.owner_gone]
    return ", ".join(filter(None, facts))


def disk_words(disk: NodeDisk) -> list[str]:
    return [
        f"{size(disk.volume_free_bytes)} free",
        counted(disk.write_errors, "write error"),
        counted(disk.checksum_failures, "checksum failure"),
    ]


def writer_words(writer: TopWriter) -> str:
    who = f"tenant {writer.tenant[:_LONGEST_NAME_CHARS]}"
    return f"{who} writes most: {count_of(writer.tokens, 'token')} in the last minute"
