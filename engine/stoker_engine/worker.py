"""A worker process: listen at once, load on the step thread, then serve."""

import asyncio
import gc
import os
import socket
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import TYPE_CHECKING

from msgspec import UNSET

from stoker_core.checkpoint.source import Checkpoint, open_checkpoint
from stoker_core.errors import StokerError
from stoker_core.grammar.compiler import Compiler
from stoker_core.launch import WorkerSpec, device_of, serving
from stoker_core.mooncake import load_transfer_engine
from stoker_core.network import listen
from stoker_core.parallel.advice import require_divides
from stoker_core.parallel.footprint import Setup
from stoker_core.protocol import Duty
from stoker_core.report import OnProgress, Progress
from stoker_core.scheduling.cadence import Overlapped, Pipelined
from stoker_core.serving.api import Loaded, WorkerApi
from stoker_core.serving.service import ServiceConfig, WorkerService
from stoker_core.serving.transfer import staging_bytes
from stoker_core.speculation.control import Speculation
from stoker_core.speculation.ngram import NgramLookup
from stoker_core.speculation.proposer import Proposer
from stoker_core.speculation.settings import AUTO
from stoker_core.tls import inherited_tls
from stoker_engine.arena import arena_for
from stoker_engine.executor import OverlappedExecutor, ThreadedExecutor
from stoker_engine.ranks import figures
from stoker_engine.ranks.group import RankGroup
from stoker_engine.ranks.messages import Figures
from stoker_engine.transfer.holder import Leased
from stoker_engine.transfer.transport import HOST_SLOT_BYTES, Transport

if TYPE_CHECKING:
    from stoker_engine.startup import Engine


async def serve(spec: WorkerSpec, listener: socket.socket, token: str) -> None:
    worker = _Worker(spec, token)
    async with serving(worker.api.app, listener, tls=inherited_tls()), asyncio.TaskGroup() as tasks:
        await worker.serve(*await worker.load(tasks), tasks)


class _Worker:
    def __init__(self, spec: WorkerSpec, token: str) -> None:
        self._spec, self._token = spec, token
        self._duty = Duty(spec.role, spec.availability)
        self.api = WorkerApi(self._duty, token)
        self._group = RankGroup(spec, token, self.api.show_progress)
        self._step_thread = ThreadPoolExecutor(1, "step")

    async def load(self, tasks: asyncio.TaskGroup) -> tuple[Checkpoint, "Engine"]:
        spec, group, loop = self._spec, self._group, asyncio.get_running_loop()
        if spec.transport == "mooncake":
            load_transfer_engine()  # to fail before the weights load, not after
        checkpoint = await loop.run_in_executor(self._step_thread, _open, spec, self.api.show_progress)
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: faulting in small ones is slower than the disk
        arena = arena_for(spec, checkpoint)
        if group.followers:
            await group.assemble(checkpoint, tasks)
        # torch takes seconds to import, and the listener must answer.
        await loop.run_in_executor(self._step_thread, import_module, "stoker_engine.startup")
        from stoker_engine.ranks.links import Meeting
        from stoker_engine.startup import start_engine

        await group.wait_until_prepared()
        if spec.waits_to_load:  # nothing so far has taken room on a device
            await self.api.wait_for_room()
        meeting = None
        if group.followers:
            listener = listen(spec.host)
            meeting = Meeting(0, 0, spec.host, listener.getsockname()[1], listener.detach())
            group.begin(meeting.port)
        async with group.blaming():
            arguments = (spec, checkpoint, group.show_progress, arena, meeting)
            engine = await loop.run_in_executor(self._step_thread, start_engine, *arguments)
        await group.wait_until_ready()
        return checkpoint, engine

    async def serve(self, checkpoint: Checkpoint, engine: "Engine", tasks: asyncio.TaskGroup) -> None:
        from stoker_engine.lower_tiers import lower_tiers  # these need torch
        from stoker_engine.ranks.executor import GroupExecutor

        spec, layout = self._spec, self._spec.own_layout
        several = GroupExecutor(engine, self._step_thread, self._group) if self._group.followers else None
        # On a CPU, the host's work and the device's take the same cores, and an overlap only delays new prompts.
        overlaps = not several and (engine.hardware.device.type == "cuda" if spec.overlap is UNSET else spec.overlap)
        overlaps = overlaps and not spec.speculate  # a draft follows a token that is known
        executor = several or (OverlappedExecutor if overlaps else ThreadedExecutor)(engine.runner, self._step_thread)
        whole_store = None if several else engine.runner.store  # for the routes that pass host staging by
        kv_listener = listen(spec.host)
        kv_address = (spec.host, kv_listener.getsockname()[1])
        config = ServiceConfig(
            spec.id, spec.model, checkpoint.version, engine.kv_format, engine.kv_blocks, engine.limits, kv_address,
            cadence=Overlapped() if overlaps else Pipelined(layout.pp),
            compiler=Compiler(checkpoint.text_files.files, engine.limits.vocab_size),
            speculation=speculation_of(spec, engine, several.proposer if several else None),
        )  # fmt: skip
        chunk_bytes = staging_bytes(engine.kv_format, HOST_SLOT_BYTES)
        transport = await asyncio.wrap_future(self._step_thread.submit(_transport, spec, self._token, engine, executor))
        source, lower = transport.source(chunk_bytes, whole_store), lower_tiers(spec, engine, executor)
        service = WorkerService(config, self._duty, executor, source, lower)
        service.tiers.set_budget(spec.kv_budget)
        facts = {
            "device": device_of(each.rank.device for each in self._figures(engine)[: spec.local_ranks]),
            "device_name": f"{engine.hardware.name}, {layout}" if several else engine.hardware.name,
            "kernels": engine.selection.kernels.name,
            "threads": max(spec.threads, spec.local_ranks),
            "transport": transport.name,
            "weight_bytes": engine.footprint.weight_bytes,
            "wire": transport.wire,
        }

        def warnings() -> list[str]:
            return [warning for warning in (engine.selection.warning, transport.warning) if warning]

        def changing() -> Mapping[str, object]:
            every = self._figures(engine)
            fields = {"device_free_bytes": figures.free_bytes(every), "experts": figures.expert_load(every, layout.ep)}
            if not several:
                return fields
            culprit = several.culprit if service.watchdog.stalled_s else None
            return fields | {"layout": layout, "ranks": tuple(each.rank for each in every), "culprit": culprit}

        leased = Leased(service.mover.lend, whole_store) if whole_store else None
        holder = transport.holder(service.stage, chunk_bytes, leased)
        gc.freeze()  # or each full collection would walk all of torch in the middle of a step
        tasks.create_task(service.run())
        tasks.create_task(holder.serve(kv_listener))
        if several:
            tasks.create_task(several.run())
            tasks.create_task(self._group.watch(service.watchdog.step))
        await service.tiers.wait_until_open()
        self.api.start_serving(Loaded(service, checkpoint.text_files, facts, changing, warnings))

    def _figures(self, engine: "Engine") -> list[Figures]:
        return [engine.figures(), *(each.beat.figures for each in self._group.followers if each.beat.figures)]


def speculation_of(spec: WorkerSpec, engine: "Engine", proposer: Proposer | None = None) -> Speculation | None:
    if not spec.speculate:
        return None
    order = AUTO if spec.speculate_tokens is UNSET else spec.speculate_tokens
    proposer = proposer or engine.runner.drafter or NgramLookup()
    return Speculation(proposer, order, engine.limits.vocab_size, engine.runner.fuse)


def _open(spec: WorkerSpec, on_progress: OnProgress) -> Checkpoint:
    """Refuses all that can be known to fail without a look at the devices."""
    if spec.speculate and spec.overlap:
        raise StokerError("speculation cannot go with overlapped steps: leave one of them out")
    checkpoint = open_checkpoint(spec.source, on_progress)
    on_progress(Progress("starting"))
    setup = Setup.of(checkpoint, spec, "cpu")
    setup.require_whole()
    require_divides(setup, spec.own_layout)
    return checkpoint


def _transport(spec: WorkerSpec, token: str, engine: "Engine", executor: ThreadedExecutor) -> Transport:
    from stoker_engine.transfer.device_staging import DeviceStaging, gpu_of, slot_bytes_for  # it needs torch

    transport = Transport(spec.transport, spec.host, token, spec.wire, gpu_of(engine.hardware.device))
    if transport.reaches_gpu and spec.own_layout.ranks == 1:
        slot_bytes = slot_bytes_for(engine.runner.store.size_bytes)
        transport.stage_on_device(lambda: DeviceStaging(engine.runner.store, executor.copy, slot_bytes))
    return transport
