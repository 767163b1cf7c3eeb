"""A node's parts of the store, as its agent runs and watches them."""

import asyncio
import time

import aiohttp
import msgspec

from stoker_agent.cluster_cache.specs import HEALTH_PATH, METRICS_PORT_PARAMETER, Health, MasterSpec, StorageSpec
from stoker_agent.host.polling import CHANGING_POLL_S, POLL_S, SILENT_AFTER_S, call
from stoker_agent.host.supervisor import NodeContext, Program, Supervisor
from stoker_core.mooncake import split_address
from stoker_fleet.client.agent_link import LINK_ERRORS
from stoker_fleet.config import CACHE_MASTER_ID, CACHE_STORAGE_ID, FleetConfig, NodeEntry, host_and_port
from stoker_fleet.state import ClusterProcess, State

SSD_FOLDER = "cluster-cache"
RESTART_AFTER_S = 12.0  # of silence
_SILENT_WHILE_LOADING_S = 120.0  # Mooncake holds the GIL while it registers memory and lists its files


class ManagedPart:
    def __init__(
        self, program: Program, node: NodeContext, session: aiohttp.ClientSession, master: "ManagedPart | None" = None
    ) -> None:
        """`master` is the one on this node. Its metrics' port changes with each start, and this part passes it on."""
        self._node = node
        self._session = session
        self._master = master
        self.supervisor = Supervisor(program, node)
        self._heard_pid: int | None = None
        self._heard_s = 0.0
        self._health = Health()

    async def watch(self) -> None:
        while True:
            await self.poll()
            self.supervisor.trim_log()
            status = self.status()
            if status.state is State.STALLED and self._silent_s() > RESTART_AFTER_S:
                await self._restart(f"restarting: {status.error}")
            elif status.pid and status.pid == self._heard_pid and self._health.wants_restart:
                await self._restart("restarting, to empty its SSD after a flush")
            starting = status.state is State.LOADING and status.error is None
            await asyncio.sleep(CHANGING_POLL_S if starting else POLL_S)

    async def stop(self) -> None:
        await self.supervisor.stop()

    async def poll(self) -> None:
        process, record = self.supervisor.process, self.supervisor.record
        if process is None or record is None:
            return
        master = self._master.supervisor.record if self._master else None
        query = {METRICS_PORT_PARAMETER: host_and_port(master.url)[1]} if master else {}
        try:
            health = await call(self._session, "GET", record.url + HEALTH_PATH, Health, params=query)
        except LINK_ERRORS:
            return
        if (process.pid, health) != (self._heard_pid, self._health):
            self._node.on_change()
        self._heard_pid, self._heard_s, self._health = process.pid, time.monotonic(), health

    def status(self) -> ClusterProcess:
        name, process, error = self.supervisor.name, self.supervisor.process, self.supervisor.error
        if process is None or not process.alive:
            return ClusterProcess(name, State.DOWN if process or error else State.LOADING, error=error)
        health = self._health if process.pid == self._heard_pid else Health(service_ready=False)
        if (silent_s := self._silent_s()) > (SILENT_AFTER_S if health.service_ready else _SILENT_WHILE_LOADING_S):
            return ClusterProcess(name, State.STALLED, process.pid, f"it has not answered for {silent_s:.0f} s")
        if health.service_ready:
            return ClusterProcess(name, State.READY, process.pid)
        waiting = health.waiting_for and f"waiting for {health.waiting_for}"
        return ClusterProcess(name, State.LOADING, process.pid, waiting)

    async def _restart(self, why: str) -> None:
        self._node.store.journal(self.supervisor.name, why)
        await self.supervisor.restart()

    def _silent_s(self) -> float:
        return time.monotonic() - max(self._heard_s, self.supervisor.started_s)


def cluster_parts(
    fleet: FleetConfig, entry: NodeEntry, node: NodeContext, session: aiohttp.ClientSession
) -> list[ManagedPart]:
    cluster = fleet.cluster_cache
    if cluster is None or fleet.simulation:
        return []
    master = storage = None
    if cluster.master_node == entry.id:
        spec = MasterSpec(cluster.master, offloads=bool(cluster.ssd))
        master = ManagedPart(_program(CACHE_MASTER_ID, "master", spec, split_address(cluster.master)[0]), node, session)
    if cluster.memory:
        lent = StorageSpec(
            master=cluster.master,
            host=host_and_port(entry.url)[0],
            wire=fleet.wire,
            memory_bytes=int(cluster.memory),
            ssd_bytes=int(cluster.ssd or 0),
            folder=str(node.directory / SSD_FOLDER),
            own_master=bool(cluster.master_node),
            beside_master=master is not None,
        )
        storage = ManagedPart(_program(CACHE_STORAGE_ID, "storage", lent, lent.host), node, session, master)
    return [part for part in (master, storage) if part]


def _program(name: str, module: str, spec: msgspec.Struct, host: str) -> Program:
    return Program(name, f"stoker_agent.cluster_cache.{module}", lambda: spec, spec, host, plain_http=True)
