"""A worker's end of one store client: its process, the memory they share, and the calls in flight."""

import asyncio
import itertools
import logging
import mmap
import os
import socket
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import msgspec

from stoker_core.errors import StokerError
from stoker_core.launch import WireChoice
from stoker_engine.cluster.calls import Call, ClientSpec, Layout, Reply, Verb

log = logging.getLogger(__name__)

CALL_DEADLINE_S = 4.0  # above Mooncake's own timeouts, which do not cover every case
_MAX_LINE_BYTES = 2**20
_LOG_LINES_PER_MINUTE = 5


class Session:
    """Nothing of it is used again once it has ended, so whatever Mooncake still writes lands nowhere that matters."""

    def __init__(self, layout: Layout, memory: mmap.mmap, writer: asyncio.StreamWriter) -> None:
        self._layout = layout
        self._view = memoryview(memory)
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._ids = itertools.count()
        self._calls: dict[int, tuple[asyncio.Future[Reply], asyncio.TimerHandle]] = {}
        self.free_cells = list(layout.write_cells)
        self.free_slots: asyncio.LifoQueue[range] = asyncio.LifoQueue()
        for slot in layout.read_slots:
            self.free_slots.put_nowait(slot)
        self.retired_slots = 0
        self.error: str | None = None  # why it ended
        self.ended = asyncio.Event()

    def blocks(self, cells: Sequence[int]) -> list[memoryview]:
        return [self._view[start : start + self._layout.block_bytes] for start in map(self._layout.offset, cells)]

    def call(
        self, verb: Verb, names: Sequence[bytes] = (), cells: Sequence[int] = (), deadline_s: float = CALL_DEADLINE_S
    ) -> asyncio.Future[Reply]:
        """A reply with an error, or none in time, ends the session. Shield the future to learn when cells are free."""
        call = Call(next(self._ids), verb, list(names), list(cells))
        reply: asyncio.Future[Reply] = self._loop.create_future()
        if self.error:
            reply.set_result(Reply(call.id, error=self.error))
        else:
            timer = self._loop.call_later(deadline_s, self.end, f"it did not answer within {deadline_s:g} s")
            self._calls[call.id] = (reply, timer)
            self._writer.write(msgspec.json.encode(call) + b"\n")
        return reply

    def end(self, reason: str) -> None:
        self.error = self.error or reason
        self.ended.set()
        for call_id in list(self._calls):
            self._settle(Reply(call_id, error=self.error))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            async for line in reader:
                reply = msgspec.json.decode(line, type=Reply)
                if reply.error:
                    self.end(reply.error)
                elif reply.id in self._calls:
                    self._settle(reply)
        self.end("its client process ended")

    def _settle(self, reply: Reply) -> None:
        future, timer = self._calls.pop(reply.id)
        timer.cancel()
        if not future.done():
            future.set_result(reply)


class ClientLog:
    """Mooncake logs a line for each key of each failed call. This passes on the first few of each minute."""

    def __init__(self) -> None:
        self._minute_ends_s = 0.0
        self._lines = 0

    async def relay(self, output: asyncio.StreamReader) -> None:
        while text := await output.read(2**16):
            if (now_s := asyncio.get_running_loop().time()) >= self._minute_ends_s:
                self._minute_ends_s, self._lines = now_s + 60, 0
            for line in text.splitlines()[: _LOG_LINES_PER_MINUTE - self._lines]:
                self._lines += 1
                log.info("Mooncake Store: %s", line[:300].decode(errors="replace"))


@asynccontextmanager
async def open_session(
    master: str, host: str, wire: WireChoice, layout: Layout, client_log: ClientLog
) -> AsyncIterator[Session]:
    """Raises `OSError` or `StokerError`. The first call must be a probe."""
    if sys.platform != "linux":
        raise StokerError("Mooncake runs only on Linux")
    async with AsyncExitStack() as stack:
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        with theirs, os.fdopen(os.memfd_create("stoker-cluster"), "r+b") as file:
            file.truncate(layout.size_bytes)
            memory = mmap.mmap(file.fileno(), layout.size_bytes)
            spec = ClientSpec(master, host, wire, layout, file.fileno(), theirs.fileno())
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "stoker_engine.cluster.client", msgspec.json.encode(spec)),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=(spec.memory_fd, spec.socket_fd),
            )
        assert process.stdout is not None
        stack.push_async_callback(_kill, process, asyncio.create_task(client_log.relay(process.stdout)))
        reader, writer = await asyncio.open_unix_connection(sock=ours, limit=_MAX_LINE_BYTES)
        stack.callback(writer.transport.abort)
        session = Session(layout, memory, writer)
        stack.callback(asyncio.create_task(session.listen(reader)).cancel)
        stack.callback(session.end, "the worker is stopping")
        yield session


async def _kill(process: asyncio.subprocess.Process, relaying: asyncio.Task[None]) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await relaying
    await process.wait()
