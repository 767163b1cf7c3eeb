"""Hands items to gateways, and takes their outcomes."""

import heapq
import math
import secrets
from typing import NamedTuple

import msgspec

from stoker_agent.queue.records import LEASED, Records
from stoker_agent.queue.shelf import Shelf
from stoker_fleet.queue import BatchState
from stoker_fleet.queue_wire import CARRIED_BYTES, LEASE_S, Ending, Grant, LeasedItem, Outcome, Pull

MAX_ATTEMPTS = 3  # that end in a fault
_FAULT_PAUSE_S = 2.0  # it doubles
_RETURN_PAUSE_S = 1.0
_FREE_LOSSES = 3  # of leases; after these, the item may be what brings gateways down, so it is tried ever more rarely
ALONE_AFTER_LOSSES = 9  # a gateway holds one such item at most, so that none fails for having been leased with another
MAX_LOSSES = 12
_STOPS_GATEWAYS = msgspec.json.encode(
    {"code": 5001, "message": f"A gateway was lost {MAX_LOSSES} times while running this request, so it is given up."}
)


class _Waiting(NamedTuple):
    id: int
    batch: int
    position: int
    losses: int


class Leases:
    """An outcome counts only under the item's present lease, so a late or repeated one changes nothing.

    Leases are stored, and their clocks are not: a lead that comes back gives every holder `LEASE_S` to call.
    """

    def __init__(self, records: Records, shelf: Shelf) -> None:
        self._records, self._shelf = records, shelf
        self._heard_s: dict[str, float] = {}

    def pull(self, pull: Pull, now: float, monotonic_s: float) -> Grant:
        self._heard_s[pull.gateway] = monotonic_s
        for outcome in pull.outcomes:
            self._take(outcome, now)
        held, holding = self._held_by(pull.gateway), set(pull.holding)
        for lease in held - holding:
            if pull.missed_grant:
                self._release(lease, 0.0)
            else:  # it has restarted
                self._lose(lease, now)
        grant, settings = Grant(revoked=sorted(holding - held)), self._records.settings()
        if settings.paused_by is None and any(pull.wanted.values()) and not self._shelf.is_full():
            query = f"SELECT lane, count(*) FROM {LEASED} WHERE lease IS NOT NULL GROUP BY lane"
            running = dict(self._records.rows(query))
            self._fill(grant, pull, running, (settings.throttle or math.inf) - sum(running.values()), now)
        return grant

    def expire(self, now: float, monotonic_s: float) -> None:
        for (holder,) in self._records.rows(f"SELECT DISTINCT holder FROM {LEASED} WHERE lease IS NOT NULL"):
            if monotonic_s - self._heard_s.setdefault(holder, monotonic_s) > LEASE_S:
                for lease in self._held_by(holder):
                    self._lose(lease, now)

    def restart_clocks(self) -> None:
        """After the store has failed: holders that called meanwhile went unheard."""
        self._heard_s.clear()

    def _held_by(self, holder: str) -> set[int]:
        query = f"SELECT lease FROM {LEASED} WHERE lease IS NOT NULL AND holder = ?"
        return {lease for (lease,) in self._records.rows(query, holder)}

    def _take(self, outcome: Outcome, now: float) -> None:
        for item_id, faults in self._records.rows("SELECT id, faults FROM pending WHERE lease = ?", outcome.lease):
            if outcome.ending is Ending.RETURNED:
                self._release(outcome.lease, now + _RETURN_PAUSE_S)
            elif outcome.ending is Ending.FAULTED and faults + 1 < MAX_ATTEMPTS:
                self._release(outcome.lease, now + _FAULT_PAUSE_S * 2**faults, faults=1)
            else:
                tokens = outcome.tokens if outcome.ending is Ending.SUCCEEDED else None
                self._shelf.settle(item_id, outcome.content, tokens, now)

    def _lose(self, lease: int, now: float) -> None:
        ((item_id, losses),) = self._records.rows("SELECT id, losses FROM pending WHERE lease = ?", lease)
        if losses + 1 >= MAX_LOSSES:
            self._shelf.settle(item_id, _STOPS_GATEWAYS, None, now)
            return
        # The spread parts an item that crashes gateways from those that were only leased with it.
        pause_s = 2.0 ** (losses - _FREE_LOSSES) * (0.5 + lease % 1000 / 2000)
        self._release(lease, now + pause_s if losses >= _FREE_LOSSES else 0.0, losses=1)

    def _release(self, lease: int, not_before: float, faults: int = 0, losses: int = 0) -> None:
        changes = "lease = NULL, holder = NULL, not_before = ?, faults = faults + ?, losses = losses + ?"
        self._records.rows(f"UPDATE pending SET {changes} WHERE lease = ?", not_before, faults, losses, lease)

    def _fill(self, grant: Grant, pull: Pull, running: dict[int, int], most: float, now: float) -> None:
        """Each item goes to the lane with the fewest running, and among equals to the one served longest ago."""
        records, wanted, carried_bytes = self._records, dict(pull.wanted), 0
        rows = records.rows("SELECT id, turn, model, tenant FROM lanes WHERE bytes != 0")
        full = self._shelf.full_tenants()
        lanes = sorted((running.get(lane, 0), turn, lane, model) for lane, turn, model, who in rows if who not in full)
        turn = max((row[1] for row in rows), default=0)
        query = f"SELECT 1 FROM {LEASED} WHERE lease IS NOT NULL AND holder = ? AND losses >= ? LIMIT 1"
        has_suspect = bool(records.value(query, pull.gateway, ALONE_AFTER_LOSSES))
        while lanes and len(grant.items) < most and carried_bytes < CARRIED_BYTES:
            count, _, lane, model = heapq.heappop(lanes)
            if wanted.get(model) and (item := self._next_of(lane, now, suspects=not has_suspect)):
                self._lease(grant, item, pull.gateway)
                has_suspect |= item.losses >= ALONE_AFTER_LOSSES
                wanted[model] -= 1
                carried_bytes += len(grant.items[-1].body)
                turn += 1
                records.rows("UPDATE lanes SET turn = ? WHERE id = ?", turn, lane)
                heapq.heappush(lanes, (count + 1, turn, lane, model))

    def _next_of(self, lane: int, now: float, *, suspects: bool) -> _Waiting | None:
        query = """SELECT id, batch, position, losses FROM pending INDEXED BY waiting
                   WHERE lane = ? AND lease IS NULL AND not_before <= ? AND losses < ? ORDER BY id LIMIT 1"""
        rows = self._records.rows(query, lane, now, 2**31 - 1 if suspects else ALONE_AFTER_LOSSES)
        return _Waiting(*rows[0]) if rows else None

    def _lease(self, grant: Grant, item: _Waiting, holder: str) -> None:
        records, lease = self._records, secrets.randbits(63)
        records.rows("UPDATE pending SET lease = ?, holder = ? WHERE id = ?", lease, holder, item.id)
        name, origin = self._shelf.origin(item.batch)
        if name not in grant.origins:
            grant.origins[name] = origin
            records.rows("UPDATE batches SET state = ? WHERE id = ?", BatchState.RUNNING.value, item.batch)
        body = records.value("SELECT body FROM bodies WHERE item = ?", item.id)
        grant.items.append(LeasedItem(lease, name, item.position, body))
