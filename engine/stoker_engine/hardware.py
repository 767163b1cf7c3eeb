"""Which device, cores and memory a worker takes, when it shares its host with others."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from stoker_core.errors import StokerError
from stoker_core.host import available_memory_bytes, even_share, total_memory_bytes
from stoker_core.launch import WorkerSpec
from stoker_core.parallel.footprint import Setup

_FIRST_WITH_FP8 = (8, 9)
_RESIDENT = "resident"


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    threads: int
    sharers: int  # ranks on this device, this one included

    @property
    def name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU, {self.threads} thread{'' if self.threads == 1 else 's'}"

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else available_memory_bytes()

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[1] if self.device.type == "cuda" else total_memory_bytes()

    def used_bytes(self) -> int:
        """By this process."""
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device)
        return psutil.Process().memory_info().rss


def choose_hardware(spec: WorkerSpec, gpu_count: int, local_rank: int = 0) -> Hardware:
    threads = max(1, even_share(spec.threads, spec.local_ranks, local_rank))
    gpus = spec.gpus_among(gpu_count)
    if not gpus:
        return Hardware(torch.device("cpu"), threads, spec.peer_count)
    if max(gpus) >= gpu_count:
        raise StokerError(
            f"the device {spec.device} was asked for, but torch {torch.__version__} sees {gpu_count} GPUs"
        )
    if spec.device == "auto":
        count = len(spec.auto_gpus(gpu_count))
        sharers = even_share(spec.peer_count, count, (spec.peer_index + local_rank) % count)
    else:
        sharers = spec.peer_count // spec.local_ranks
    return Hardware(torch.device("cuda", gpus[local_rank]), threads, max(1, sharers))


@contextmanager
def memory_share(
    ledger: Path, sharers: int, free_bytes: Callable[[], int], own_bytes: Callable[[], int] | None
) -> Iterator[int]:
    """Give this worker's share of a device; allocate it inside the block.

    Workers start together and restart alone, so free memory by itself would give each a different answer. They take
    turns, and each notes what it took. Adding back what live peers hold gives all of them the same total.
    Host memory is taken page by page, so with no `own_bytes` a worker's resident size stands in for its note.
    """
    ledger.mkdir(parents=True, exist_ok=True)
    with (ledger / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        free = free_bytes()
        peers_bytes = sum(_live_claim_bytes(claim) for claim in ledger.glob("*.claim"))
        yield min(free, (free + peers_bytes) // sharers)
        (ledger / f"{os.getpid()}.claim").write_text(
            f"{psutil.Process().create_time()} {own_bytes() if own_bytes else _RESIDENT}"
        )


def _live_claim_bytes(claim: Path) -> int:
    with suppress(psutil.Error, ValueError):
        started_at, size_bytes = claim.read_text().split()
        holder = psutil.Process(int(claim.stem))
        if abs(holder.create_time() - float(started_at)) < 2 and holder.status() != psutil.STATUS_ZOMBIE:
            return holder.memory_info().rss if size_bytes == _RESIDENT else int(size_bytes)
    claim.unlink()
    return 0


def require_fp8_if_needed(setup: Setup, capability: tuple[int, int]) -> None:
    """Or Triton would refuse, and only after the weights have been read."""
    if capability >= _FIRST_WITH_FP8:
        return
    lack = "needs a GPU of compute capability {}.{} or later, and this one has {}.{}".format(
        *_FIRST_WITH_FP8, *capability
    )
    if setup.config.quantisation and setup.config.quantisation.kind == "fp8":
        raise StokerError(f"an FP8 checkpoint {lack}: use 16-bit or INT4 weights")
    if setup.kv_dtype == "float8":
        raise StokerError(f'kv_dtype = "float8" {lack}: leave it out')
