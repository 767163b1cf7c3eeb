"""Blocks in Mooncake Store. The worker lends it no memory, so they outlive the worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import islice, takewhile

from stoker_core.cache_report import TierBudget, TierName, TierReport
from stoker_core.errors import StokerError
from stoker_core.launch import WireChoice
from stoker_core.mooncake import master_listens
from stoker_core.tiers.tier import Fill, Link, Pieces
from stoker_engine.cluster.breaker import Breaker
from stoker_engine.cluster.calls import READ_SLOTS, Layout, Outcome, Reply, Usage, Verb
from stoker_engine.cluster.known import KnownBlocks, RefreshQueue, tails_first
from stoker_engine.cluster.session import ClientLog, Session, open_session
from stoker_engine.cluster.usage import METRICS_PORT_VARIABLE

log = logging.getLogger(__name__)

READ_DEADLINE_S = 3.0
SURVEY_S = 1.0
REFRESH_S = 0.5
FULL_PAUSES_S = (0.025, 0.1, 0.2, 0.4, 0.5, 0.5, 0.5, 0.75, 1.0)  # in all, longer than a lease or an offload takes
_JOIN_DEADLINE_S = 30.0
_FLUSH_DEADLINE_S = 10.0
_LONGEST_LEASE_S = 10.0  # Mooncake's default
_WARN_FOR_S = 30.0
_SURVEYS_TO_LEARN_SIZE = 10
_OWNER_FAILED = "a storage process does not answer"


class ClusterTier:
    name = TierName.CLUSTER
    shared = True
    bypassed = False
    enabled = True

    def __init__(self, master: str, host: str, block_bytes: int, wire: WireChoice) -> None:
        self._master, self._host, self._wire = master, host, wire
        self._layout = Layout(block_bytes)
        self._breaker = Breaker()
        self._client_log = ClientLog()
        self._session: Session | None = None  # while the breaker is closed
        self._known = KnownBlocks()
        self._refreshes = RefreshQueue(self._known)
        self._refresh_at_s = 0.0
        self._unsent: dict[bytes, tuple[Link, int]] = {}  # each one's cell; parents come before children
        self._sending = asyncio.Lock()
        self._written = asyncio.Event()
        self._freed = asyncio.Event()
        self._counts = TierReport()
        self._usage: Usage | None = None
        self._blind_surveys = 0
        self._trouble: tuple[float, str] | None = None  # until when it is shown

    @property
    def opening(self) -> bool:
        return self._session is None and not self._breaker.reason

    @property
    def usable(self) -> bool:
        return self._live is not None

    def __contains__(self, name: bytes) -> bool:
        return name in self._unsent or name in self._known

    def names(self) -> list[bytes]:
        return []

    def touch(self, chain: Sequence[bytes]) -> None:
        self._refreshes.note_used(chain)

    async def room(self) -> int:
        while self._live and not self._live.free_cells:
            self._freed.clear()
            await self._freed.wait()
        return len(self._live.free_cells) if self._live else 0

    async def write(self, links: Sequence[Link], fill: Fill) -> None:
        if (session := self._live) is None:
            return
        cells = [session.free_cells.pop() for _ in links[: len(session.free_cells)]]
        if not cells:
            return
        try:
            await fill(session.blocks(cells))
        except BaseException:
            session.free_cells += cells
            raise
        if session is self._live:
            for link, cell in zip(links, cells, strict=False):
                if self._unsent.setdefault(link.name, (link, cell))[1] != cell:
                    session.free_cells.append(cell)
            self._written.set()

    @asynccontextmanager
    async def read(self, names: Sequence[bytes]) -> AsyncIterator[Pieces]:
        session, names = self._live, names[: self._layout.batch_blocks]
        if session is None or not names:
            yield []
            return
        slot, getting, count = None, None, 0
        try:
            try:
                async with asyncio.timeout(READ_DEADLINE_S):
                    if found := self._take_in(session, names, await session.call(Verb.FIND, names)):
                        slot = await session.free_slots.get()
                        getting = session.call(Verb.GET, names[:found], slot[:found])
                        count = self._take_in(session, names[:found], await asyncio.shield(getting))
            except TimeoutError:
                self._counts.failed_reads += 1
                self._warn(f"a read from the cluster cache took over {READ_DEADLINE_S:g} s")
            self._counts.read_bytes += count * self._layout.block_bytes
            self._counts.active_bytes += count * self._layout.block_bytes
            yield session.blocks(slot[:count]) if slot else []
        finally:
            self._counts.active_bytes -= count * self._layout.block_bytes
            if slot and getting:
                getting.add_done_callback(lambda done: self._release(session, slot, done.result()))

    def set_budget(self, budget: TierBudget) -> None:
        """The store's size is not a worker's to set."""

    def set_retiring(self, retiring: bool) -> None:
        """Any number of processes can use the store."""

    async def trim(self, keep_bytes: int) -> None:
        """Only the master knows what is coldest, and it takes no target. So this drops all of Stoker's, or nothing."""
        if keep_bytes:
            return
        async with self._sending:
            session = self._live
            self._forget()
            if session is None or (await session.call(Verb.FLUSH, deadline_s=_FLUSH_DEADLINE_S)).error:
                self._warn("the cluster cache was not flushed, because it was out of reach")
            else:
                self._known.clear()
                await self._survey(session)

    def report(self) -> TierReport:
        """Without the master's metrics, both sizes are what this worker knows to be there. Capacity is never 0."""
        counts, block_bytes = self._counts, self._layout.block_bytes
        usage = self._usage or Usage(len(self._known) * block_bytes, len(self._known) * block_bytes, 0)
        return TierReport(
            used_bytes=usage.used_bytes,
            capacity_bytes=max(usage.capacity_bytes, block_bytes),
            active_bytes=counts.active_bytes,
            written_bytes=counts.written_bytes,
            read_bytes=counts.read_bytes,
            evicted_blocks=counts.evicted_blocks,
            dropped_blocks=counts.dropped_blocks,
            failed_reads=counts.failed_reads,
            checksum_failures=counts.checksum_failures,
            warning=self._warning(),
        )

    async def run(self, on_change: Callable[[bytes], None]) -> None:
        while True:
            try:
                reason = await self._connect()
            except (StokerError, OSError) as error:
                reason = str(error)
            if reason != self._breaker.reason:
                log.warning("the cluster cache is not in use: %s", reason)
            self._session = None
            await asyncio.sleep(self._breaker.open(reason, _now_s()))

    @property
    def _live(self) -> Session | None:
        return self._session if self._session and not self._session.error else None

    async def _connect(self) -> str:
        """Probe the store with a new client, use it for as long as it works, and say why it does not."""
        if not await master_listens(self._master):
            return f"its master at {self._master} does not answer"
        async with open_session(self._master, self._host, self._wire, self._layout, self._client_log) as session:
            probe = await session.call(Verb.PROBE, deadline_s=_JOIN_DEADLINE_S)
            if not probe.error and Outcome.FAILED not in probe.outcomes:
                await self._use(session)
            return session.error or _OWNER_FAILED

    async def _use(self, session: Session) -> None:
        if self._breaker.reason:
            log.info("the cluster cache is in use again")
        self._breaker.close(_now_s())
        self._session, self._blind_surveys, self._trouble = session, 0, None
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(work(session)) for work in (self._keep_sending, self._keep_surveying)]
                await session.ended.wait()
                for task in tasks:
                    task.cancel()
        finally:
            self._counts.dropped_blocks += len(self._unsent)
            self._forget()  # a master that was away may have lost everything

    async def _keep_surveying(self, session: Session) -> None:
        while True:
            await self._survey(session)
            self._known.expire(_now_s())
            await asyncio.sleep(SURVEY_S)

    async def _survey(self, session: Session) -> None:
        usage = (await session.call(Verb.SURVEY)).usage
        self._blind_surveys = 0 if usage else self._blind_surveys + 1
        if usage and self._usage:
            self._counts.evicted_blocks += max(0, usage.evicted_keys - self._usage.evicted_keys)
        if usage or self._blind_surveys >= _SURVEYS_TO_LEARN_SIZE:
            self._usage = usage

    async def _keep_sending(self, session: Session) -> None:
        """Puts and refreshes take turns, so that a refresh never finds a block missing that is on its way."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_S):
                    await self._written.wait()
            async with self._sending:
                if self._unsent:
                    await self._put(session, list(islice(self._unsent.values(), self._layout.batch_blocks)))
                if not self._unsent:
                    self._written.clear()
                if _now_s() >= self._refresh_at_s:
                    await self._refresh(session)

    async def _store(self, session: Session, batch: list[tuple[Link, int]]) -> set[bytes]:
        """The master makes a little room after each refusal, so only tries that gain nothing count as retries."""
        stored: set[bytes] = set()
        retries = 0
        while True:
            reply = await session.call(Verb.PUT, [link.name for link, _ in batch], [cell for _, cell in batch])
            outcomes = list(zip(batch, reply.outcomes, strict=False))
            stored.update(link.name for (link, _), outcome in outcomes if outcome is Outcome.DONE)
            batch = [each for each, outcome in outcomes if outcome is Outcome.FULL]
            if Outcome.FAILED in reply.outcomes:
                self._fail(session)
            if not batch:
                return stored
            retries = 0 if Outcome.DONE in reply.outcomes else retries
            if retries == len(FULL_PAUSES_S):
                self._refresh_at_s = _now_s() + _LONGEST_LEASE_S  # leases may be what keeps it from evicting
                self._warn("the cluster cache takes no blocks: it is full of leased ones, or nobody lends it memory")
                return stored
            await asyncio.sleep(FULL_PAUSES_S[retries])
            retries += 1

    async def _put(self, session: Session, batch: list[tuple[Link, int]]) -> None:
        stored = await self._store(session, batch)
        for link, cell in batch:
            del self._unsent[link.name]
            session.free_cells.append(cell)
            if link.name in stored:
                self._known.confirm(link.name, link.parent, _now_s())
                self._refreshes.note_written(link.name, link.parent)
        self._counts.written_bytes += len(stored) * self._layout.block_bytes
        self._counts.dropped_blocks += len(batch) - len(stored)
        self._freed.set()

    async def _refresh(self, session: Session) -> None:
        chains = self._refreshes.take()
        if not (names := tails_first(chains)):
            return
        reply = await session.call(Verb.REFRESH, names)
        held = {name for name, outcome in zip(names, reply.outcomes, strict=False) if outcome is Outcome.DONE}
        for chain in chains:
            run = list(takewhile(lambda name: name in held or name in self._unsent, chain))
            self._known.confirm_run([name for name in run if name in held], _now_s())
            self._known.forget(chain[len(run) :])  # so that the gap is offered again when the chain is next used
        self._refresh_at_s = _now_s() + REFRESH_S

    def _take_in(self, session: Session, names: Sequence[bytes], reply: Reply) -> int:
        """Learn from the reply to a lookup or a get, and say for how many leading blocks it went well."""
        count = len(list(takewhile(lambda outcome: outcome is Outcome.DONE, reply.outcomes)))
        if session is self._live:
            self._known.confirm_run(names[:count], _now_s())
        if count == len(names):
            return count
        if names[count] in self._known:
            self._known.clear()  # it has lost more than this worker thought
        if reply.error or reply.outcomes[count] is not Outcome.ABSENT:
            self._counts.failed_reads += 1
            self._counts.checksum_failures += not reply.error and reply.outcomes[count] is Outcome.DAMAGED
        if Outcome.DAMAGED in reply.outcomes:
            self._warn("the cluster cache returned a damaged block, which was removed")
        return count

    def _release(self, session: Session, slot: range, reply: Reply) -> None:
        if Outcome.FAILED not in reply.outcomes:
            session.free_slots.put_nowait(slot)
            return
        session.retired_slots += 1
        self._fail(session)
        if session.retired_slots >= READ_SLOTS - 1:
            session.end(_OWNER_FAILED)

    def _fail(self, session: Session) -> None:
        if session is self._live:
            self._warn(f"the cluster cache is missing blocks: {_OWNER_FAILED}")
            if self._breaker.trips(_now_s()):
                session.end(_OWNER_FAILED)

    def _forget(self) -> None:
        if self._session:
            self._session.free_cells += [cell for _, cell in self._unsent.values()]
        self._unsent.clear()
        self._known.clear()
        self._refreshes.clear()
        self._freed.set()

    def _warn(self, text: str) -> None:
        if text != self._warning():
            log.warning("%s", text)
        self._trouble = (_now_s() + _WARN_FOR_S, text)

    def _warning(self) -> str | None:
        if reason := (self._session.error if self._session else self._breaker.reason):
            return f"the cluster cache is not in use: {reason}"
        if self._trouble and _now_s() < self._trouble[0]:
            return self._trouble[1]
        if self._blind_surveys >= _SURVEYS_TO_LEARN_SIZE:
            return f"the cluster cache's size is unknown: nobody lends it memory, or {METRICS_PORT_VARIABLE} is not set"
        return None


def _now_s() -> float:
    return asyncio.get_running_loop().time()
