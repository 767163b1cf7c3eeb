"""Ranks that this node runs for workers of other nodes. Each lasts as long as its rank 0's request for it."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
from aiohttp import web
from msgspec.structs import replace

from stoker_agent.host.machine import Launch, Process
from stoker_agent.host.supervisor import NodeContext, trim_log
from stoker_agent.workers.drafts import Drafts
from stoker_agent.workers.keeper import Keeper
from stoker_agent.workers.rank_weights import Awaited, RankWeights
from stoker_core.errors import StokerError
from stoker_core.launch import FOLLOWER_MODULE, RankSpec, WorkerSpec
from stoker_core.network import listen
from stoker_core.speculation.settings import NGRAM
from stoker_fleet.gpu import GpuStatus
from stoker_fleet.stored import Version

_MOST_GENERATIONS = 5  # of one worker at once: its own, its successor's, and those that are leaving
_OWN_EXIT_S = 2.0  # a rank that is not frozen ends by itself


class Guests:
    def __init__(
        self,
        node_id: str,
        specs: Iterable[WorkerSpec],
        node: NodeContext,
        keep: Callable[[str, Version], None],
        gpus: Callable[[], list[GpuStatus]],
        drafts: Drafts | None = None,
    ) -> None:
        self._node_id = node_id
        self._specs = {spec.id: spec for spec in specs}
        self._node = node
        self._keep = keep
        self._gpus = gpus
        self._drafts = drafts
        self._running: dict[Process, str] = {}
        self._farewells: set[asyncio.Task[None]] = set()

    def devices(self, gpu_count: int) -> set[str]:
        return {f"cuda:{number}" for spec in self._specs.values() for number in spec.gpus_among(gpu_count)}

    async def stop(self) -> None:
        await asyncio.gather(*(process.stop() for process in self._running))

    async def fetch_ahead(self, keeper: Keeper, query: RankWeights) -> Awaited:
        if query.worker not in self._specs:
            raise StokerError(f"by the fleet file of {self._node_id}, {query.worker} has no ranks there")
        progress = keeper.awaited_for_guest(query.worker, query.version) if query.version else None
        if progress is None and self._drafts:
            progress = await self._drafts.awaited(query.model, self._node.machine.models)
        return Awaited(progress)

    async def host(self, request: web.Request) -> web.StreamResponse:
        """The headers go out once the rank has started, and the body once it has ended."""
        try:
            spec = self._adapted(msgspec.json.decode(await request.read(), type=RankSpec))
            name = f"{spec.worker.id}.rank-{spec.rank}"
            process = self._start(spec, name)
        except (StokerError, OSError, msgspec.DecodeError) as error:
            return web.Response(status=400, text=str(error))
        self._running[process] = spec.worker.id
        self._node.store.journal(
            self._node_id, f"started rank {spec.rank} of {spec.worker.id} as process {process.pid}"
        )
        try:
            response = web.StreamResponse()
            await response.prepare(request)
            ending = f"(process {process.pid}) {await process.wait()}"
            with suppress(OSError):
                ending += f": {(self._node.directory / f'{name}.failure').read_text(errors='replace')}"
            await response.write_eof(ending.encode())
            return response
        finally:  # an agent that is itself ending never gets to it, and so leaves the rank running
            self._farewells.add(task := asyncio.create_task(self._see_off(process)))
            task.add_done_callback(self._farewells.discard)

    def _adapted(self, spec: RankSpec) -> RankSpec:
        """How the model is divided is for rank 0 to say; what a rank gets of this host is for this node's file."""
        theirs, own = spec.worker, self._specs.get(spec.worker.id)
        if own is None or (own.layout, own.local_ranks) != (theirs.layout, theirs.local_ranks):
            raise StokerError(f"by the fleet file of {self._node_id}, {theirs.id} has no such ranks there")
        if list(self._running.values()).count(own.id) >= _MOST_GENERATIONS * own.local_ranks:
            raise StokerError(f"{self._node_id} has too many ranks of {own.id} already")
        gpus = {gpu.device: gpu for gpu in self._gpus() if gpu.device}
        for gpu in filter(None, (gpus.get(f"cuda:{number}") for number in own.gpus_among(len(gpus)))):
            if gpu.recovery.needs_a_person:
                raise StokerError(f"GPU {gpu.index} has {gpu.fault or 'a fault'}: {gpu.recovery}")
        self._keep(own.id, Version(spec.version, theirs.source, 0))
        worker = replace(
            theirs,
            source=self._node.machine.models.folder(spec.version) or theirs.source,
            **{
                key: getattr(own, key)
                for key in ("host", "peer_index", "peer_count", "peer_dir", "threads", "gpu_order", "named_gpus")
            },
        )
        return replace(spec, worker=self._with_own_draft(replace(worker, sole_reader=own.sole_reader)))

    def _with_own_draft(self, worker: WorkerSpec) -> WorkerSpec:
        """Rank 0 may name a copy in its own host's store. The ranks make sure that they have found the same draft."""
        if not self._drafts or not worker.speculate or NGRAM in (worker.speculate, self._drafts.source(worker.model)):
            return worker
        return self._drafts.applied(worker, worker.model, self._node.machine.models.folder)

    def _start(self, spec: RankSpec, name: str) -> Process:
        log_file, failure_file = (self._node.directory / f"{name}.{kind}" for kind in ("log", "failure"))
        trim_log(log_file)
        failure_file.unlink(missing_ok=True)
        with listen(spec.worker.host) as unused:
            token, mark = self._node.token, secrets.token_hex(16)
            launch = Launch(FOLLOWER_MODULE, spec, unused, token, mark, log_file, failure_file, tls=self._node.tls)
            return self._node.machine.start(launch)

    async def _see_off(self, process: Process) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _OWN_EXIT_S)
        await process.stop()
        del self._running[process]
