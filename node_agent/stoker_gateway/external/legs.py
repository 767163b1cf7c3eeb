"""One attempt's calls to servers. Whichever is being read, the failure of any is raised."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from stoker_core.protocol import Forward, Relayed
from stoker_core.sse import EventParser
from stoker_gateway.dispatch.link import Leg, LegError
from stoker_gateway.external.bodies import Body, encoded
from stoker_gateway.external.chunks import FINISH_REASONS, Chunk, ServerError, read_chunk, read_error
from stoker_gateway.routing.load import WorkerLoad

MAX_WHOLE_BYTES = 16 * 2**20  # a prefill server's answer lists the prompt's blocks
_DONE = b"[DONE]"

Inbox = asyncio.Queue[Relayed | LegError]
Opener = Callable[[WorkerLoad, Forward, Inbox], Leg[Relayed]]


class Reply:
    """It ends with a finish reason, or has an `error`."""

    def __init__(self, worker_id: str, streamed: bool) -> None:
        self.worker_id = worker_id
        self.chunks: deque[Chunk] = deque()
        self.ended = False
        self.error: ServerError | None = None  # it comes after `chunks`
        self._events = EventParser() if streamed else None
        self._whole = bytearray()
        self._finished = False

    def feed(self, piece: Relayed) -> None:
        if self.ended:
            return
        try:
            if self._events and piece.status == 200:
                self._feed_stream(self._events, piece)
            else:
                self._feed_whole(piece)
            if piece.last and not self._finished:
                raise ServerError("cut its answer short")
            self.ended = piece.last
        except ServerError as error:
            error.worker_id, self.error, self.ended = self.worker_id, error, True

    def _feed_stream(self, parser: EventParser, piece: Relayed) -> None:
        try:
            events = parser.feed(piece.data)
        except ValueError as error:
            raise ServerError(f"sent too much at once: {error}") from None
        for event in events:
            if event.data.strip() != _DONE:
                self._take(read_chunk(event.data))

    def _feed_whole(self, piece: Relayed) -> None:
        self._whole += piece.data
        if len(self._whole) > MAX_WHOLE_BYTES:
            raise ServerError(f"sent an answer of over {MAX_WHOLE_BYTES >> 20} MiB")
        if piece.last and piece.status != 200:
            raise read_error(bytes(self._whole), piece.status)
        if piece.last:
            self._take(read_chunk(bytes(self._whole)))

    def _take(self, chunk: Chunk) -> None:
        if reason := chunk.choice.finish_reason:
            if reason not in FINISH_REASONS:  # such as "abort", after which the usage follows as if all were well
                raise ServerError("gave the request up")
            self._finished = True
        self.chunks.append(chunk)


class Legs:
    """Leaving it closes every call."""

    def __init__(self, opener: Opener, request_id: str, path: str) -> None:
        self.request_id = request_id
        self._opener = opener
        self._path = path
        self._inbox: Inbox = asyncio.Queue()  # an adapter bounds each answer
        self._replies: dict[str, Reply] = {}
        self._legs: list[Leg[Relayed]] = []
        self._only: Reply | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for leg in self._legs:
            leg.close()

    def call(self, worker: WorkerLoad, body: Body, headers: dict[str, str] | None = None) -> Reply:
        leg_id, headers = f"{self.request_id}/{len(self._legs)}", {"X-Request-Id": self.request_id} | (headers or {})
        self._legs.append(self._opener(worker, Forward(leg_id, self._path, encoded(body), headers), self._inbox))
        self._replies[leg_id] = Reply(worker.id, streamed=body["stream"])
        return self._replies[leg_id]

    def rely_only_on(self, reply: Reply) -> None:
        """Its server has the KV, so the other one no longer matters."""
        self._only = reply

    async def next(self, reply: Reply) -> Chunk | None:
        """None at its end. Raises `ServerError` or `LegError`."""
        while not reply.chunks:
            for each in [self._only] if self._only else self._replies.values():
                if each.error:
                    raise each.error
            if reply.ended:
                return None
            item = await self._inbox.get()
            if isinstance(item, Relayed):
                self._replies[item.request_id].feed(item)
            elif self._only is None or item.worker_id == self._only.worker_id:
                raise item
        return reply.chunks.popleft()

    async def whole(self, reply: Reply) -> Chunk:
        return await self.next(reply) or Chunk()
