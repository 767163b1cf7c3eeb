"""Chooses the implementation of the kernels for a device."""

from dataclasses import dataclass

import torch

from stoker_kernels.cpu.build import BuildError, load_library
from stoker_kernels.cpu.graphs import CpuGraphs
from stoker_kernels.cpu.kernels import CpuKernels
from stoker_kernels.interface import Graphs, Kernels
from stoker_kernels.reference import ReferenceKernels

CHOICES = ("auto", "reference", "cpu", "cpu_bf16", "triton")
_OLDEST_ARCHITECTURE = 80  # Ampere; the tiles overflow the shared memory of older ones


@dataclass(frozen=True)
class Selection:
    kernels: Kernels
    warning: str | None  # why the fast path is not in use, and how to get it
    graphs: Graphs | None = None


class _UnavailableError(Exception):
    """A fast path cannot run here. The message says why, and what to do."""


def select_kernels(device: torch.device, threads: int, choice: str = "auto") -> Selection:
    """The fastest kernels that work here, or the named ones. Raises ValueError if the named ones cannot run."""
    if choice not in CHOICES:
        raise ValueError(f"unknown kernels {choice!r}: choose one of {', '.join(CHOICES)}")
    if choice == "reference":
        return Selection(ReferenceKernels(), None)
    try:
        if choice == "triton" or (choice == "auto" and device.type == "cuda"):
            return _select_triton(device)
        return _select_cpu(device, threads, may_round=choice == "cpu_bf16")
    except _UnavailableError as reason:
        if choice != "auto":
            raise ValueError(f"the {choice} kernels cannot run: {reason}") from reason
        return Selection(ReferenceKernels(), f"using the slow PyTorch kernels, because {reason}")


def _select_cpu(device: torch.device, threads: int, *, may_round: bool) -> Selection:
    if device.type != "cpu":
        raise _UnavailableError(f"the device is {device.type}, and the C kernels need `cpu`")
    try:
        library = load_library()
    except BuildError as error:
        raise _UnavailableError(str(error)) from error
    if may_round and not library.stoker_has_pairs():
        raise _UnavailableError("this processor or its compiler lacks AVX512-BF16; use `auto`")
    kernels = CpuKernels(library, threads, may_round=may_round)
    return Selection(kernels, None, CpuGraphs(kernels))


def _select_triton(device: torch.device) -> Selection:
    try:
        from stoker_kernels.gpu.graphs import CudaGraphs
        from stoker_kernels.gpu.kernels import TritonKernels, is_interpreted, start_driver
    except ImportError as error:
        raise _UnavailableError(f"Triton does not load ({error}); install it with `pip install triton`") from error
    if is_interpreted():
        return Selection(TritonKernels(), None)
    if device.type != "cuda":
        raise _UnavailableError(f"the device is {device.type}; use a CUDA device, or start with TRITON_INTERPRET=1")
    try:
        target = start_driver()
    except Exception as error:  # Triton raises RuntimeError, CalledProcessError or AssertionError, by cause
        raise _UnavailableError(
            f"Triton cannot start ({error}); it needs the NVIDIA driver, a C compiler and Python's headers"
        ) from error
    if target.backend != "cuda" or int(target.arch) < _OLDEST_ARCHITECTURE:
        raise _UnavailableError("the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later")
    return Selection(TritonKernels(), None, CudaGraphs(device))
