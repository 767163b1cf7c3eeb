"""Checks each Triton kernel against the reference, and times it beside PyTorch's own way to do the same work.

`python benchmarks/gpu_kernels.py` runs it on a GPU. To rehearse without one, set TRITON_INTERPRET=1 and add `--small`.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain

import torch
import torch.nn.functional as F
from torch import Tensor

import gpu_moe_cases
from gpu_cases import BLOCK_SIZE, Case, Sequences, Setup
from stoker_kernels.interface import AttentionBatch, Draws, Kernels
from stoker_kernels.reference import ReferenceKernels
from stoker_kernels.select import select_kernels

EPS = 1e-5
TIMED_RUNS = 20
# Relative to the largest value of a row: a few roundings of the dtype.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3}


@dataclass(frozen=True)
class KernelResult:
    name: str
    shape: str
    max_error: float
    tolerance: float
    passed: bool
    time_us: float
    peer: str
    peer_time_us: float


def llama_setup(device: torch.device, *, small: bool) -> Setup:
    """Llama 8B's shapes in bfloat16; with `small`, tiny ones in float16, for Triton's interpreter."""
    if small:
        return Setup(device, torch.float16, 64, 96, 4, 2, 16, Sequences(2, 1, 48), Sequences(1, 32, 32))
    return Setup(device, torch.bfloat16, 4096, 14336, 32, 8, 128, Sequences(64, 1, 2048), Sequences(1, 2048, 2048))


def run(device: torch.device, *, small: bool) -> list[KernelResult]:
    kernels, setup = select_kernels(device, 1, "triton").kernels, llama_setup(device, small=small)
    torch.manual_seed(0)
    results = []
    for case in chain(_cases(setup), gpu_moe_cases.cases(setup, gpu_moe_cases.TINY if small else gpu_moe_cases.KIMI)):
        error, tolerance = _max_error(case, kernels), TOLERANCES[setup.dtype]
        own_us, peer_us = time_us(lambda case=case: case.call(kernels), device), time_us(case.call_peer, device)
        results.append(
            KernelResult(case.name, case.shape, error, tolerance, error <= tolerance, own_us, case.peer, peer_us)
        )
    return results


def _cases(setup: Setup) -> Iterator[Case]:
    for tokens in (setup.decode.count, setup.prefill.rows):
        yield from _rowwise_cases(setup, tokens)
        yield _rope_case(setup, tokens)
    yield attention_case(setup, "decode", [setup.decode])
    yield attention_case(setup, "prefill", [setup.prefill])
    yield attention_case(setup, "mixed", [setup.decode, setup.prefill])
    yield attention_case(setup, "one long stream", [Sequences(1, 1, 16 * setup.decode.context)])
    yield _sample_case(setup)


def _rowwise_cases(setup: Setup, tokens: int) -> list[Case]:
    x, residual, weight = (
        setup.randn(tokens, setup.hidden),
        setup.randn(tokens, setup.hidden),
        setup.randn(setup.hidden),
    )
    gate_up = setup.randn(tokens, 2 * setup.mlp)
    gate, up = gate_up.chunk(2, dim=1)
    shape = f"{tokens} x {setup.hidden}"
    return [
        Case("rms_norm", shape, lambda kernels: kernels.rms_norm(x, weight, EPS),
             "F.rms_norm", lambda: F.rms_norm(x, weight.shape, weight, EPS)),
        Case("add_rms_norm", shape, lambda kernels: kernels.add_rms_norm(x, residual, weight, EPS),
             "add_, F.rms_norm", lambda: F.rms_norm(residual.add_(x), weight.shape, weight, EPS), (residual,)),
        Case("swiglu", f"{tokens} x {setup.mlp}", lambda kernels: kernels.swiglu(gate_up),
             "F.silu, mul", lambda: F.silu(gate) * up),
    ]  # fmt: skip


def _rope_case(setup: Setup, tokens: int) -> Case:
    head_counts = [setup.heads, setup.kv_heads, setup.kv_heads]
    query, key, value = setup.randn(tokens, sum(head_counts), setup.head_dim).split(head_counts, dim=1)
    angles = setup.randn(tokens, setup.head_dim // 2).float()
    cos_sin, cache = torch.cat([angles.cos(), angles.sin()], dim=1), setup.cache(tokens)
    slots = torch.randperm(tokens * BLOCK_SIZE, device=setup.device)[:tokens]
    blocks, offsets = slots // BLOCK_SIZE, slots % BLOCK_SIZE
    cos = torch.cat([angles.cos(), angles.cos()], dim=1)[:, None].to(setup.dtype)
    signed_sin = torch.cat([-angles.sin(), angles.sin()], dim=1)[:, None].to(setup.dtype)

    def rotate(x: Tensor) -> Tensor:
        return torch.addcmul(x * cos, x.roll(setup.head_dim // 2, -1), signed_sin)

    def peer() -> Tensor:
        cache.keys[blocks, :, offsets] = rotate(key)
        cache.values[blocks, :, offsets] = value
        return rotate(query)

    return Case(
        "rope_and_cache", f"{tokens} x {setup.heads}/{setup.kv_heads} x {setup.head_dim}",
        lambda kernels: kernels.rope_and_cache(query, key, value, cos_sin, slots, cache),
        "eager RoPE, index_put", peer, (cache.keys, cache.values),
    )  # fmt: skip


def attention_case(setup: Setup, kind: str, parts: list[Sequences]) -> Case:
    rows = [part.rows for part in parts for _ in range(part.count)]
    contexts = [part.context for part in parts for _ in range(part.count)]
    blocks = len(rows) * (max(contexts) // BLOCK_SIZE)
    indices = (torch.tensor([0, *accumulate(rows)]), torch.tensor(contexts), torch.randperm(blocks).view(len(rows), -1))
    batch = AttentionBatch(*(x.to(setup.device, torch.int32) for x in indices), max(rows), max(contexts))
    query, cache = setup.randn(sum(rows), setup.heads, setup.head_dim), setup.cache(blocks)
    # The peer is spared the paging: it gets dense keys and values of the same sizes.
    dense = [
        (
            setup.randn(part.count, setup.heads, part.rows, setup.head_dim),
            *setup.randn(2, part.count, setup.kv_heads, part.context, setup.head_dim),
        )
        for part in parts
    ]
    return Case(
        f"paged_attention ({kind})",
        " + ".join(f"{part.count} x {part.rows} of {part.context}" for part in parts),
        lambda kernels: kernels.paged_attention(query, cache, batch, setup.head_dim**-0.5),
        "SDPA on dense KV",
        lambda: [
            F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True) for q, k, v in dense
        ],
    )


def _sample_case(setup: Setup) -> Case:
    rows, width = setup.decode.count, 1000 if setup.device.type == "cpu" else 128_256
    logits, keys = 4 * setup.randn(rows, width), torch.randint(2**31, (rows, 2), device=setup.device).int()
    ones = torch.ones(rows, device=setup.device)
    draws = Draws(0.8 * ones, 0.9 * ones, 0 * ones.int(), keys)

    def peer() -> Tensor:
        ranked, token_ids = (logits / 0.8).softmax(1, torch.float32).sort(descending=True)
        return token_ids.gather(1, (ranked * (ranked.cumsum(1) - ranked < 0.9)).multinomial(1))

    def call(kernels: Kernels) -> Tensor:
        return 1 + kernels.sample(logits, draws)[:, None]  # errors are relative, and a token may be 0

    return Case("sample (top-p)", f"{rows} x {width}", call, "sort, multinomial", peer)


def _max_error(case: Case, kernels: Kernels) -> float:
    """Over the result and all that the call changes in place. NaN if either side has one."""
    originals = [tensor.clone() for tensor in case.mutated]
    expected = [case.call(ReferenceKernels()), *(tensor.clone() for tensor in case.mutated)]
    for tensor, original in zip(case.mutated, originals, strict=True):
        tensor.copy_(original)
    actual = [case.call(kernels), *case.mutated]
    errors = [
        ((got.float() - want.float()).abs() / want.float().abs().amax(-1, keepdim=True)).max()
        for got, want in zip(actual, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def time_us(call: Callable[[], object], device: torch.device) -> float:
    call()
    if device.type != "cuda":
        started_s = time.perf_counter()
        call()
        return (time.perf_counter() - started_s) * 1e6
    # Clearing this empties the L2 cache, and keeps the GPU busy while Python queues the timed launches.
    ballast = torch.empty(1 << 30, dtype=torch.uint8, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(TIMED_RUNS)]
    for start, end in events:
        ballast.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize(device)
    return statistics.median(start.elapsed_time(end) for start, end in events) * 1e3


if __name__ == "__main__":
    outcome = run(torch.device("cuda" if torch.cuda.is_available() else "cpu"), small="--small" in sys.argv)
    print(*outcome, sep="\n")
    sys.exit(not all(result.passed for result in outcome))
