"""KV that a sequence waits for instead of computing it."""

from stoker_core.kv_format import KvFormat
from stoker_core.protocol import Ticket
from stoker_core.scheduling.cache import Pin
from stoker_core.scheduling.hashing import fingerprint
from stoker_core.scheduling.sequence import Sequence


class Fetch:
    """Blocks arrive in order. Whatever has not arrived when the fetch ends is computed.

    blocks  |-- found locally, or committed --|-- missing --|
            0                            next_block     end_block   (the last may be partly filled)
    """

    def __init__(self, sequence: Sequence, ticket: Ticket, kv_format: KvFormat) -> None:
        self._sequence = sequence
        self._block_size = kv_format.block_size
        self.request_id = sequence.id
        self.ticket = ticket
        self.fingerprint = fingerprint(kv_format, sequence.request.tenant, sequence.token_ids[: ticket.token_count])
        self.next_block = sequence.computed // kv_format.block_size
        self.end_block = kv_format.blocks_for(ticket.token_count)
        sequence.fetching = True

    @property
    def missing_blocks(self) -> int:
        return 0 if self._sequence.ended else self.end_block - self.next_block

    def pin_next(self, count: int) -> Pin | None:
        """Hold the next blocks while they are written, so that an abort cannot give them to another request."""
        return None if self._sequence.ended else self._sequence.table.pin(self.next_block, count)

    def commit(self, count: int) -> None:
        sequence = self._sequence
        self.next_block += count
        if not sequence.ended:
            sequence.computed = min(self.next_block * self._block_size, self.ticket.token_count)
            sequence.table.publish(sequence.token_ids, sequence.computed)

    def end(self) -> None:
        self._sequence.fetching = False
