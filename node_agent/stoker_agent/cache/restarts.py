"""Resizes device tiers, which takes a restart. Across the fleet, one worker restarts at a time."""

from contextlib import suppress

from msgspec.structs import replace

from stoker_agent.node import Node
from stoker_agent.workers.managed import ManagedWorker
from stoker_core.cache_report import TierName
from stoker_core.errors import StokerError
from stoker_core.memory_plan import POOL_FAILURE
from stoker_fleet.action import Verb
from stoker_fleet.cache_change import DeviceResize, ResizeStage, pool_has_size
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.previews.direct import plan_action
from stoker_fleet.sizes import about_size
from stoker_fleet.state import SERVING_STATES, State, WorkerStatus

_GATEWAYS_JOIN_S = 5.0  # after this, the next worker does not wait for gateways to find the last


class DeviceResizer:
    def __init__(self, node: Node, client: FleetClient) -> None:
        self._node = node
        self._client = client

    @property
    def resizes(self) -> dict[str, DeviceResize]:
        records = {worker_id: worker.generations.record for worker_id, worker in self._node.workers.items()}
        return {worker_id: record.resize for worker_id, record in records.items() if record.resize}

    def require_idle(self) -> None:
        for worker_id, resize in self.resizes.items():
            if resize.unfinished:
                raise StokerError(f"{worker_id} is still being resized to {about_size(resize.size_bytes)}; wait for it")

    def ask(self, worker_id: str, key: str, size_bytes: int) -> None:
        self._save(self._node.worker(worker_id), DeviceResize(key, size_bytes))

    async def tend(self) -> None:
        for worker in self._node.workers.values():
            self._give_up_size_that_no_longer_fits(worker)
        unfinished = [(worker_id, resize) for worker_id, resize in self.resizes.items() if resize.unfinished]
        if not unfinished:
            return
        worker_id, resize = min(unfinished, key=lambda pair: pair[1].stage is ResizeStage.QUEUED)
        if resize.stage is ResizeStage.RESTARTING:
            await self._follow(self._node.worker(worker_id), resize)
        elif (others := await self._resizes_once_it_is_our_turn()) is not None:
            await self._begin(self._node.worker(worker_id), resize, others)

    async def _resizes_once_it_is_our_turn(self) -> dict[str, DeviceResize] | None:
        """The whole fleet's. Nodes go in the fleet file's order, and one that cannot be reached holds up no other."""
        node_ids = [entry.id for entry in self._client.config.nodes]
        place, resizes = node_ids.index(self._node.id), self.resizes
        for node_id in [*reversed(node_ids[:place]), *node_ids[place + 1 :]]:
            with suppress(StokerError):
                theirs = await self._client.device_resizes(node_id)
                goes_first = node_ids.index(node_id) < place
                if any(e.stage is ResizeStage.RESTARTING or (goes_first and e.unfinished) for e in theirs.values()):
                    return None
                resizes |= theirs
        return resizes

    async def _begin(self, worker: ManagedWorker, resize: DeviceResize, others: dict[str, DeviceResize]) -> None:
        status = worker.status()
        failed = [
            name for name, other in others.items() if other.key == resize.key and other.stage is ResizeStage.FAILED
        ]
        if failed:
            self._end(worker, resize, ResizeStage.SKIPPED, f"{failed[0]} failed first")
        elif status.state in (State.DOWN, State.STALLED):
            self._end(worker, resize, ResizeStage.FAILED, f"it is {status.state}")
        elif status.retiring or worker.generations.record.succession:
            self._end(worker, resize, ResizeStage.FAILED, "it is being replaced or retired")
        elif status.report and status.state in SERVING_STATES and not status.restart_pending:
            if pool_has_size(status.report.kv, resize.size_bytes):
                self._end(worker, resize, ResizeStage.DONE)
            else:
                await self._restart(worker, resize, status)

    async def _follow(self, worker: ManagedWorker, resize: DeviceResize) -> None:
        """Only the first process after the restart is given the new size, so one that fails is not started again."""
        status, shown = worker.status(), worker.generations.shown
        serving = status.report if status.state in SERVING_STATES else None
        if status.incarnation <= resize.incarnation:
            if serving and not status.restart_pending:  # the whole node was stopped before it came to that
                await self._restart(worker, resize, status)
        elif serving and pool_has_size(serving.kv, resize.size_bytes):
            gateways = sum(entry.gateway is not None for entry in self._client.config.nodes)
            if serving.gateways >= gateways or (shown and shown.serving_s > _GATEWAYS_JOIN_S):
                self._end(worker, resize, ResizeStage.DONE)
        elif serving or status.error or status.incarnation > resize.incarnation + 1:
            cause = status.error or (shown and shown.supervisor.error) or "another process took it over"
            self._end(worker, resize, ResizeStage.FAILED, cause)

    async def _restart(self, worker: ManagedWorker, resize: DeviceResize, status: WorkerStatus) -> None:
        action, _ = plan_action(await self._client.refresh(), Verb.RESTART, self._node.id, status)
        if self._node.workers.get(status.id) is worker and worker.status().incarnation == status.incarnation:
            self._save(worker, replace(resize, stage=ResizeStage.RESTARTING, incarnation=status.incarnation))
            worker.ask_restart(action.drain_s)

    def _end(self, worker: ManagedWorker, resize: DeviceResize, stage: ResizeStage, error: str | None = None) -> None:
        worker_id, size = worker.status().id, about_size(resize.size_bytes)
        if stage is ResizeStage.DONE:
            self._node.roster.resize(worker_id, TierName.DEVICE, resize.size_bytes)
        self._save(worker, replace(resize, stage=stage, error=error))
        outcome = f"keeps its size, and not {size}: {error}" if error else f"is now {size}"
        self._node.store.journal(worker_id, f"the device tier {outcome}")

    def _give_up_size_that_no_longer_fits(self, worker: ManagedWorker) -> None:
        """Other programs may have taken the memory since it was resized."""
        store, resize, shown = self._node.store, worker.generations.record.resize, worker.generations.shown
        if shown is None or shown.state is not State.DOWN:
            return
        status = worker.status()
        was_trial = resize and resize.stage is not ResizeStage.DONE and status.incarnation == resize.incarnation + 1
        if not was_trial and POOL_FAILURE in (status.error or "") and store.size(status.id, TierName.DEVICE):
            store.forget_size(status.id, TierName.DEVICE)
            store.journal(status.id, f"the device tier goes back to the fleet file's size: {status.error}")

    def _save(self, worker: ManagedWorker, resize: DeviceResize) -> None:
        worker.generations.save(replace(worker.generations.record, resize=resize))
