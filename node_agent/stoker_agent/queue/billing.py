"""The outbox of usage. An item enters it in the transaction that stores its result, so it is billed once."""

import msgspec

from stoker_agent.queue.records import Records
from stoker_fleet.queue_wire import Origin, Tokens
from stoker_fleet.usage import MAX_CREDIT_BYTES, MAX_CREDIT_ROWS, Credit, Use


class Billing:
    def __init__(self, records: Records) -> None:
        self._records = records

    def note(self, origin: Origin, tokens: Tokens, now: float) -> None:
        self._records.rows(
            """INSERT INTO unbilled VALUES (?, ?, ?, ?, 1, ?, ?, ?, ?) ON CONFLICT (minute, key, tenant, model)
               DO UPDATE SET requests = unbilled.requests + 1,
               input_tokens = unbilled.input_tokens + excluded.input_tokens,
               cached_tokens = unbilled.cached_tokens + excluded.cached_tokens,
               output_tokens = unbilled.output_tokens + excluded.output_tokens,
               affinity_requests = unbilled.affinity_requests + excluded.affinity_requests""",
            *(int(now // 60), origin.key, origin.tenant, origin.model),
            *(tokens.input, tokens.cached, tokens.output, bool(origin.session)),
        )

    def next_credit(self) -> Credit | None:
        """The same one, through any restart, until `credited`."""
        if sealed := self._sealed():
            return sealed
        records, uses, used_bytes = self._records, [], 0
        for minute, *row in records.rows("SELECT * FROM unbilled LIMIT ?", MAX_CREDIT_ROWS):
            use = Use(minute * 60.0, *row)
            use.queued_requests = use.requests
            uses.append(use)
            records.rows("DELETE FROM unbilled WHERE (minute, key, tenant, model) = (?, ?, ?, ?)", minute, *row[:3])
            if (used_bytes := used_bytes + len(msgspec.json.encode(use))) > MAX_CREDIT_BYTES // 2:
                break
        if not uses:
            return None
        credit = Credit(f"queue-{records.identity}", records.value("SELECT credit_serial FROM queue") + 1, uses)
        records.rows("UPDATE queue SET credit_serial = ?, credit = ?", credit.serial, msgspec.json.encode(credit))
        return credit

    def credited(self) -> None:
        self._records.rows("UPDATE queue SET credit = NULL")

    def unbilled_items(self) -> int:
        sealed, loose = self._sealed(), int(self._records.value("SELECT sum(requests) FROM unbilled") or 0)
        return loose + (sum(use.requests for use in sealed.uses) if sealed else 0)

    def _sealed(self) -> Credit | None:
        stored = self._records.value("SELECT credit FROM queue")
        return msgspec.json.decode(stored, type=Credit) if stored else None
