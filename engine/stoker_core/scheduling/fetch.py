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
        """0 too if a chunked pool has no room for the next."""
        return self.end_block - self.next_block if self.run_blocks else 0

    @property
    def run_blocks(self) -> int:
        """How many can be written before the next `commit`."""
        sequence = self._sequence
        return 0 if sequence.ended else max(0, min(self.end_block, sequence.table.covered_blocks) - self.next_block)

    def pin_next(self, count: int) -> Pin | None:
        """Hold the next blocks while they are written, so that an abort cannot give them to another request."""
        return None if self._sequence.ended else self._sequence.table.pin(self.next_block, count)

    def commit(self, count: int) -> None:
        self._reach(min((self.next_block + count) * self._format.block_size, self._token_count))

    def end(self) -> None:
        self._sequence.fetching = False

    def _reach(self, token_count: int) -> None:
        sequence = self._sequence
        sequence.computed = token_count
        if not sequence.ended:
            sequence.table.publish(sequence.token_ids, token_count)
            sequence.table.grow(len(sequence.token_ids), token_count)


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
    """A hand-off: the blocks that another worker has leased.

    The blocks of finished chunks come in a run of their own, without the chunked groups. Computing can take over
    from them only at a chunk's start, so only there do they count.
    """

    def __init__(self, sequence: Sequence, ticket: Ticket, kv_format: KvFormat) -> None:
        super().__init__(sequence, ticket.token_count, kv_format)
        self.ticket = ticket
        self.moved_bytes = 0
        request, token_ids = sequence.request, sequence.token_ids[: ticket.token_count]
        self.fingerprint = fingerprint(kv_format, request.tenant, token_ids, request.images)
        self._last_chunk_block = sequence.table.first_block_of_chunk(ticket.token_count)
        self._lasting_blocks = 0  # that have arrived

    @property
    def next_block(self) -> int:
        return max(super().next_block, self._lasting_blocks)

    @property
    def run_blocks(self) -> int:
        if self._is_in_finished_chunks and not self._sequence.ended:
            return self._last_chunk_block - self.next_block
        return super().run_blocks

    @property
    def block_bytes(self) -> int:
        """In the present run."""
        return self._format.lasting_bytes if self._is_in_finished_chunks else self._format.block_bytes

    @property
    def _is_in_finished_chunks(self) -> bool:
        return self.next_block < self._last_chunk_block

    def pin_next(self, count: int) -> Pin | None:
        if self._is_in_finished_chunks and not self._sequence.ended:
            return self._sequence.table.pin(self.next_block, count, lasting_only=True)
        return super().pin_next(count)

    def commit(self, count: int) -> None:
        sequence, block_size = self._sequence, self._format.block_size
        if not self._is_in_finished_chunks:
            super().commit(count)
        elif not sequence.ended:
            self._lasting_blocks = self.next_block + count
            chunk_start = sequence.table.first_block_of_chunk(self._lasting_blocks * block_size) * block_size
            if chunk_start > sequence.computed:
                sequence.table.leave_chunks_before(chunk_start)  # first, since those blocks were never written
                self._reach(chunk_start)

    def record(self, pull: Pull) -> None:
        self._sequence.pull = pull

    def by_name(self) -> Restore:
        return Restore(self._sequence, self._format)
