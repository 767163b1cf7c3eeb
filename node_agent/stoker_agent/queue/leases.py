"""Hands items to gateways, and takes their outcomes."""

import heapq
import math
import secrets

from stoker_agent.queue.records import LEASED, Records
from stoker_agent.queue.shelf import Shelf
from stoker_fleet.queue import BatchState
from stoker_fleet.queue_wire import CARRIED_BYTES, LEASE_S, Ending, Grant, LeasedItem, Outcome, Pull

MAX_ATTEMPTS = 3  # that end in a fault
_FAULT_PAUSE_S = 2.0  # it doubles
_RETURN_PAUSE_S = 1.0
_FREE_LOSSES = 3  # of leases; after these, the item may be what brings gateways down, so it is tried ever more rarely
_LONGEST_PAUSE_S = 600.0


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
        for lease in held - holding:  # it has restarted, or never got the grant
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
        beyond = self._records.value("SELECT losses FROM pending WHERE lease = ?", lease) - _FREE_LOSSES
        # The spread parts an item that crashes gateways from those that were only leased with it.
        pause_s = min(2.0 ** min(beyond, 16), _LONGEST_PAUSE_S) * (0.5 + lease % 1000 / 2000)
        self._release(lease, now + pause_s if beyond >= 0 else 0.0, losses=1)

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
        while lanes and len(grant.items) < most and carried_bytes < CARRIED_BYTES:
            count, _, lane, model = heapq.heappop(lanes)
            if wanted.get(model) and self._lease_next(grant, lane, pull.gateway, now):
                wanted[model] -= 1
                carried_bytes += len(grant.items[-1].body)
                turn += 1
                records.rows("UPDATE lanes SET turn = ? WHERE id = ?", turn, lane)
                heapq.heappush(lanes, (count + 1, turn, lane, model))

    def _lease_next(self, grant: Grant, lane: int, holder: str, now: float) -> bool:
        records = self._records
        query = """SELECT id, batch, position FROM pending INDEXED BY waiting
                   WHERE lane = ? AND lease IS NULL AND not_before <= ? ORDER BY id LIMIT 1"""
        if not (rows := records.rows(query, lane, now)):
            return False
        (item_id, number, position), lease = rows[0], secrets.randbits(63)
        records.rows("UPDATE pending SET lease = ?, holder = ? WHERE id = ?", lease, holder, item_id)
        name, origin = self._shelf.origin(number)
        if name not in grant.origins:
            grant.origins[name] = origin
            records.rows("UPDATE batches SET state = ? WHERE id = ?", BatchState.RUNNING.value, number)
        body = records.value("SELECT body FROM bodies WHERE item = ?", item_id)
        grant.items.append(LeasedItem(lease, name, position, body))
        return True
