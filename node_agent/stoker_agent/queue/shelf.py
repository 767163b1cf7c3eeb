"""Batches and their results: taking them in, ending them, and letting them go."""

import msgspec

from stoker_agent.queue.billing import Billing
from stoker_agent.queue.events import Events, Failure
from stoker_agent.queue.records import Records
from stoker_fleet.config import QueueEntry
from stoker_fleet.diagnosis.words import size
from stoker_fleet.queue import BatchState
from stoker_fleet.queue_wire import BatchAnswer, BatchLookUp, NewBatch, Origin, Response, Tokens

DEFAULT_MAX_BYTES = 4 * 2**30
MAX_OPEN_BATCHES = 50_000  # of a tenant, for one model
MAX_BATCH_RESULT_BYTES = 64 * 2**20  # a poll returns them all at once
_BATCH_OVERHEAD_BYTES, _ITEM_OVERHEAD_BYTES = 512, 96
_MOST_EXPIRED_AT_ONCE = 200
_TOO_MANY_RESULTS = msgspec.json.encode(
    {"code": 3006, "message": f"The batch's results exceed {size(MAX_BATCH_RESULT_BYTES)}. Send smaller batches."}
)
_CANCELLED = Failure("The batch was cancelled.", 3008, 408)
_ALL_FAILED = Failure("Every request of the batch failed.", 5001, 500)


class Shelf:
    """Each method runs inside its caller's transaction."""

    def __init__(self, records: Records, entry: QueueEntry, billing: Billing, events: Events) -> None:
        self._records, self._billing, self._events = records, billing, events
        self._keep_s = entry.keep_hours * 3600
        self.max_bytes = int(entry.max_size or DEFAULT_MAX_BYTES)
        self._share_bytes = self.max_bytes // 2  # of one tenant

    def used_bytes(self) -> int:
        return int(self._records.value("SELECT sum(bytes) FROM lanes") or 0)

    def is_full(self) -> bool:
        """Of results that nobody has fetched. With no batch ended, only more work can lead to a fetch."""
        if self.used_bytes() < self.max_bytes:
            return False
        return bool(self._records.value("SELECT 1 FROM batches WHERE ended_at IS NOT NULL LIMIT 1"))

    def full_tenants(self) -> set[str]:
        """Those whose own share is full in that way, so that one that never fetches holds up only itself."""
        over = "SELECT tenant FROM lanes GROUP BY tenant HAVING sum(bytes) >= ?"
        ended = "SELECT 1 FROM batches JOIN lanes ON lanes.id = lane WHERE ended_at IS NOT NULL AND tenant = ? LIMIT 1"
        return {
            tenant for (tenant,) in self._records.rows(over, self._share_bytes) if self._records.value(ended, tenant)
        }

    def add(self, batch: NewBatch, now: float) -> str | None:
        """Gives the reason, if there is no room for it."""
        records, origin, encoded = self._records, batch.origin, msgspec.json.encode(batch.origin)
        if records.value("SELECT 1 FROM batches WHERE name = ?", batch.id):
            return None
        records.rows(
            "INSERT INTO lanes (model, tenant) VALUES (?, ?) ON CONFLICT DO NOTHING", origin.model, origin.tenant
        )
        lane = records.value("SELECT id FROM lanes WHERE model = ? AND tenant = ?", origin.model, origin.tenant)
        batch_bytes = _BATCH_OVERHEAD_BYTES + len(encoded)
        batch_bytes += sum(len(item.body) + len(item.reference or "") + _ITEM_OVERHEAD_BYTES for item in batch.items)
        if refusal := self._make_room(lane, origin.tenant, batch_bytes):
            return refusal
        columns = "name, lane, state, created_at, items, origin"
        row = (batch.id, lane, BatchState.QUEUED.value, now, len(batch.items), encoded)
        number = records.insert(f"INSERT INTO batches ({columns}) VALUES (?, ?, ?, ?, ?, ?)", *row)
        records.rows("UPDATE batches SET bytes = ? WHERE id = ?", batch_bytes, number)
        first = records.value("SELECT coalesce(max(id), 0) + 1 FROM pending")
        records.for_each(
            "INSERT INTO pending (id, batch, position, lane, reference) VALUES (?, ?, ?, ?, ?)",
            ((first + position, number, position, lane, item.reference) for position, item in enumerate(batch.items)),
        )
        records.for_each("INSERT INTO bodies VALUES (?, ?)", enumerate((item.body for item in batch.items), first))
        self._events.note("queued", batch.id, origin, now)
        return None

    def look_up(self, wanted: BatchLookUp, now: float) -> BatchAnswer | None:
        """Another tenant's batch is as absent as one that never was."""
        records = self._records
        query = "SELECT batches.id FROM batches JOIN lanes ON lanes.id = lane WHERE name = ? AND tenant = ?"
        if (number := records.value(query, wanted.id, wanted.tenant)) is None:
            return None
        if wanted.cancel:
            self.cancel(wanted.id, now)
        columns = "state, ended_at, items, succeeded + failed, input_tokens, cached_tokens, output_tokens"
        ((state, ended_at, items, done, *tokens),) = records.rows(f"SELECT {columns} FROM batches WHERE id = ?", number)
        responses = []
        if ended_at is not None and not wanted.cancel:
            query = "SELECT reference, succeeded, content FROM results WHERE batch = ? ORDER BY position"
            responses = [
                Response(reference, bool(ok), content) for reference, ok, content in records.rows(query, number)
            ]
            records.rows("UPDATE batches SET fetched = TRUE WHERE id = ? AND NOT fetched", number)
        return BatchAnswer(BatchState(state), self.origin(number)[1].asked_as, items, done, Tokens(*tokens), responses)

    def origin(self, number: int) -> tuple[str, Origin]:
        """With the batch's public id."""
        ((name, origin),) = self._records.rows("SELECT name, origin FROM batches WHERE id = ?", number)
        return name, msgspec.json.decode(origin, type=Origin)

    def settle(self, item_id: int, content: bytes, tokens: Tokens | None, now: float) -> None:
        """Stores an item's one result, and bills it. Without `tokens`, it has failed and `content` is the error."""
        records = self._records
        query = (
            "SELECT batch, position, lane, reference, length(body) FROM pending JOIN bodies ON item = id WHERE id = ?"
        )
        ((number, position, lane, reference, body_bytes),) = records.rows(query, item_id)
        query = "SELECT result_bytes, items - succeeded - failed, succeeded FROM batches WHERE id = ?"
        ((result_bytes, left, succeeded),) = records.rows(query, number)
        if result_bytes + len(content) > MAX_BATCH_RESULT_BYTES:
            content, tokens = _TOO_MANY_RESULTS, None
        ok, used = tokens is not None, tokens or Tokens()
        records.rows("INSERT INTO results VALUES (?, ?, ?, ?, ?)", number, position, reference, ok, content)
        records.rows("DELETE FROM pending WHERE id = ?", item_id)
        records.rows("DELETE FROM bodies WHERE item = ?", item_id)
        counts = "succeeded = succeeded + ?, failed = failed + ?"
        records.rows(f"UPDATE lanes SET {counts} WHERE id = ?", ok, not ok, lane)
        records.rows(
            f"""UPDATE batches SET {counts}, bytes = bytes + ?, result_bytes = result_bytes + ?,
                input_tokens = input_tokens + ?, cached_tokens = cached_tokens + ?, output_tokens = output_tokens + ?
                WHERE id = ?""",
            *(ok, not ok, len(content) - body_bytes, len(content), used.input, used.cached, used.output, number),
        )
        if tokens:
            self._billing.note(self.origin(number)[1], tokens, now)
        if left == 1:
            self._end(number, BatchState.FINISHED, None if succeeded or ok else _ALL_FAILED, now)

    def cancel(self, name: str, now: float) -> bool:
        """False if there is no such batch under way."""
        records = self._records
        if (number := records.value("SELECT id FROM batches WHERE name = ? AND ended_at IS NULL", name)) is None:
            return False
        own_bodies = "FROM bodies WHERE item IN (SELECT id FROM pending WHERE batch = ?)"
        freed_bytes = records.value(f"SELECT sum(length(body)) {own_bodies}", number)
        records.rows(f"DELETE {own_bodies}", number)
        records.rows(
            "INSERT INTO results SELECT batch, position, reference, 0, NULL FROM pending WHERE batch = ?", number
        )
        records.rows("DELETE FROM pending WHERE batch = ?", number)
        records.rows("UPDATE batches SET bytes = bytes - ? WHERE id = ?", freed_bytes, number)
        self._end(number, BatchState.CANCELLED, _CANCELLED, now)
        return True

    def expire(self, now: float) -> None:
        query = "SELECT id FROM batches WHERE ended_at < ? LIMIT ?"
        for (number,) in self._records.rows(query, now - self._keep_s, _MOST_EXPIRED_AT_ONCE):
            self._drop(number)
        for tenant in self.full_tenants():
            while self._bytes_of(tenant) >= self._share_bytes and self._drop_fetched(tenant):
                pass
        while self.used_bytes() >= self.max_bytes and self._drop_fetched():
            pass

    def _bytes_of(self, tenant: str) -> int:
        return int(self._records.value("SELECT sum(bytes) FROM lanes WHERE tenant = ?", tenant) or 0)

    def _make_room(self, lane: int, tenant: str, batch_bytes: int) -> str | None:
        """A tenant's batches may fill half of the store, which leaves room for others and for results."""
        records, share_bytes = self._records, self._share_bytes
        if batch_bytes > share_bytes:
            return f"the batch takes {size(batch_bytes)}, and a tenant may store {size(share_bytes)}"
        if records.value("SELECT count(*) FROM batches WHERE ended_at IS NULL AND lane = ?", lane) >= MAX_OPEN_BATCHES:
            return f"{MAX_OPEN_BATCHES:,} of your batches for this model are unfinished"
        while self._bytes_of(tenant) + batch_bytes > share_bytes:
            if not self._drop_fetched(tenant):
                return f"your unfinished and unfetched batches fill the {size(share_bytes)} that a tenant may store"
        while self.used_bytes() + batch_bytes > self.max_bytes:
            if not self._drop_fetched():
                return f"unfinished and unfetched batches fill its {size(self.max_bytes)}"
        return None

    def _drop_fetched(self, tenant: str | None = None) -> bool:
        """The oldest whose client has had its results."""
        query = """SELECT batches.id FROM batches INDEXED BY fetched_batches CROSS JOIN lanes ON lanes.id = lane
                   WHERE fetched AND tenant = coalesce(?, tenant) ORDER BY ended_at LIMIT 1"""
        if (number := self._records.value(query, tenant)) is not None:
            self._drop(number)
        return number is not None

    def _drop(self, number: int) -> None:
        self._records.rows("UPDATE batches SET bytes = 0 WHERE id = ?", number)
        self._records.rows("DELETE FROM results WHERE batch = ?", number)
        self._records.rows("DELETE FROM batches WHERE id = ?", number)

    def _end(self, number: int, state: BatchState, failure: Failure | None, now: float) -> None:
        self._records.rows("UPDATE batches SET state = ?, ended_at = ? WHERE id = ?", state.value, now, number)
        self._events.note("failed" if failure else "succeeded", *self.origin(number), now, failure)
