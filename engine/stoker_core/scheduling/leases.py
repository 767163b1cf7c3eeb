"""Blocks kept for another worker to pull."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice, takewhile

from stoker_core.cache_report import LeaseReport
from stoker_core.scheduling.cache import Pin

LEASE_S = 30.0
REPORTED_LEASES = 3


class LeaseError(Exception):
    """The blocks asked for are not on offer."""


@dataclass(frozen=True)
class _Lease:
    pin: Pin
    fingerprint: bytes
    expires_at_s: float


class Leases:
    """Release and expiry may come in any order, and more than once; the blocks go back exactly once."""

    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}  # all last equally long, so the oldest expires first
        self.expired = 0

    def __len__(self) -> int:
        return len(self._leases)

    def __contains__(self, lease_id: str) -> bool:
        return lease_id in self._leases

    def next_expiry_s(self, after_s: float) -> float | None:
        return next((lease.expires_at_s for lease in self._leases.values() if lease.expires_at_s > after_s), None)

    def pins(self, now_s: float) -> list[Pin]:
        """Of those that have time left."""
        return [lease.pin for lease in self._leases.values() if lease.expires_at_s > now_s]

    def oldest(self, now_s: float, has_owner: Callable[[str], bool]) -> list[LeaseReport]:
        return [
            LeaseReport(
                lease_id,
                round(now_s - lease.expires_at_s + LEASE_S, 1),
                len(lease.pin.blocks[0]),
                expired=lease.expires_at_s <= now_s,
                owner_gone=not has_owner(lease_id),
            )
            for lease_id, lease in islice(self._leases.items(), REPORTED_LEASES)
        ]

    def grant(self, lease_id: str, pin: Pin, fingerprint: bytes, now_s: float) -> None:
        self._leases[lease_id] = _Lease(pin, fingerprint, now_s + LEASE_S)

    def pin(self, lease_id: str, fingerprint: bytes, first_block: int, block_count: int) -> Pin:
        """Hold some of a lease's blocks while they are read, even if the lease ends meanwhile."""
        lease = self._leases.get(lease_id)
        if lease is None:
            raise LeaseError("the lease has expired or was released")
        if lease.fingerprint != fingerprint:
            raise LeaseError("the lease is for other tokens, weights or another KV format")
        if first_block < 0 or block_count < 1 or first_block + block_count > len(lease.pin.blocks[0]):
            raise LeaseError("the lease does not cover those blocks")
        total = len(lease.pin.blocks[0])
        if any(first_block < total - len(blocks) < first_block + block_count for blocks in lease.pin.blocks):
            raise LeaseError("those blocks run from a finished chunk into the last")
        return lease.pin.part(first_block, block_count)

    def release(self, lease_id: str) -> None:
        if lease := self._leases.pop(lease_id, None):
            lease.pin.release()

    def expire(self, now_s: float) -> list[str]:
        expired = self._overdue(now_s)
        for lease_id in expired:
            self.release(lease_id)
        self.expired += len(expired)
        return expired

    def revoke_overdue(self, now_s: float) -> list[str]:
        """For when expiry has failed: no pull can use them any more, and their blocks are left to the audit."""
        overdue = self._overdue(now_s)
        for lease_id in overdue:
            del self._leases[lease_id]
        return overdue

    def _overdue(self, now_s: float) -> list[str]:
        return list(takewhile(lambda lease_id: self._leases[lease_id].expires_at_s <= now_s, self._leases))
