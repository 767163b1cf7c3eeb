"""Who leads, in a fleet with a `store`. It is given its clock and its table, so it runs in virtual time too.

    a renewal is sent     the store takes it                 the lead stops acting     another may take the lease
           |---------------------|------------------------------------|-------------------------|
           |<------ LEASE_S - MARGIN_S, by the lead's own clock ----->|                         |
                                 |<----------------- LEASE_S, by the store's clock ------------>|

So no two clocks need agree on the time, only roughly on its pace.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from stoker_core.errors import StokerError
from stoker_fleet.leadership import Leadership

LEASE_S = 6.0
MARGIN_S = 1.0
POLL_S = 0.5
SETTLE_S = 3.0  # the favourite's head start, when an agent or the store has just started
HAND_OVER_S = 5.0  # a named successor's
_RENEW_S = 0.5
_WATCH_S = 0.1
_PARTING_S = 3.0  # for a term's work to stop and its lease to be released


@dataclass(frozen=True)
class Lease:
    epoch: int
    holder: str  # "" if there has been none
    left_s: float  # negative once it has run out
    successor: str = ""


class LeaseTable(Protocol):
    """Each call is atomic, and ends in a bounded time. One that raises `StokerError` may have counted, or may yet."""

    async def read(self) -> Lease: ...

    async def take(self, node_id: str, seen_epoch: int, epoch: int) -> bool:
        """Only if it still has `seen_epoch`, and has run out."""

    async def renew(self, epoch: int) -> bool:
        """Only if it still has that epoch."""

    async def release(self, epoch: int, successor: str, actor: str) -> None: ...


class Term:
    """One unbroken time as the lead. Once over, it never resumes."""

    def __init__(self, node_id: str, epoch: int, earlier: str, asked_s: float, now_s: Callable[[], float]) -> None:
        self.node_id, self.epoch, self.earlier = node_id, epoch, earlier
        self.why_over = "it could not renew its lease in time"
        self._now_s = now_s
        self._until_s = asked_s + LEASE_S - MARGIN_S

    @property
    def live(self) -> bool:
        """By the clock and not by a timer, since the timers of a process that thaws fire in any order."""
        return self._now_s() < self._until_s

    def extend(self, asked_s: float) -> None:
        if self.live:
            self._until_s = asked_s + LEASE_S - MARGIN_S

    def end(self, why: str) -> None:
        if self.live:
            self._until_s, self.why_over = float("-inf"), why


class Election:
    def __init__(
        self,
        node_id: str,
        preferred: str,
        table: LeaseTable,
        now_s: Callable[[], float],
        on_change: Callable[[], None] = lambda: None,
        poll_s: float = POLL_S,
    ) -> None:
        self._id, self._preferred, self._table = node_id, preferred, table
        self._now_s, self._on_change, self._poll_s = now_s, on_change, poll_s
        self._lease = Lease(0, "", 0.0)
        self._term: Term | None = None
        self._parting: tuple[str, str] | None = None  # the successor, and who asked
        self._error: str | None = None
        self._readable_since_s: float | None = None
        self._has_seen_a_lead = False
        self._stands = True
        self._parted = asyncio.Event()  # the last term is over, and its lease released if it resigned
        self.least_epoch = 0  # that a node has seen; it may be from before the fleet had this store

    def status(self) -> Leadership:
        term = self._term if self._term and self._term.live else None
        return Leadership(self._lease.holder, self._lease.epoch, bool(term), term.earlier if term else "", self._error)

    async def run(self, lead: Callable[[Term], Coroutine[None, None, None]]) -> None:
        """Until cancelled. `lead` runs for each term, and is cancelled at its end."""
        while True:
            while (term := await self._try_to_win()) is None:
                await asyncio.sleep(self._poll_s)
            self._term, self._parting = term, None
            self._parted.clear()
            self._on_change()
            await self._hold(term, lead)
            self._on_change()
            if self._parting:
                await self.release()
            self._parted.set()

    @asynccontextmanager
    async def standing_aside(self) -> AsyncIterator[None]:
        """For an agent that is about to start anew: another can lead at once, and not only when the lease runs out."""
        self._stands = False
        try:
            if self._term:
                self.resign("its agent starts anew")
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._parted.wait(), _PARTING_S)
            yield
        finally:
            self._stands = True

    def resign(self, why: str, successor: str = "", actor: str = "") -> None:
        """It stops acting at once. The lease is released when its work has stopped."""
        if self._term and self._term.live:
            self._term.end(why)
            self._parting = (successor, actor)

    async def release(self) -> None:
        """Spares the next lead its wait. If it fails, the lease runs out by itself."""
        if self._term and not self._term.live:
            with suppress(StokerError):
                await self._table.release(self._term.epoch, *(self._parting or ("", "")))

    async def _hold(self, term: Term, lead: Callable[[Term], Coroutine[None, None, None]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            work = [tasks.create_task(self._keep_renewing(term)), tasks.create_task(lead(term))]
            try:
                while term.live:
                    await asyncio.sleep(_WATCH_S)
            finally:
                term.end("its agent is stopping")
            for task in work:
                task.cancel()

    async def _keep_renewing(self, term: Term) -> None:
        while term.live:
            asked_s = self._now_s()
            try:
                if await self._table.renew(term.epoch):
                    term.extend(asked_s)
                else:
                    term.end("the lease has passed to another")
                self._note(self._lease, None)
            except StokerError as error:
                self._note(self._lease, str(error))
            await asyncio.sleep(_RENEW_S)

    async def _try_to_win(self) -> Term | None:
        try:
            lease = await self._table.read()
            self._note(lease, None)
            epoch, asked_s = 1 + max(lease.epoch, self.least_epoch), self._now_s()
            if not (self._may_take(lease) and self._stands and await self._table.take(self._id, lease.epoch, epoch)):
                return None
        except StokerError as error:
            self._note(self._lease, str(error))
            return None
        self._lease, self._has_seen_a_lead = Lease(epoch, self._id, LEASE_S), True
        return Term(self._id, epoch, "" if lease.holder == self._id else lease.holder, asked_s, self._now_s)

    def _may_take(self, lease: Lease) -> bool:
        """The favourite is the named successor; else the last lead; else, when the fleet starts, the fleet file's."""
        if lease.left_s > 0:
            self._has_seen_a_lead = True
            return False
        if self._id == (lease.successor or (lease.holder if self._has_seen_a_lead else self._preferred)):
            return True
        if lease.successor and -lease.left_s < HAND_OVER_S:
            return False
        return self._readable_since_s is not None and self._now_s() - self._readable_since_s >= SETTLE_S

    def _note(self, lease: Lease, error: str | None) -> None:
        if error or self._readable_since_s is None:
            self._readable_since_s = None if error else self._now_s()
        changed = (lease.epoch, lease.holder, error) != (self._lease.epoch, self._lease.holder, self._error)
        self._lease, self._error = lease, error
        if changed:
            self._on_change()
