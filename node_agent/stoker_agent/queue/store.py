"""The queue's parts, over one database."""

from pathlib import Path

from msgspec.structs import replace

from stoker_agent.database.interface import Store
from stoker_agent.queue.billing import Billing
from stoker_agent.queue.census import Census
from stoker_agent.queue.events import Events
from stoker_agent.queue.leases import Leases
from stoker_agent.queue.records import Records
from stoker_agent.queue.shelf import Shelf
from stoker_core.errors import StokerError
from stoker_fleet.config import QueueEntry
from stoker_fleet.queue import QueueChange, QueueStatus, QueueVerb


class QueueStore:
    """It reads no clock. Use it inside `records.transaction()`."""

    def __init__(self, path: Path | Store, entry: QueueEntry) -> None:
        self.records = Records(path)
        self.billing = Billing(self.records)
        self.events = Events(self.records, wanted=entry.webhook_url is not None)
        self.shelf = Shelf(self.records, entry, self.billing, self.events)
        self.leases = Leases(self.records, self.shelf)
        self.census = Census(self.records)

    def tend(self, now: float, monotonic_s: float) -> None:
        self.leases.expire(now, monotonic_s)
        self.shelf.expire(now)

    def status(self, now: float, monotonic_s: float) -> QueueStatus:
        return replace(
            self.census.status(now, monotonic_s),
            used_bytes=self.shelf.used_bytes(),
            max_bytes=self.shelf.max_bytes,
            full=self.shelf.is_full(),
            full_tenants=sorted(self.shelf.full_tenants()),
            unsent_events=self.events.unsent(),
            unbilled_items=self.billing.unbilled_items(),
        )

    def change(self, change: QueueChange, now: float) -> str:
        """Gives its line for the journal."""
        line = self._make(change, now)
        self.records.audit(line, change.actor or "")
        return line

    def _make(self, change: QueueChange, now: float) -> str:
        if change.verb is QueueVerb.CANCEL:
            if not self.shelf.cancel(change.batch, now):
                raise StokerError(f"no unfinished batch has the id {change.batch!r}; `stoker queue batches` lists them")
            return f"batch {change.batch} cancelled"
        if change.verb is QueueVerb.THROTTLE:
            self.records.change_settings(throttle=change.throttle)
            return f"throttled to {change.throttle:,} at once" if change.throttle else "throttle lifted"
        pauses = change.verb is QueueVerb.PAUSE
        self.records.change_settings(paused_by=(change.actor or "an operator") if pauses else None)
        return "paused" if pauses else "resumed"
