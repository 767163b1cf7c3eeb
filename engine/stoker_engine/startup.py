"""From a worker's spec to a runner that is ready for its first step."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from stoker_core import memory_plan
from stoker_core.checkpoint.source import Checkpoint
from stoker_core.errors import StokerError
from stoker_core.kv_format import DTYPE_BYTES, KvFormat
from stoker_core.launch import WorkerSpec
from stoker_core.protocol import Sampling
from stoker_core.report import OnProgress, Progress
from stoker_core.scheduling.limits import Limits
from stoker_core.scheduling.plan import Joined, Plan, Work
from stoker_engine.arena import Arena
from stoker_engine.batch import BatchBuilder
from stoker_engine.hardware import Hardware, choose_hardware, memory_share
from stoker_engine.kv_store import KvStore
from stoker_engine.models.dense import EMBEDDING, DenseModel
from stoker_engine.models.layers import Parts
from stoker_engine.runner import Runner
from stoker_engine.sampler import Sampler
from stoker_engine.shard_reader import ShardReader
from stoker_engine.weights import Weights, torch_dtype
from stoker_kernels.select import Selection, select_kernels

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = {"cpu": (4, 1), "cuda": (256, 16, 1)}  # query lengths that select different compiled kernels


@dataclass(frozen=True)
class Engine:
    runner: Runner
    kv_format: KvFormat
    kv_blocks: int
    limits: Limits
    hardware: Hardware
    selection: Selection
    weight_bytes: int


def start_engine(
    spec: WorkerSpec, checkpoint: Checkpoint, on_progress: OnProgress, arena: Arena | None = None
) -> Engine:
    """Call it on the thread that will run the steps."""
    on_progress(Progress("starting"))
    config = checkpoint.config
    hardware = choose_hardware(spec, torch.cuda.device_count())
    device = hardware.device
    selection = _prepare(hardware, spec)
    dtype = _activation_dtype(checkpoint, device)
    kv_format = KvFormat(checkpoint.identity, spec.kv_dtype or dtype, spec.block_size, config.cache_layout)
    limits = Limits.for_device(device.type, config.vocab_size, config.context_tokens, spec.step_tokens)
    # The CPU kernels widen weights as they read them. A GPU's products need both sides in one dtype.
    weights = Weights(checkpoint.tensors, device, torch_dtype(dtype) if device.type == "cuda" else None, arena)

    with _share_of_memory(hardware, spec, arena.settle() if arena else 0) as share_bytes:
        model = DenseModel(Parts(config, weights, selection.kernels), torch_dtype(dtype))
        room_bytes = share_bytes - weights.size_bytes - memory_plan.activation_bytes(config, limits, DTYPE_BYTES[dtype])
        if device.type == "cpu" and spec.kv_device_bytes is None:
            room_bytes = min(room_bytes, int(share_bytes * memory_plan.HOST_KV_SHARE))
        wanted_tokens = limits.max_running * limits.context_tokens
        kv_blocks = memory_plan.kv_blocks(kv_format, room_bytes, spec.kv_device_bytes, wanted_tokens)
        store = KvStore(kv_format, kv_blocks, device)
    on_progress(Progress("loading", 0, weights.size_bytes))
    weights.load(ShardReader(bypass_cache=spec.sole_reader), on_progress)
    checkpoint.state.require_unchanged()  # or these would not be the weights that its version names

    max_tokens = min(limits.context_tokens, kv_blocks * kv_format.block_size)
    batches = BatchBuilder(kv_format, limits.max_running, max_tokens, device)
    runner = Runner(model, store, batches, Sampler(config.vocab_size, device))
    on_progress(Progress("warming up"))
    if not model.has_finite_embedding():
        raise StokerError(f"the probe failed: {EMBEDDING} holds NaN or infinite values")
    for length in _WARM_UP_TOKENS[device.type]:
        _probe(runner, kv_format, config.vocab_size, min(length, max_tokens))
    log.info("serving on %s with %s kernels and %d KV blocks", device, selection.kernels.name, kv_blocks)
    return Engine(runner, kv_format, kv_blocks, limits, hardware, selection, weights.size_bytes)


def _prepare(hardware: Hardware, spec: WorkerSpec) -> Selection:
    try:
        selection = select_kernels(hardware.device, hardware.threads, spec.kernels)
    except ValueError as error:
        raise StokerError(str(error)) from error
    if selection.warning:
        log.warning("%s", selection.warning)
    if hardware.device.type == "cuda":
        torch.cuda.set_device(hardware.device)
    # Other kernels bring their own threads, which torch's would only compete with.
    torch.set_num_threads(hardware.threads if selection.kernels.name == "reference" else 1)
    return selection


def _activation_dtype(checkpoint: Checkpoint, device: torch.device) -> str:
    embedding = checkpoint.tensors.get(EMBEDDING)
    return embedding.dtype if device.type == "cuda" and embedding and embedding.dtype in DTYPE_BYTES else "float32"


@contextmanager
def _share_of_memory(hardware: Hardware, spec: WorkerSpec, early_bytes: int) -> Iterator[int]:
    device = hardware.device
    with tempfile.TemporaryDirectory() as private_dir:
        ledger = Path(spec.peer_dir or private_dir) / str(device).replace(":", "-")
        if device.type == "cpu":
            with memory_share(ledger, hardware.sharers, hardware.free_bytes, None) as share_bytes:
                yield share_bytes + early_bytes  # which the weights have taken already
            return
        with memory_share(
            ledger,
            hardware.sharers,
            free_bytes=hardware.free_bytes,
            own_bytes=lambda: torch.cuda.memory_reserved(device),
        ) as share_bytes:
            try:
                yield int(share_bytes * memory_plan.GPU_USABLE_SHARE)
            except torch.OutOfMemoryError as error:
                raise StokerError(f"the model does not fit in {share_bytes / 2**30:.1f} GiB of {device}") from error


def _probe(runner: Runner, kv_format: KvFormat, vocab_size: int, length: int) -> None:
    """Refuse weights that compute nonsense, and compile kernels before the first request, not during it.

    No block has a name yet, so any may be written.
    """
    token_ids = [index * vocab_size // length for index in range(length)]
    blocks = [list(range(kv_format.blocks_for(length))) for _ in kv_format.layout]
    joined = Joined(0, Sampling(logprobs=0), token_ids, length)
    logprobs = runner.execute(Plan([joined], [Work(0, 0, token_ids, blocks, samples=True)]))[0].logprobs
    if not logprobs or not math.isfinite(logprobs[0].chosen):
        raise StokerError("the probe failed: these weights give NaN or infinite logits")
