"""A gateway's requests on one worker."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from stoker_core.protocol import (
    CacheChanges,
    Forward,
    Move,
    Output,
    Outputs,
    Pull,
    Refusal,
    Refused,
    Relayed,
    Release,
    Resync,
    Submit,
    ToWorker,
    TrialBegins,
)
from stoker_gateway.routing.index import WorkerIndex

Piece = TypeVar("Piece", Output, Relayed)


class LegError(Exception):
    """A worker will not finish its part of a request: it refused, or (with no `refused`) it was lost."""

    def __init__(self, worker_id: str, refused: Refused | None = None, *, alone: bool = False) -> None:
        super().__init__(f"{worker_id} " + (f"refused it: {refused.message}" if refused else "was lost"))
        self.worker_id = worker_id
        self.refused = refused
        self.alone = alone  # its trial had begun
        is_lost = refused is None or refused.reason is Refusal.LOST
        self.summary = f"{worker_id} " + (f"refused it ({refused.reason})" if refused and not is_lost else "was lost")


class Leg(Generic[Piece]):
    """One worker's part of a request. Closing it stops the work and drops any lease."""

    def __init__(self, link: "WorkerLink", request_id: str, inbox: asyncio.Queue[Piece | LegError]) -> None:
        self._link = link
        self._request_id = request_id
        self.alone = False
        self.on_pull: Callable[[Pull], None] = lambda _: None  # at once, however slowly the client reads
        self.inbox: asyncio.Queue[Piece | LegError] = inbox  # bounded by the request's max_tokens

    async def next(self) -> Piece:
        item = await self.inbox.get()
        if isinstance(item, LegError):
            raise item
        return item

    def move(self) -> None:
        self._link.move(self._request_id)

    def close(self) -> None:
        self._link.release(self._request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WorkerLink:
    def __init__(self, worker_id: str, send: Callable[[ToWorker], None], index: WorkerIndex) -> None:
        self._worker_id = worker_id
        self._index = index
        self._send = send
        self._legs: dict[str, Leg[Any]] = {}  # those for which the worker still holds something

    def open(self, request: Submit | Forward, inbox: asyncio.Queue[Piece | LegError]) -> Leg[Piece]:
        leg = self._legs[request.request_id] = Leg(self, request.request_id, inbox)
        self._send(request)
        return leg

    def move(self, request_id: str) -> None:
        self._send(Move(request_id))

    def release(self, request_id: str) -> None:
        if self._legs.pop(request_id, None):
            self._send(Release(request_id))

    def receive(self, message: Outputs | Refused | TrialBegins | CacheChanges | Relayed) -> None:
        if isinstance(message, Relayed):
            if leg := (self._legs.pop if message.last else self._legs.get)(message.request_id, None):
                leg.inbox.put_nowait(message)
            return
        if isinstance(message, CacheChanges):
            if not self._index.apply(message):
                self._send(Resync())
            return
        if isinstance(message, TrialBegins):
            if leg := self._legs.get(message.request_id):
                leg.alone = True
            return
        if isinstance(message, Refused):
            if leg := self._legs.pop(message.request_id, None):
                leg.inbox.put_nowait(LegError(self._worker_id, message))
            return
        for request_id, pull in message.pulls.items():
            if leg := self._legs.get(request_id):
                leg.on_pull(pull)
        for output in message.outputs:
            if leg := self._legs.get(output.request_id):
                leg.inbox.put_nowait(output)
                if output.finish and not output.ticket:
                    del self._legs[output.request_id]

    def abandon(self) -> None:
        """Fail every leg. The releases matter to a worker that is only stalled, and may come back."""
        for request_id, leg in list(self._legs.items()):
            leg.inbox.put_nowait(LegError(self._worker_id, alone=leg.alone))
            self.release(request_id)
