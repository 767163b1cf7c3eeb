"""The sizes and the pace that follow from a budget."""

from typing import NamedTuple

from stoker_core.cache_report import TierBudget
from stoker_engine.disk.files import MAX_SLOTS
from stoker_engine.disk.format import FOLDER_BYTES, segment_bytes

MIB = 1 << 20
MAX_SEGMENT_BYTES = 256 * MIB
MAX_BUFFER_BYTES = 64 * MIB
MAX_BUFFER_BLOCKS = 4096
BATCH_BYTES = 8 * MIB
MAX_BATCH_BLOCKS = 1024  # the most pieces that one system call takes
REJOIN_S = 60.0
_DOUBLING_S = 10.0
_FIRST_REJOIN_BYTES_PER_S = 16 * MIB


class Limits(NamedTuple):
    """Each volume has an even part of the share and of the cap, so that none needs another to keep to them."""

    share_bytes: int  # on each volume
    cap_bytes: int  # on each volume
    slots: int  # of a new segment; 0 when the tier is off
    segment_bytes: int
    buffer_blocks: int
    batch_blocks: int  # of one write

    @staticmethod
    def of(budget: TierBudget, volumes: int, block_bytes: int) -> "Limits":
        cap_bytes = budget.node_disk_bytes // max(volumes, 1)
        share_bytes = min(budget.disk_bytes // max(volumes, 1), cap_bytes)
        if not volumes or share_bytes < least_bytes(block_bytes):
            return Limits(0, cap_bytes, 0, 0, 0, 1)
        data_bytes = min(max(share_bytes // 32, min(share_bytes // 12, MIB)), MAX_SEGMENT_BYTES)
        slots = _blocks_in(data_bytes, block_bytes, MAX_SLOTS)
        while FOLDER_BYTES + segment_bytes(slots, block_bytes) > share_bytes:
            slots //= 2
        buffer_blocks = _blocks_in(min(share_bytes * volumes // 4, MAX_BUFFER_BYTES), block_bytes, MAX_BUFFER_BLOCKS)
        batch_blocks = min(_blocks_in(BATCH_BYTES, block_bytes, MAX_BATCH_BLOCKS), max(buffer_blocks // 2, 1))
        return Limits(share_bytes, cap_bytes, slots, segment_bytes(slots, block_bytes), buffer_blocks, batch_blocks)


def least_bytes(block_bytes: int) -> int:
    """What one block takes on a volume."""
    return FOLDER_BYTES + segment_bytes(1, block_bytes)


def rejoin_bytes_per_s(share_bytes: int, block_bytes: int, since_s: float) -> int:
    """Slow at first, so that whatever filled the volume cannot at once push out the blocks that were kept."""
    first_bytes_per_s = max(min(share_bytes // 256, _FIRST_REJOIN_BYTES_PER_S), block_bytes)
    return first_bytes_per_s << int(since_s // _DOUBLING_S)


def _blocks_in(size_bytes: int, block_bytes: int, most: int) -> int:
    return min(max(size_bytes // block_bytes, 1), most)


class WriteRate:
    """A token bucket that holds one second of writing, or one block if that is more. It can be overdrawn."""

    def __init__(self, bytes_per_s: int, block_bytes: int, now_s: float) -> None:
        self._block_bytes = block_bytes
        self._bytes_per_s = bytes_per_s
        self._spent_bytes = 0.0
        self._at_s = now_s

    def change(self, bytes_per_s: int, now_s: float) -> None:
        self.spend(0, now_s)
        self._bytes_per_s = bytes_per_s

    def spend(self, blocks: int, now_s: float) -> None:
        owed_bytes = max(self._spent_bytes - (now_s - self._at_s) * self._bytes_per_s, 0.0)
        self._spent_bytes = owed_bytes + blocks * self._block_bytes if self._bytes_per_s else 0.0
        self._at_s = now_s

    def blocks(self, now_s: float) -> int:
        """How many may be written now."""
        return max(int(self._left_bytes(now_s) // self._block_bytes), 0) if self._bytes_per_s else MAX_BUFFER_BLOCKS

    def wait_s(self, now_s: float) -> float:
        """Until one block may be."""
        return max(self._block_bytes - self._left_bytes(now_s), 0.0) / self._bytes_per_s if self._bytes_per_s else 0.0

    def _left_bytes(self, now_s: float) -> float:
        self.spend(0, now_s)
        return max(self._bytes_per_s, self._block_bytes) - self._spent_bytes
