"""What a worker and its store client say to each other: lines of JSON. Blocks pass through memory that both map."""

from enum import StrEnum

from msgspec import Struct

CHECKSUM_BYTES = 8
READ_SLOTS = 4
_BATCH_BYTES = 8 * 2**20
_MAX_BATCH_BLOCKS = 256  # Mooncake refuses batches of a few thousand pieces
_WRITE_BATCHES = 4
_ALIGNMENT_BYTES = 64


class Layout(Struct, frozen=True):
    """The shared memory is a row of cells: the write buffer, then the read slots. A cell is a block and a checksum."""

    block_bytes: int

    @property
    def value_bytes(self) -> int:
        return self.block_bytes + CHECKSUM_BYTES

    @property
    def batch_blocks(self) -> int:
        return max(1, min(_MAX_BATCH_BLOCKS, _BATCH_BYTES // self.block_bytes))

    @property
    def write_cells(self) -> range:
        return range(_WRITE_BATCHES * self.batch_blocks)

    @property
    def read_slots(self) -> list[range]:
        size = self.batch_blocks
        return [range(slot * size, (slot + 1) * size) for slot in range(_WRITE_BATCHES, _WRITE_BATCHES + READ_SLOTS)]

    @property
    def size_bytes(self) -> int:
        return self.offset(self.read_slots[-1].stop)

    def offset(self, cell: int) -> int:
        return cell * -(-self.value_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class ClientSpec(Struct, frozen=True):
    """The client's one command-line argument, as JSON."""

    master: str
    host: str
    wire: str  # a `WireChoice`, whose module would double the client's time to start
    layout: Layout
    memory_fd: int
    socket_fd: int


class Verb(StrEnum):
    PROBE = "probe"  # join the store if need be, then put a value and get it back
    SURVEY = "survey"
    FIND = "find"  # which also leases each block
    REFRESH = "refresh"  # the same, so that the store then evicts them in about the order given
    GET = "get"
    PUT = "put"
    FLUSH = "flush"


class Outcome(StrEnum):
    DONE = "done"
    ABSENT = "absent"
    FULL = "full"
    DAMAGED = "damaged"  # and now removed
    FAILED = "failed"  # in transfer; after a get, the cell may still be written to


class Call(Struct, frozen=True):
    id: int
    verb: Verb
    names: list[bytes]
    cells: list[int]


class Usage(Struct, frozen=True):
    """Of the whole store: memory and SSD together."""

    used_bytes: int
    capacity_bytes: int
    evicted_keys: int  # from memory, since the master started


class Reply(Struct, frozen=True):
    id: int
    outcomes: list[Outcome] = []  # one for each name
    usage: Usage | None = None
    error: str | None = None  # the store as a whole is out of reach
