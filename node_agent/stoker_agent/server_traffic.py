"""In a fleet with no gateway, a node's traffic is what its external servers count."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping

import aiohttp

from stoker_agent.host.polling import POLL_S, call
from stoker_agent.workers.managed import ManagedWorker
from stoker_fleet.client.agent_link import LINK_ERRORS
from stoker_fleet.control import recent_traffic
from stoker_fleet.traffic import TrafficSample


class ServerTraffic:
    def __init__(self, workers: Mapping[str, ManagedWorker], session: aiohttp.ClientSession) -> None:
        self._workers = workers
        self._session = session
        self._by_worker = defaultdict[str, list[TrafficSample]](list)
        self.traffic: list[TrafficSample] = []  # oldest first
        self.since = time.time()  # of the first reading; the seconds before it are unknown, not idle
        self._has_read = False

    async def watch(self) -> None:
        while True:
            await self.poll()
            await asyncio.sleep(POLL_S)

    async def poll(self) -> None:
        processes = {key: each.generations.shown for key, each in self._workers.items() if each.kind.is_external}
        urls = {key: process.url for key, process in processes.items() if process and process.url}
        news = await asyncio.gather(*(self._read(worker_id, url) for worker_id, url in urls.items()))
        now = time.time()
        if not self._has_read:
            reports = (process.report for process in processes.values() if process)
            self.since, self._has_read = now, any(each and each.external and each.external.known for each in reports)
        for worker_id, samples in zip(urls, news, strict=True):
            self._by_worker[worker_id] = recent_traffic(self._by_worker[worker_id] + samples, now)
        parts: dict[int, list[TrafficSample]] = {sample.second: [] for samples in news for sample in samples}
        for sample in (each for samples in self._by_worker.values() for each in samples if each.second in parts):
            parts[sample.second].append(sample)
        merged = [TrafficSample.merged(samples) for samples in parts.values()]
        self.traffic = sorted(recent_traffic(self.traffic + merged, now), key=lambda sample: sample.second)

    async def _read(self, worker_id: str, url: str) -> list[TrafficSample]:
        known = self._by_worker[worker_id]
        query = {"since": known[-1].second if known else 0}
        try:
            return await call(self._session, "GET", f"{url}/v1/traffic", list[TrafficSample], params=query)
        except LINK_ERRORS:
            return []
