"""Serves the queue on the lead, and empties its outboxes."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from msgspec.structs import replace

from stoker_agent.database.choice import store_for
from stoker_agent.database.interface import StoreError
from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_agent.incidents.webhook import DeliveryError, post_json
from stoker_agent.queue.events import BatchEvent, signed
from stoker_agent.queue.store import QueueStore
from stoker_core.errors import StokerError
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.event import by
from stoker_fleet.queue import BATCHES_PATH, CHANGE_PATH, BatchesQuery, BatchSummary, QueueChange, QueueStatus
from stoker_fleet.queue_wire import (
    LOOK_UP_PATH,
    MAX_MESSAGE_BYTES,
    PULL_PATH,
    SUBMIT_PATH,
    BatchAnswer,
    BatchLookUp,
    Grant,
    NewBatch,
    Pull,
)
from stoker_fleet.usage import send_credit

log = logging.getLogger(__name__)

SUBJECT = "queue"  # in the journal
_ROUND_S = 1.0
_EVENTS_AT_ONCE = 16
_EVENT_TIMEOUT_S = 10.0

Answer = TypeVar("Answer")


class QueueDuty:
    """The store lives on a thread of its own, since every change waits for the disk."""

    def __init__(self, post: Post) -> None:
        self._post, self._node = post, post.node
        self._place = store_for(post.fleet, post.directory, post.epoch if post.fleet.store else None)
        self._thread = ThreadPoolExecutor(1, "queue")
        self._store: QueueStore | None = None
        self._troubles: dict[str, str] = {}  # by what cannot be done

    def routes(self) -> list[web.RouteDef]:
        return [
            _large_endpoint(SUBMIT_PATH, NewBatch, self._submit),
            _large_endpoint(PULL_PATH, Pull, self._pull),
            endpoint(LOOK_UP_PATH, BatchLookUp, self._look_up),
            endpoint(BATCHES_PATH, BatchesQuery, self._batches),
            endpoint(CHANGE_PATH, QueueChange, self._change),
        ]

    async def run(self) -> None:
        if not self._post.leads:
            return
        try:
            await asyncio.gather(
                self._keep_at("keep its records", self._tend),
                self._keep_at("be read", self._publish),
                self._keep_at("bill its work", self._bill),
                self._keep_at("send its events", self._send_events),
            )
        finally:
            self._thread.submit(self._close)

    async def _keep_at(self, job: str, do_round: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await do_round()
                self._note_trouble(job, None)
            except StokerError as error:
                self._note_trouble(job, str(error))
            except Exception as error:
                if job not in self._troubles:
                    log.exception("the queue met a bug")
                self._note_trouble(job, f"it met a bug ({type(error).__name__}); see the agent's log")
            await asyncio.sleep(_ROUND_S)

    def _note_trouble(self, job: str, cause: str | None) -> None:
        if bool(cause) != (job in self._troubles):
            self._node.store.journal(SUBJECT, f"cannot {job}: {cause}" if cause else f"can {job} again")
        if cause:
            self._troubles[job] = cause
        else:
            self._troubles.pop(job, None)
        self._show(self._node.queue or QueueStatus())

    def _show(self, status: QueueStatus) -> None:
        jobs = {cause: job for job, cause in reversed(self._troubles.items())}  # one cause may stop them all
        self._node.queue = replace(status, troubles=[f"cannot {job}: {cause}" for cause, job in jobs.items()])

    async def _use(self, work: Callable[[QueueStore], Answer]) -> Answer:
        """As one transaction."""
        if not self._post.leads:
            raise StokerError(f"by its own fleet file, {self._node.id} is not the lead: {self._post.fleet.lead} is")

        def transact() -> Answer:
            store = self._store = self._store or QueueStore(self._place, self._post.fleet.queue)
            try:
                with store.records.transaction():
                    return work(store)
            except StoreError:
                store.leases.restart_clocks()
                raise

        return await asyncio.wrap_future(self._thread.submit(transact))

    def _close(self) -> None:
        if self._store:
            self._store.records.close()
            self._store = None

    async def _tend(self) -> None:
        await self._use(lambda store: store.tend(time.time(), time.monotonic()))

    async def _publish(self) -> None:
        self._show(await self._use(lambda store: store.status(time.time(), time.monotonic())))

    async def _bill(self) -> None:
        if credit := await self._use(lambda store: store.billing.next_credit()):
            await send_credit(self._post.client.link(self._node.id), credit)
            await self._use(lambda store: store.billing.credited())

    async def _send_events(self) -> None:
        url, key_file = self._post.fleet.queue.webhook_url, self._post.fleet.queue.webhook_key_file
        while (
            url and key_file and (due := await self._use(lambda store: store.events.due(time.time(), _EVENTS_AT_ONCE)))
        ):
            await asyncio.gather(*(self._send_event(event, url, key_file) for event in due))

    async def _send_event(self, event: BatchEvent, url: str, key_file: str) -> None:
        """Even a refusal is tried again, since an operator may mend the key or the receiver meanwhile."""
        try:
            await post_json(partial(signed, event, url, key_file), _EVENT_TIMEOUT_S)
        except DeliveryError as error:
            retry_after_s = error.retry_after_s
            self._note_trouble("reach its webhook", str(error))
            if not await self._use(lambda store: store.events.postpone(event, time.time(), retry_after_s)):
                log.warning("an event of batch %s was given up on: %s", event.batch, error)
        else:
            self._note_trouble("reach its webhook", None)
            await self._use(lambda store: store.events.forget(event))

    async def _submit(self, batch: NewBatch) -> str | None:
        refusal = await self._use(lambda store: store.shelf.add(batch, time.time()))
        if not (refusal or (self._node.queue and batch.origin.model in self._node.queue.models)):
            await self._publish()  # idle gateways do not pull until a status shows work
            self._node.announce()
        return refusal

    async def _pull(self, pull: Pull) -> Grant:
        return await self._use(lambda store: store.leases.pull(pull, time.time(), time.monotonic()))

    async def _look_up(self, wanted: BatchLookUp) -> BatchAnswer | None:
        return await self._use(lambda store: store.shelf.look_up(wanted, time.time()))

    async def _batches(self, query: BatchesQuery) -> list[BatchSummary]:
        return await self._use(lambda store: store.census.batches(query))

    async def _change(self, change: QueueChange) -> None:
        refuse_if_watching(self._post.fleet.watch_only)

        async def make() -> None:
            line = await self._use(lambda store: store.change(change, time.time()))
            self._node.store.journal(SUBJECT, line + by(change.actor), change.actor)
            await self._publish()
            self._node.announce()

        await asyncio.shield(make())  # it is journaled even if the client leaves


def _large_endpoint(path: str, body_type: Any, handle: Callable[..., Awaitable[object]]) -> web.RouteDef:
    ordinary = endpoint(path, body_type, handle).handler

    async def handler(request: web.Request) -> web.StreamResponse:
        return await ordinary(request.clone(client_max_size=MAX_MESSAGE_BYTES))

    return web.post(path, handler)
