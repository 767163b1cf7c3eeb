"""The routes for keys and usage, and the count of GPU time."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from aiohttp import web

from stoker_agent.accounts.gpu_count import gpus_by_model
from stoker_agent.accounts.key_keeper import KeyKeeper
from stoker_agent.accounts.pricing import Prices
from stoker_agent.accounts.reports import report_usage
from stoker_agent.accounts.usage_store import UsageStore
from stoker_agent.database.choice import store_for
from stoker_agent.duty import Post
from stoker_agent.endpoint import endpoint
from stoker_core.errors import StokerError
from stoker_fleet import api_keys
from stoker_fleet.abilities import refuse_if_watching
from stoker_fleet.client.account_client import CREATE_PATH, KEYS_PATH, OPEN_PATH, REVOKE_PATH, RING_PATH, USAGE_PATH
from stoker_fleet.usage import CREDIT_PATH, Credit
from stoker_fleet.usage_report import UsageQuery, UsageReport

log = logging.getLogger(__name__)

KEYS_SUBJECT = "keys"  # in the journal
_GPU_COUNT_S = 5.0

Result = TypeVar("Result")


class AccountDesk:
    def __init__(self, post: Post) -> None:
        self._post = post
        store = store_for(post.fleet, post.directory, post.epoch if post.fleet.store else None)
        self._keys = KeyKeeper(store, (node.id for node in post.fleet.nodes if node.gateway), self._journal)
        self._store = UsageStore(store, Prices(post.fleet))
        self._thread = ThreadPoolExecutor(1, "usage")

    def routes(self) -> list[web.RouteDef]:
        keys = self._keys
        routes = [
            endpoint(CREDIT_PATH, Credit, self._credit),
            endpoint(USAGE_PATH, UsageQuery, self._report),
            endpoint(KEYS_PATH, None, keys.listed),
            endpoint(RING_PATH, api_keys.RingQuery, keys.next_ring),
            endpoint(CREATE_PATH, api_keys.KeyCreation, self._create_key),
            endpoint(REVOKE_PATH, api_keys.KeyRevocation, keys.revoke),
            endpoint(OPEN_PATH, api_keys.Opening, keys.stop_requiring),
        ]
        return routes if self._post.leads else [endpoint(route.path, object, self._refuse) for route in routes]

    async def run(self) -> None:
        try:
            await self._count_gpus()
        finally:
            self._thread.submit(self._store.close)

    async def _count_gpus(self) -> None:
        running_since, problem = None, None
        while self._post.leads:
            await asyncio.sleep(_GPU_COUNT_S)
            view = self._post.client.view()
            if running_since is None:  # a gateway that has outlived the last agent shows that the fleet ran meanwhile
                running_since = min([view.at - _GPU_COUNT_S, *(g.started_at for g in view.gateways if g.started_at)])
            try:
                await self._off_loop(self._keep_books, gpus_by_model(self._post.fleet, view), running_since, view.at)
                problem = None
            except StokerError as error:
                if problem != str(error):
                    log.warning("GPU time is not counted: %s", error)
                problem = str(error)

    def _keep_books(self, gpus: dict[str, float], running_since: float, now: float) -> None:
        self._store.count_gpus(gpus, running_since, now)
        self._store.forget_old(now)

    async def _create_key(self, creation: api_keys.KeyCreation) -> api_keys.KeyChange:
        refuse_if_watching(self._post.fleet.watch_only)  # it would lock the gateway of a later `stoker watch --port`
        return await self._keys.create(creation)

    async def _credit(self, credit: Credit) -> None:
        await self._off_loop(self._store.credit, credit, time.time())

    async def _report(self, query: UsageQuery) -> UsageReport:
        names = {}
        with suppress(StokerError):  # usage is of use without them
            keys = (await self._keys.load()).keys.values()
            names = {key.id: key.terms.name for key in keys if key.terms.name}
        return await self._off_loop(report_usage, self._store, query, names, time.time())

    async def _refuse(self, _: object) -> None:
        raise StokerError(f"by its own fleet file, {self._post.node.id} is not the lead: {self._post.fleet.lead} is")

    async def _off_loop(self, work: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _journal(self, text: str, actor: str) -> None:
        self._post.node.store.journal(KEYS_SUBJECT, text, actor)
        self._post.node.announce()
