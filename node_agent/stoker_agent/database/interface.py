"""What both kinds of store offer. Every call may block, for a bounded time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import Any, Protocol

import msgspec

from stoker_core.errors import StokerError
from stoker_fleet.api_keys import KEYS_VERSION, KeyRing


class StoreError(StokerError):
    """The store did not do it. If it was lost just as a transaction ended, that may have counted all the same."""


class DeposedError(StoreError):
    """The lease has a later epoch, so nothing was read or written."""


class Part(StrEnum):
    """A transaction stays within one."""

    LEDGER = "ledger"
    USAGE = "usage"
    QUEUE = "queue"


class Connection(Protocol):
    """For one thread at a time. Statements are in the SQL that both kinds share, with `?` for each value.

    They may hold SQLite's hints to its planner, `INDEXED BY` and `CROSS JOIN ... ON`.
    """

    def transaction(self, *, snapshot: bool = False) -> AbstractContextManager[None]:
        """Durable once it ends. Its errors are `StoreError`. A `snapshot` reads one moment, and holds up nobody."""

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]: ...

    def executemany(self, statement: str, rows: Iterable[Sequence[object]]) -> None: ...

    def stream(self, query: str) -> Iterator[Any]:
        """Its rows, without holding them all."""

    def audit(self, subject: str, text: str, actor: str) -> None:
        """Keeps who changed what with the change, where the store outlives the lead's own journal."""

    def close(self) -> None: ...


class Store(Protocol):
    @property
    def is_remote(self) -> bool:
        """Whether a call may have to wait for another host."""

    def connect(self, part: Part) -> Connection: ...

    def read_keys(self) -> KeyRing | None: ...

    def save_keys(self, ring: KeyRing, said: str, actor: str) -> None: ...


def decode_keys(stored: bytes) -> KeyRing:
    try:
        ring = msgspec.json.decode(stored, type=KeyRing)
    except (ValueError, TypeError) as error:
        raise StoreError(f"the stored keys are damaged, or from a newer Stoker ({error})") from error
    if ring.version > KEYS_VERSION:
        raise StoreError(f"the keys have format {ring.version}, from a newer Stoker; this one reads {KEYS_VERSION}")
    return ring
