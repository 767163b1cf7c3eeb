"""Rank 0's view of the other ranks: it starts them, hears their beats, and fails as soon as one has."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from stoker_core.auth import same_secret
from stoker_core.challenge import send_challenge
from stoker_core.checkpoint.source import Checkpoint
from stoker_core.errors import StokerError
from stoker_core.launch import RankSpec, WorkerSpec
from stoker_core.network import listen
from stoker_core.report import OnProgress, Progress
from stoker_engine.ranks.messages import BEAT_S, LENGTH_BYTES, LINES, Beat, Begin, Hello, Line, Message, framed
from stoker_engine.ranks.spawning import run_here, run_there

JOIN_S = 60.0
_HELLO_S = 5.0
_MAX_HELLO_BYTES = 4096
_SILENT_TICKS = 4  # of `BEAT_S`; counted and not timed, so that a rank 0 that was itself held up blames nobody
_SECOND_THOUGHTS_S = 1.0  # a failed collective waits so long for word of the rank that caused it
_PHASES = ("downloading", "verifying", "starting", "loading", "warming up")


@dataclass
class Follower:
    rank: int
    lines: dict[Line, socket.socket] = field(default_factory=dict)
    beat: Beat = field(default_factory=Beat)
    quiet_ticks: int = 0


class RankGroup:
    """With one rank it has no followers, and does nothing."""

    def __init__(self, spec: WorkerSpec, token: str, on_progress: OnProgress) -> None:
        self._spec, self._token, self._on_progress = spec, token, on_progress
        self._own_progress = Progress("starting")
        self._totals: dict[tuple[int, str], int] = {}  # by rank and phase
        self._shows_progress, self._serves = True, False
        self._heard = asyncio.Event()
        self.followers = [Follower(rank) for rank in range(1, spec.own_layout.ranks)]

    @property
    def silent(self) -> list[int]:
        return [each.rank for each in self.followers if each.quiet_ticks >= _SILENT_TICKS]

    async def assemble(self, checkpoint: Checkpoint, tasks: asyncio.TaskGroup) -> None:
        """Start the others. They import torch and then wait for `begin`."""
        spec = self._spec
        with listen(spec.host) as listener:
            leader = (spec.host, listener.getsockname()[1])
            for follower in self.followers:
                host, local_rank = divmod(follower.rank, spec.local_ranks)
                span = spec.spans[host - 1] if spec.spans and host else None
                source = (span.source or spec.source) if span else str(checkpoint.folder.absolute())
                rank = RankSpec(replace(spec, source=source), follower.rank, local_rank, leader, checkpoint.version)
                tasks.create_task(run_there(span, rank, self._token) if span else run_here(rank, self._token))
            try:
                await asyncio.wait_for(self._admit(listener), JOIN_S)
            except TimeoutError:
                raise StokerError(f"rank {self._missing()[0]} did not call in within {JOIN_S:g} s") from None
        for follower in self.followers:
            tasks.create_task(self._hear(follower))
        tasks.create_task(self._count_silence())

    async def wait_until_prepared(self) -> None:
        """So that a worker which this one replaces keeps serving while another host fetches the files."""
        await self._wait_for_all(lambda beat: beat.prepared)
        self._shows_progress = False  # the worker may now wait for room, and says so itself

    def begin(self, meeting_port: int) -> None:
        self._shows_progress = True
        for follower in self.followers:
            with suppress(OSError):  # `_hear` tells why
                follower.lines["steps"].send(framed(Begin(meeting_port)))

    def show_progress(self, own: Progress) -> None:
        """The phase of the rank that is furthest behind. Safe to call from the loading thread."""
        self._own_progress = own
        every = [own, *(each.beat.progress for each in self.followers)]
        phase = min((each.phase for each in every), key=_PHASES.index)
        self._totals |= {(rank, each.phase): each.total_bytes for rank, each in enumerate(every)}
        totals = [self._totals.get((rank, phase), 0) for rank in range(len(every))]
        done = (each.done_bytes if each.phase == phase else total for each, total in zip(every, totals, strict=True))
        self._on_progress(Progress(phase, sum(done), sum(totals)))

    async def wait_until_ready(self) -> None:
        await self._wait_for_all(lambda beat: beat.figures is not None)
        self._shows_progress, self._serves = False, True

    async def watch(self, needs_progress: Callable[[], AbstractContextManager[None]]) -> NoReturn:
        """A silent rank is a stall even while there is no step to make."""
        while True:
            await asyncio.sleep(BEAT_S)
            if self.silent:
                with needs_progress():
                    while self.silent:
                        await asyncio.sleep(BEAT_S)

    @asynccontextmanager
    async def blaming(self) -> AsyncIterator[None]:
        """For what fails here when another rank has."""
        try:
            yield
        except (RuntimeError, OSError):
            await asyncio.sleep(2 * _SECOND_THOUGHTS_S if self.followers else 0)
            raise

    async def _wait_for_all(self, holds: Callable[[Beat], bool]) -> None:
        while not all(holds(each.beat) for each in self.followers):
            self._heard.clear()
            await self._heard.wait()

    async def _count_silence(self) -> NoReturn:
        while True:
            await asyncio.sleep(BEAT_S)
            for follower in self.followers:
                follower.quiet_ticks += 1
                if not self._serves and follower.quiet_ticks * BEAT_S > JOIN_S:
                    raise StokerError(
                        f"rank {follower.rank} froze, or was cut off, while {follower.beat.progress.phase}"
                    )

    def _missing(self) -> list[int]:
        return [each.rank for each in self.followers if len(each.lines) < len(LINES)]

    async def _admit(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while self._missing():
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            with suppress(OSError, ValueError):
                expected = await send_challenge(connection, self._token)
                hello = await asyncio.wait_for(next_message(connection, Hello, _MAX_HELLO_BYTES), _HELLO_S)
                if same_secret(hello.token, expected) and hello.rank in self._missing():
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.followers[hello.rank - 1].lines[hello.line] = connection
                    continue
            connection.close()

    async def _hear(self, follower: Follower) -> NoReturn:
        while not follower.beat.failure:
            try:
                follower.beat = await next_message(follower.lines["beats"], Beat)
            except OSError as error:
                await asyncio.sleep(_SECOND_THOUGHTS_S / 2)  # whoever started it can say how it ended
                raise StokerError(f"rank {follower.rank} has gone: {error}") from error
            follower.quiet_ticks = 0
            self._heard.set()
            if self._shows_progress:
                self.show_progress(self._own_progress)
        if follower.beat.blameless:
            await asyncio.sleep(_SECOND_THOUGHTS_S)
        raise StokerError(f"{follower.beat.failure} (rank {follower.rank})")


async def next_message(connection: socket.socket, message_type: type[Message], most_bytes: int = 2**30) -> Message:
    size_bytes = int.from_bytes(await _exactly(connection, LENGTH_BYTES))
    if size_bytes > most_bytes:
        raise ValueError(f"a message of {size_bytes} bytes is too long")
    return msgspec.msgpack.decode(await _exactly(connection, size_bytes), type=message_type)


async def _exactly(connection: socket.socket, size_bytes: int) -> bytearray:
    rest = memoryview(data := bytearray(size_bytes))
    while rest:
        if not (count := await asyncio.get_running_loop().sock_recv_into(connection, rest)):
            raise ConnectionResetError("its connection closed")
        rest = rest[count:]
    return data
