"""Which device and cores a worker takes, when it shares its host with others."""

from dataclasses import dataclass

import psutil
import torch

from stoker_core.errors import StokerError
from stoker_core.host import available_memory_bytes, even_share, total_memory_bytes
from stoker_core.launch import WorkerSpec
from stoker_core.parallel.footprint import Setup
from stoker_core.words import counted

_FIRST_WITH_FP8 = (8, 9)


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
            f"the device {spec.device} was asked for, but torch {torch.__version__} sees {counted(gpu_count, 'GPU')}"
        )
    if spec.device == "auto":
        count = len(spec.auto_gpus(gpu_count))
        sharers = even_share(spec.peer_count, count, (spec.peer_index + local_rank) % count)
    else:
        sharers = spec.peer_count // spec.local_ranks
    return Hardware(torch.device("cuda", gpus[local_rank]), threads, max(1, sharers))


def require_fp8_if_needed(setup: Setup, capability: tuple[int, int]) -> None:
    """Or Triton would refuse, and only after the weights have been read."""
    if capability >= _FIRST_WITH_FP8:
        return
    lack = "needs a GPU of compute capability {}.{} or later, and this one has {}.{}".format(
        *_FIRST_WITH_FP8, *capability
    )
    for what, config in (("checkpoint", setup.config), ("draft", setup.draft and setup.draft.config)):
        if config and config.quantisation and config.quantisation.kind == "fp8":
            raise StokerError(f"an FP8 {what} {lack}: use 16-bit or INT4 weights")
    if setup.kv_dtype == "float8":
        raise StokerError(f'kv_dtype = "float8" {lack}: leave it out')
