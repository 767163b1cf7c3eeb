"""KV that a sequence waits for instead of computing it."""

from collections import abc
from typing import Protocol

from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Peer, Pull, Ticket
from stoker_core.scheduling.cache import Pin
from stoker_core.scheduling.hashing import fingerprint
from stoker_core.scheduling.sequence import Sequence


class Stores(Protocol):
    """The caches off the device, as the scheduler sees them. It answers from memory."""

    def expected_blocks(self, names: abc.Sequence[bytes], peer: Peer | None) -> int: ...

    def may_have(self, names: abc.Sequence[bytes], index: int, peer: Peer | None) -> bool: ...


class Intake:
    """Blocks arrive in order. Whatever has not arrived when the intake ends is computed.

    blocks  |-- found locally, or committed --|-- missing --|
            0                            next_block     end_block   (the last may be partly filled)
    """

    def __init__(self, sequence: Sequence, token_count: int, kv_format: KvFormat) -> None:
        self._sequence = sequence
        self._format = kv_format
        self._token_count = token_count
        self.request_id = sequence.id
        self.end_block = kv_format.blocks_for(token_count)
        sequence.fetching = True

    @property
    def next_block(self) -> int:
        return self._format.blocks_for(self._sequence.computed)

    @property
    def missing_blocks(self) -> int:
        return 0 if self._sequence.ended else max(0, self.end_block - self.next_block)

    def pin_next(self, count: int) -> Pin | None:
        """Hold the next blocks while they are written, so that an abort cannot give them to another request."""
        return None if self._sequence.ended else self._sequence.table.pin(self.next_block, count)

    def commit(self, count: int) -> None:
        sequence = self._sequence
        sequence.computed = min((self.next_block + count) * self._format.block_size, self._token_count)
        if not sequence.ended:
            sequence.table.publish(sequence.token_ids, sequence.computed)

    def end(self) -> None:
        self._sequence.fetching = False


class Restore(Intake):
    """Whole blocks, by name, from any cache."""

    def __init__(self, sequence: Sequence, kv_format: KvFormat, *, is_hit: bool = False) -> None:
        """`is_hit`: they are a new prompt's, and not ones that this very request has computed before."""
        self.names = sequence.table.reusable_names(sequence.token_ids)
        self.peer = sequence.request.peer
        self._is_hit = is_hit
        super().__init__(sequence, len(self.names) * kv_format.block_size, kv_format)

    def credit(self, count: int) -> int:
        """Commit blocks, and return the tokens that count as cached."""
        self.commit(count)
        tokens = count * self._format.block_size if self._is_hit else 0
        self._sequence.cached_tokens = (self._sequence.cached_tokens or 0) + tokens
        return tokens


class Fetch(Intake):
    """A hand-off: the blocks that another worker has leased."""

    def __init__(self, sequence: Sequence, ticket: Ticket, kv_format: KvFormat) -> None:
        super().__init__(sequence, ticket.token_count, kv_format)
        self.ticket = ticket
        self.fingerprint = fingerprint(kv_format, sequence.request.tenant, sequence.token_ids[: ticket.token_count])

    def record(self, pull: Pull) -> None:
        self._sequence.pull = pull

    def by_name(self) -> Restore:
        return Restore(self._sequence, self._format)
