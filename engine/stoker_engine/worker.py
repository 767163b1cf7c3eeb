"""A worker process: listen at once, load on the step thread, then serve."""

import asyncio
import gc
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from stoker_core.checkpoint.source import Checkpoint, open_checkpoint
from stoker_core.launch import WorkerSpec, serving
from stoker_core.mooncake import load_transfer_engine
from stoker_core.network import listen
from stoker_core.protocol import Duty
from stoker_core.report import OnProgress, Progress
from stoker_core.serving.api import Loaded, WorkerApi
from stoker_core.serving.service import ServiceConfig, WorkerService
from stoker_core.serving.transfer import staging_bytes
from stoker_engine.arena import arena_for
from stoker_engine.executor import ThreadedExecutor
from stoker_engine.transfer.holder import Leased
from stoker_engine.transfer.transport import HOST_SLOT_BYTES, Transport

if TYPE_CHECKING:
    from stoker_engine.startup import Engine


async def serve(spec: WorkerSpec, listener: socket.socket, token: str) -> None:
    duty = Duty(spec.role, spec.availability)
    api = WorkerApi(duty, token)
    async with serving(api.app, listener):
        if spec.transport == "mooncake":
            load_transfer_engine()  # to fail before the weights load, not after
        step_thread = ThreadPoolExecutor(1, "step")
        checkpoint, start = await asyncio.wrap_future(step_thread.submit(_warm_process, spec, api.show_progress))
        if spec.waits_to_load:
            await api.wait_for_room()
        engine = await asyncio.wrap_future(step_thread.submit(start))

        kv_listener = listen(spec.host)
        kv_address = (spec.host, kv_listener.getsockname()[1])
        config = ServiceConfig(
            spec.id, spec.model, checkpoint.version, engine.kv_format, engine.kv_blocks, engine.limits, kv_address
        )
        chunk_bytes = staging_bytes(engine.kv_format, HOST_SLOT_BYTES)
        executor = ThreadedExecutor(engine.runner, step_thread)
        transport = await asyncio.wrap_future(step_thread.submit(_transport, spec, token, engine, executor))
        from stoker_engine.lower_tiers import lower_tiers  # it needs torch

        lower = lower_tiers(spec, engine, executor)
        service = WorkerService(config, duty, executor, transport.source(chunk_bytes, engine.runner.store), lower)
        service.tiers.set_budget(spec.kv_budget)
        facts = {
            "device": str(engine.hardware.device),
            "device_name": engine.hardware.name,
            "kernels": engine.selection.kernels.name,
            "threads": engine.hardware.threads,
            "transport": transport.name,
            "weight_bytes": engine.weight_bytes,
            "wire": transport.wire,
        }

        def warnings() -> list[str]:
            return [warning for warning in (engine.selection.warning, transport.warning) if warning]

        holder = transport.holder(service.stage, chunk_bytes, Leased(service.mover.lend, engine.runner.store))
        gc.freeze()  # or each full collection would walk all of torch in the middle of a step
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(service.run())
            tasks.create_task(holder.serve(kv_listener))
            await service.tiers.wait_until_open()
            api.start_serving(Loaded(service, checkpoint.text_files, facts, engine.hardware.free_bytes, warnings))


def _transport(spec: WorkerSpec, token: str, engine: "Engine", executor: ThreadedExecutor) -> Transport:
    from stoker_engine.transfer.device_staging import DeviceStaging, gpu_of, slot_bytes_for  # it needs torch

    transport = Transport(spec.transport, spec.host, token, spec.wire, gpu_of(engine.hardware.device))
    if transport.reaches_gpu:
        slot_bytes = slot_bytes_for(engine.kv_blocks * engine.kv_format.block_bytes)
        transport.stage_on_device(lambda: DeviceStaging(engine.runner.store, executor.copy, slot_bytes))
    return transport


def _warm_process(spec: WorkerSpec, on_progress: OnProgress) -> tuple[Checkpoint, Callable[[], "Engine"]]:
    """All that takes no room on the device, and the call that does the rest."""
    checkpoint = open_checkpoint(spec.source, on_progress)
    on_progress(Progress("starting"))
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages: faulting in small ones is slower than the disk
    arena = arena_for(spec, checkpoint)
    from stoker_engine.startup import start_engine  # torch takes seconds to import, and the listener must answer

    return checkpoint, lambda: start_engine(spec, checkpoint, on_progress, arena)
