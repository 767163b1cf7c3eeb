"""From a worker's spec to a runner that is ready for its first step."""

import logging
import os
from dataclasses import dataclass
from functools import partial

import torch

from stoker_core import memory_plan
from stoker_core.checkpoint.draft import Draft, open_draft
from stoker_core.checkpoint.source import Checkpoint
from stoker_core.errors import StokerError
from stoker_core.kv_format import KvFormat
from stoker_core.launch import WorkerSpec
from stoker_core.parallel.advice import require_fit
from stoker_core.parallel.footprint import Footprint, Setup, footprint
from stoker_core.report import OnProgress, Progress, RankReport
from stoker_core.scheduling.limits import Limits
from stoker_core.speculation.settings import NGRAM
from stoker_engine.arena import Arena
from stoker_engine.batch import BatchBuilder
from stoker_engine.forward import Forward, GraphedForward
from stoker_engine.hardware import Hardware, choose_hardware, require_fp8_if_needed
from stoker_engine.kv_store import KvStore
from stoker_engine.memory_share import share_of_memory, wait_for_predecessor
from stoker_engine.models.decoder import Decoder
from stoker_engine.models.layers import Parts
from stoker_engine.ranks.links import Links, Meeting
from stoker_engine.ranks.messages import Figures, Pulse
from stoker_engine.runner import Runner
from stoker_engine.sampler import Sampler
from stoker_engine.shard_reader import ShardReader
from stoker_engine.speculation.loading import Caches, DraftLoader, tap_for
from stoker_engine.warm_up import warm_up
from stoker_engine.weights import Weights, torch_dtype
from stoker_kernels.interface import Graphs
from stoker_kernels.select import Selection, select_kernels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    """One rank's."""

    runner: Runner
    footprint: Footprint
    kv_blocks: int
    hardware: Hardware
    selection: Selection
    rank: int
    host: str

    @property
    def kv_format(self) -> KvFormat:
        return self.footprint.kv_format

    @property
    def limits(self) -> Limits:
        return self.footprint.limits

    def figures(self) -> Figures:
        """Safe to call from any thread, and in the middle of a step."""
        own, runner, hardware = self.footprint.ranks[self.rank], self.runner, self.hardware
        layers, tally = own.place.layers, runner.model.tally
        report = RankReport(
            host=self.host,
            pid=os.getpid(),
            device=str(hardware.device),
            layers=(layers.start, layers.stop),
            weight_bytes=own.weight_bytes,
            kv_bytes=runner.store.size_bytes,
            used_bytes=hardware.used_bytes(),
            free_bytes=hardware.free_bytes(),
            busy_s=round(runner.pulse.busy_s, 3),
        )
        return Figures(report, tally.counts if tally else None)


def start_engine(
    spec: WorkerSpec,
    checkpoint: Checkpoint,
    on_progress: OnProgress,
    arena: Arena | None = None,
    meeting: Meeting | None = None,
) -> Engine:
    """Call it on the thread that will run the steps, and in each of a worker's ranks."""
    on_progress(Progress("starting"))
    config, layout, rank = checkpoint.config, spec.own_layout, meeting.rank if meeting else 0
    hardware = choose_hardware(spec, torch.cuda.device_count(), meeting.local_rank if meeting else 0)
    device = hardware.device
    selection = _prepare(hardware, spec)
    draft = _draft_for(spec, checkpoint, on_progress)
    setup = Setup.of(checkpoint, spec, device.type, draft)
    if device.type == "cuda" and selection.kernels.name == "triton":
        require_fp8_if_needed(setup, torch.cuda.get_device_capability(device))
    links = Links.join(layout, meeting, spec.host, device) if meeting else Links(layout, 0, device)
    if draft and not links.all_have(draft.identity):
        raise StokerError(f"cannot speculate with {draft.source}: the worker's hosts have different drafts")
    planned = _plan(setup, spec, links.least(hardware.total_bytes() // hardware.sharers))
    own, kv_format, limits = planned.ranks[rank], planned.kv_format, planned.limits
    if device.type == "cpu":
        arena = arena or Arena(own.weight_bytes, touches=False)
    weights = Weights(device, arena)

    if spec.spans and device.type == "cuda":
        wait_for_predecessor(hardware)
    links.open()
    with share_of_memory(hardware, spec.peer_dir, own.overhead, arena.settle() if arena else 0) as share_bytes:
        kv_blocks = _pool_blocks(planned, spec, device, share_bytes)
        parts = Parts(config, weights, selection.kernels, links, torch_dtype(setup.activation_dtype))
        model = Decoder(parts, own.blueprint)
        model.tap = tap_for(draft, planned, parts) if draft and own.place.index == 0 else None
        loader = DraftLoader(draft, planned, model, parts) if draft and rank == layout.sampling_rank else None
        store = KvStore(own.kv.format, kv_blocks, device)
    kv_blocks = links.least(kv_blocks)
    on_progress(Progress("loading", 0, weights.size_bytes))
    weights.load(checkpoint.tensors, ShardReader(bypass_cache=spec.sole_reader), on_progress)
    checkpoint.state.require_unchanged()  # or these would not be the weights that its version names
    if loader:
        loader.load(on_progress)

    max_tokens = min(limits.context_tokens, kv_blocks * kv_format.block_size)
    batches = BatchBuilder(setup.model_kv_format, own.kv, config.latent, limits.max_running, max_tokens, device)
    samples = rank == layout.sampling_rank
    sampler = Sampler(selection.kernels, limits.max_running, config.vocab_size, device) if samples else None
    # Graphs bring padding, on which all ranks must agree, and one host may have fallen back to the reference.
    graphs = selection.graphs if links.least(int(bool(selection.graphs) and _wants_graphs(spec, device))) else None
    forward_of = partial(_forward, graphs, limits.max_running // layout.pp)
    drafter = loader.drafter(store.layers, max_tokens, forward_of) if loader else None
    runner = Runner(model, store, batches, forward_of(links.pulse, model, store.layers), sampler, links.pulse, drafter)
    on_progress(Progress("warming up"))
    warm_up(runner, planned, max_tokens)
    name = f"rank {rank} of {layout} is " if meeting else ""
    log.info("%sserving on %s with %s kernels and %d KV blocks", name, device, selection.kernels.name, kv_blocks)
    return Engine(runner, planned, kv_blocks, hardware, selection, rank, spec.host)


def _draft_for(spec: WorkerSpec, checkpoint: Checkpoint, on_progress: OnProgress) -> Draft | None:
    if not spec.speculate or spec.speculate == NGRAM:
        return None
    return open_draft(spec.speculate, checkpoint, on_progress)


def _forward(graphs: Graphs | None, streams: int, pulse: Pulse, model: Decoder, caches: Caches) -> Forward:
    return GraphedForward(model, caches, graphs, streams, pulse) if graphs else Forward(model, caches)


def _plan(setup: Setup, spec: WorkerSpec, device_bytes: int) -> Footprint:
    if setup.device_type == "cpu":  # where more ranks would bring no more memory
        return footprint(setup, spec.own_layout, device_bytes)
    gpus = torch.cuda.device_count() * (1 + len(spec.spans or ()))
    return require_fit(setup, spec.own_layout, gpus, device_bytes).footprint


def _pool_blocks(planned: Footprint, spec: WorkerSpec, device: torch.device, share_bytes: int) -> int:
    takes_default = device.type == "cpu" and spec.kv_device_bytes is None
    blocks = planned.room_blocks(share_bytes, int(share_bytes * memory_plan.HOST_KV_SHARE) if takes_default else None)
    room_bytes = planned.kv_format.pool_bytes(blocks) if blocks else -max(0, planned.short_bytes(share_bytes))
    return memory_plan.kv_blocks(planned.kv_format, room_bytes, spec.kv_device_bytes, planned.useful_tokens)


def _prepare(hardware: Hardware, spec: WorkerSpec) -> Selection:
    if hardware.device.type == "cuda":  # first, since Triton goes by the current device
        torch.cuda.set_device(hardware.device)
    try:
        selection = select_kernels(hardware.device, hardware.threads, spec.kernels)
    except ValueError as error:
        raise StokerError(str(error)) from error
    if selection.warning:
        log.warning("%s", selection.warning)
    # Other kernels bring their own threads, which torch's would only compete with.
    torch.set_num_threads(hardware.threads if selection.kernels.name == "reference" else 1)
    return selection


def _wants_graphs(spec: WorkerSpec, device: torch.device) -> bool:
    """A graph would hold a stage's collectives: gloo's cannot be recorded, and NCCL's only are if asked for."""
    if spec.own_layout.tp > 1:
        return device.type == "cuda" and spec.graphs is True
    return spec.graphs is not False
