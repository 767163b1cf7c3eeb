"""Attention against its marks, at Llama 8B's shapes: decode beside the memory's rate, and prefill beside PyTorch."""

import warnings
from contextlib import suppress

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_cases import Case, Sequences
from gpu_kernels import attention_case, llama_setup, time_us
from stoker_kernels.select import select_kernels

DECODE_SHARE = 0.8
PREFILL_RATIO = 0.8
_BACKENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def report(met: bool, text: str) -> None:
    """A missed mark is news, and no failed check."""
    print(f"{'met ' if met else 'MISS'} {text}", flush=True)


def memory_bytes_per_s(device: torch.device) -> float:
    """The better of reading alone and copying, on far more than a cache holds."""
    source, target = torch.ones(2, 2**29 if device.type == "cuda" else 2**20, device=device)
    read_us, copy_us = time_us(source.sum, device), time_us(lambda: target.copy_(source), device)
    return 1e6 * source.nbytes / min(read_us, copy_us / 2)


def run(device: torch.device, *, small: bool) -> None:
    kernels, setup = select_kernels(device, 1, "triton").kernels, llama_setup(device, small=small)
    bytes_per_s = memory_bytes_per_s(device)
    print(f"memory: {bytes_per_s / 1e9:.0f} GB/s")
    decodes = [Sequences(200, 1, 512), setup.decode, Sequences(8, 1, 32_768), Sequences(1, 1, 131_072)]
    for part in [setup.decode] if small else decodes:
        case = attention_case(setup, "decode", [part])
        read_bytes = part.count * part.context * 2 * setup.kv_heads * setup.head_dim * setup.dtype.itemsize
        share = 1e6 * read_bytes / time_us(lambda case=case: case.call(kernels), device) / bytes_per_s
        report(share >= DECODE_SHARE, f"decode attention [{case.shape}]: {share:.0%} of that; mark {DECODE_SHARE:.0%}")
    for part in [setup.prefill] if small else [setup.prefill, Sequences(1, 8192, 8192)]:
        case = attention_case(setup, "prefill", [part])
        best_us, backend = min(_peer_times_us(case, device))
        ratio = best_us / time_us(lambda case=case: case.call(kernels), device)
        text = f"prefill attention [{case.shape}]: {ratio:.2f} times {backend}'s {best_us:.0f} us; mark {PREFILL_RATIO}"
        report(ratio >= PREFILL_RATIO, text)


def _peer_times_us(case: Case, device: torch.device) -> list[tuple[float, str]]:
    times = []
    for backend in _BACKENDS:
        # Each refuses some shapes or GPUs, after warning why.
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
            times.append((time_us(case.call_peer, device), backend.name))
    return times
