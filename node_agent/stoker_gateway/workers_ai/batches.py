"""The seam between `/ai/run` and whatever keeps queued work."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from stoker_gateway.backend import Caller

MAX_BATCH_BYTES = 10_000_000


@dataclass(frozen=True)
class Target:
    """Who asks, and of what."""

    caller: Caller
    account: str  # from the path; a label, which grants nothing
    model: str  # its name in the fleet
    asked_as: str  # that, or an alias
    session: str | None = None


class Batches(Protocol):
    """Each returns the envelope's `result`, as anything that msgspec encodes, or raises `RequestError`."""

    async def submit(self, target: Target, body: bytes) -> object: ...

    def poll(self, target: Target, request_id: str) -> AbstractAsyncContextManager[bytes]:
        """This one gives JSON, which may be large. Stay inside until the client has it."""

    async def cancel(self, target: Target, request_id: str) -> object: ...
