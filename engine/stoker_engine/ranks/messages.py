"""What rank 0 and the other ranks say to each other, beside their tensors: MessagePack, each after its length.

Each follower opens three connections, so that neither a copy nor a stuck step holds up anything else.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from stoker_core.network import fill
from stoker_core.report import Progress, RankReport
from stoker_core.scheduling.cache import Blocks
from stoker_core.scheduling.plan import Plan, StepResult

BEAT_S = 0.5
LENGTH_BYTES = 4
Line = Literal["steps", "copies", "beats"]
LINES: tuple[Line, ...] = ("steps", "copies", "beats")

Message = TypeVar("Message")


class Hello(Struct, frozen=True):
    token: str
    rank: int
    line: Line


class Begin(Struct, frozen=True):
    """The first message on the steps' line. Each one after it is a `Plan` or a list of `Wish`, answered with `Done`."""

    meeting_port: int  # of torch's store


class Wish(Struct, frozen=True):
    """For a stream's draft, before its plan. The sampling rank knows its tokens, and no earlier plan has it still."""

    slot: int
    count: int
    new_blocks: Blocks | None  # which the plan will bring too


class Done(Struct, frozen=True, omit_defaults=True):
    result: StepResult
    drafts: list[list[int]] = []
    proposer_failure: str | None = None


class Copy(Struct, frozen=True):
    """The rank's part of the blocks follows a write, and answers a read. A write is answered with one byte."""

    blocks: Blocks
    writes: bool


class Pulse(Struct):
    """How far a rank's steps have come."""

    steps: int = 0
    layers: int = 0
    waiting: bool = False  # for another rank
    busy_s: float = 0.0
    tower_layers: int = 0  # apart from `layers`, which the ranks of a stage pass together
    of_draft: "Pulse | None" = None  # likewise
    device_layers: int = 0  # of long steps, that a GPU has finished; `layers` were only launched

    @property
    def progress(self) -> int:
        return self.layers + self.device_layers + self.tower_layers + (self.of_draft.layers if self.of_draft else 0)

    @contextmanager
    def waits(self, really: bool = True) -> Iterator[None]:
        self.waiting = really
        yield
        self.waiting = False


class ExpertCounts(Struct, frozen=True):
    """Of one stage. The last three are recent tokens, summed over its layers."""

    tokens: list[int]
    recent: float
    busiest_expert: float
    busiest_group: float


class Figures(Struct, frozen=True):
    rank: RankReport
    experts: ExpertCounts | None


class Beat(Struct):
    progress: Progress = Progress("starting")
    prepared: bool = False  # it has the files and torch, and waits for `Begin`
    pulse: Pulse | None = None  # this and the figures come once it is ready
    figures: Figures | None = None
    failure: str | None = None
    blameless: bool = False  # the failure may only follow from another rank's


def framed(message: Struct | list[Wish]) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(LENGTH_BYTES) + body


def receive(connection: socket.socket, message_type: type[Message]) -> Message:
    """Blocks. Raises `OSError` once the other end has gone."""
    return msgspec.msgpack.decode(_body(connection), type=message_type)


def receive_task(connection: socket.socket) -> Plan | list[Wish]:
    return _TASKS.decode(_body(connection))


_TASKS: msgspec.msgpack.Decoder[Plan | list[Wish]] = msgspec.msgpack.Decoder(Plan | list[Wish])


def _body(connection: socket.socket) -> memoryview:
    fill(connection, length := memoryview(bytearray(LENGTH_BYTES)))
    fill(connection, body := memoryview(bytearray(int.from_bytes(length))))
    return body
