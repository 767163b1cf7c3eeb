"""The outbox of a batch's events, in the shape of Workers AI's, and their signature by Standard Webhooks."""

import base64
import binascii
import hmac
import time
import uuid
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from stoker_agent.incidents.webhook import Letter
from stoker_agent.queue.records import Records
from stoker_fleet.fleet_file.files import FleetFileError, read_secrets
from stoker_fleet.queue_wire import Origin

MAX_EVENTS = 100_000  # unsent; beyond it, the oldest is dropped
RETRY_PAUSES_S = (1, 5, 30, 120, 300, 1800, 3600, 2 * 3600, 5 * 3600, 15 * 3600)  # a day in all
_LONGEST_RETRY_AFTER_S = 3600.0
_KEY_PREFIX = "whsec_"


class Failure(NamedTuple):
    message: str
    internal_code: int
    http_code: int


class BatchEvent(NamedTuple):
    id: int
    batch: str
    name: str  # the same at every attempt, so that a receiver can drop repeats
    body: bytes
    attempts: int


class Events:
    def __init__(self, records: Records, *, wanted: bool) -> None:
        self._records, self._wanted = records, wanted

    def note(
        self,
        kind: Literal["queued", "succeeded", "failed"],
        batch: str,
        origin: Origin,
        now: float,
        failure: Failure | None = None,
    ) -> None:
        if not self._wanted:
            return
        cause = dict(zip(("message", "internalCode", "httpCode"), failure, strict=True)) if failure else {}
        timestamp = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        event = {
            "type": f"cf.workersAi.model.batch.{kind}",
            "source": {"type": "workersAi.model", "modelName": origin.asked_as},
            "payload": {"requestId": batch, **cause},
            "metadata": {
                "accountId": origin.account,  # whatever the client put in its URL
                "eventSubscriptionId": self._records.identity,
                "eventSchemaVersion": 1,
                "eventTimestamp": timestamp,
                "tenant": origin.tenant,
            },
        }
        row = (batch, f"msg_{uuid.uuid4().hex}", msgspec.json.encode(event), now)
        newest = self._records.insert("INSERT INTO events (batch, name, body, due_at) VALUES (?, ?, ?, ?)", *row)
        self._records.rows("DELETE FROM events WHERE id <= ?", newest - MAX_EVENTS)

    def due(self, now: float, count: int) -> list[BatchEvent]:
        """A batch's events go in order."""
        query = """SELECT id, batch, name, body, attempts FROM events AS later WHERE due_at <= ? AND NOT EXISTS
                   (SELECT 1 FROM events WHERE batch = later.batch AND id < later.id) ORDER BY id LIMIT ?"""
        return [BatchEvent(*row) for row in self._records.rows(query, now, count)]

    def forget(self, event: BatchEvent) -> None:
        self._records.rows("DELETE FROM events WHERE id = ?", event.id)

    def postpone(self, event: BatchEvent, now: float, retry_after_s: float) -> bool:
        """False if that was its last attempt."""
        if event.attempts >= len(RETRY_PAUSES_S):
            self.forget(event)
            return False
        pause_s = max(RETRY_PAUSES_S[event.attempts], min(retry_after_s, _LONGEST_RETRY_AFTER_S))
        self._records.rows(
            "UPDATE events SET attempts = attempts + 1, due_at = ? WHERE id = ?", now + pause_s, event.id
        )
        return True

    def unsent(self) -> int:
        return int(self._records.value("SELECT count(*) FROM events")) if self._wanted else 0


def signed(event: BatchEvent, url: str, key_file: str) -> Letter:
    """By each key in the file, so that one can be replaced without a gap."""
    timestamp = str(int(time.time()))
    content = f"{event.name}.{timestamp}.".encode() + event.body
    digests = (hmac.digest(_key_bytes(key, key_file), content, "sha256") for key in read_secrets(key_file))
    signature = " ".join(f"v1,{base64.b64encode(digest).decode()}" for digest in digests)
    headers = {"webhook-id": event.name, "webhook-timestamp": timestamp, "webhook-signature": signature}
    return Letter(url, event.body, headers)


def _key_bytes(key: str, key_file: str) -> bytes:
    try:
        if key.startswith(_KEY_PREFIX):
            return base64.b64decode(key.removeprefix(_KEY_PREFIX), validate=True)
    except binascii.Error:
        pass
    raise FleetFileError(f"{key_file} must hold keys of the form {_KEY_PREFIX}BASE64, one a line")
