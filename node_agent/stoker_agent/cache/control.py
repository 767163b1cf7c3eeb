"""Takes an operator's changes to the cache, and keeps every worker's process on its budget."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
import msgspec

from stoker_agent.cache.capacity import disk_shortage, memory_shortage, shortage
from stoker_agent.cache.reclaim import reclaim
from stoker_agent.cache.restarts import DeviceResizer
from stoker_agent.host.polling import CHANGING_POLL_S, POLL_S, call
from stoker_agent.node import Node
from stoker_agent.placement import with_sizes
from stoker_agent.workers.process import WorkerProcess
from stoker_core.cache_report import TierBudget, TierName, Trim
from stoker_core.errors import StokerError
from stoker_fleet.action import Action
from stoker_fleet.cache_change import TRIM_TIMEOUT_S, CacheChange, CacheOrder, CacheVerb
from stoker_fleet.client.agent_link import LINK_ERRORS, describe_failure
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig, NodeEntry
from stoker_fleet.event import by
from stoker_fleet.sizes import about_size
from stoker_fleet.state import SERVING_STATES

log = logging.getLogger(__name__)


class CacheControl:
    def __init__(self, fleet: FleetConfig, entry: NodeEntry, node: Node, session: aiohttp.ClientSession) -> None:
        self._fleet = fleet
        self._entry = entry
        self._node = node
        self._session = session
        self.resizer = DeviceResizer(node, FleetClient(fleet, session))

    def check_room_to_start(self) -> None:
        """Raises `StokerError` if the fleet file overcommits this host.

        It only warns where refusing would leave processes with no agent, or where only a running agent could undo the
        resize that is to blame.
        """
        node = self._node
        if (problem := shortage(self._fleet_as_resized(), self._entry)) is None:
            return
        adopting = node.machine.survivors(record.mark for record in node.store.processes().values())
        if not adopting and shortage(self._fleet, self._entry):
            raise StokerError(problem)
        node.store.journal(node.id, f"warning: {problem}")

    async def keep_budgets(self) -> None:
        while True:
            await self._give_budgets()
            await asyncio.sleep(POLL_S)

    async def keep_resizing(self) -> None:
        while True:
            try:
                await self.resizer.tend()
            except StokerError as error:
                log.warning("resizing a device tier: %s", error)
            busy = any(resize.unfinished for resize in self.resizer.resizes.values())
            await asyncio.sleep(CHANGING_POLL_S if busy else POLL_S / 2)

    async def follow(self, order: CacheOrder) -> None:
        change, node = order.change, self._node
        change.check()
        worker_ids = [worker_id for worker_id in node.workers if change.covers(node.id, worker_id)]
        if not worker_ids and not change.covers(node.id):
            raise StokerError(f"{node.id} has no {change.target!r}")
        own_ids = [worker_id for worker_id in worker_ids if not node.worker(worker_id).kind.is_external]
        if worker_ids and not own_ids and (change.target or self._serves_only_externally()):
            raise StokerError(f"the cache of {', '.join(worker_ids)} is another engine's, and cannot be changed here")
        worker_ids = own_ids
        if change.verb is CacheVerb.RESIZE:
            await self._resize(order, worker_ids)
        elif not order.check_only:
            what = f"{change.tier} tier" if change.tier else "cache"
            how = f" to {change.keep_share * 100:g}%" if change.verb is CacheVerb.TRIM else ""
            self._journal(order, f"{change.verb} of the {what}{how}")
            await self._trim(change, worker_ids)

    async def reclaim(self, action: Action) -> None:
        await reclaim(self._node, self._session, action)

    async def _resize(self, order: CacheOrder, worker_ids: list[str]) -> None:
        node, tier, size_bytes = self._node, order.change.tier, order.change.size_bytes
        assert tier is not None and size_bytes is not None
        subjects = [node.id] if tier is TierName.DISK else worker_ids
        if tier is TierName.DEVICE:
            self.resizer.require_idle()
        elif any(size_bytes > (node.roster.size(subject, tier) or 0) for subject in subjects):
            fleet = self._fleet_as_resized({tier: order.sizes | dict.fromkeys(subjects, size_bytes)})
            check = disk_shortage if tier is TierName.DISK else memory_shortage
            if problem := await asyncio.to_thread(check, fleet, self._entry):
                raise StokerError(f"{node.id}: {problem}")
        if order.check_only:
            return
        for subject in subjects:
            if tier is TierName.DEVICE:
                self.resizer.ask(subject, order.key, size_bytes)
            else:
                node.roster.resize(subject, tier, size_bytes)
        self._journal(order, f"resize of the {tier} tier to {about_size(size_bytes)}")
        await self._give_budgets()

    def _serves_only_externally(self) -> bool:
        return all(model.is_external for model in self._fleet.models)

    def _fleet_as_resized(self, sizes: Mapping[TierName, Mapping[str, int]] | None = None) -> FleetConfig:
        """With this node as it now is, and then with `sizes` for any worker or node."""
        nodes = [self._node.roster.entry() if each.id == self._entry.id else each for each in self._fleet.nodes]
        given = sizes or {}
        resized = (with_sizes(node, lambda subject, tier: given.get(tier, {}).get(subject)) for node in nodes)
        return msgspec.structs.replace(self._fleet, nodes=tuple(resized))

    async def _give_budgets(self) -> None:
        calls = []
        for worker_id, budget in self._node.roster.budgets().items():
            if worker := self._node.workers.get(worker_id):
                worker.generations.budget = budget
                calls += [self._give_budget(process, budget) for process in worker.generations.processes]
        await asyncio.gather(*calls)

    async def _give_budget(self, process: WorkerProcess, budget: TierBudget) -> None:
        """One that misses it is given it again, since its report will still differ."""
        if process.report and process.state in SERVING_STATES and process.report.kv.budget != budget:
            with suppress(*LINK_ERRORS):
                await call(self._session, "PUT", f"{process.url}/v1/cache/budget", object, budget)

    async def _trim(self, change: CacheChange, worker_ids: list[str]) -> None:
        async def trim(worker_id: str, process: WorkerProcess) -> str | None:
            if process.report is None or process.state not in SERVING_STATES:
                return None
            tiers = process.report.kv.tiers
            body = Trim({tier: change.kept_bytes(tiers[tier].used_bytes) for tier in change.tiers})
            try:
                await call(self._session, "POST", f"{process.url}/v1/cache/trim", object, body, TRIM_TIMEOUT_S)
            except LINK_ERRORS as error:
                return f"{worker_id}: {describe_failure(error)}"
            return None

        processes = [(each, p) for each in worker_ids for p in self._node.worker(each).generations.processes]
        if failures := list(filter(None, await asyncio.gather(*(trim(*pair) for pair in processes)))):
            raise StokerError("; ".join(failures))

    def _journal(self, order: CacheOrder, what: str) -> None:
        subject = order.change.target or self._node.id
        self._node.store.journal(subject, f"{what} asked for{by(order.actor)}", order.actor)
        self._node.announce()
