"""Every fast path against the reference, on seeded random shapes."""

import itertools
import mmap
import os
import platform
import random
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache

import pytest
import torch

from stoker_kernels.cpu.build import load_library
from stoker_kernels.cpu.kernels import CpuKernels
from stoker_kernels.interface import AttentionBatch, Kernels, LayerCache
from stoker_kernels.reference import ReferenceKernels
from stoker_kernels.select import select_kernels
from support.compiler import needs_compiler

REFERENCE = ReferenceKernels()
TOLERANCES = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
CPU_BUILDS = {"native": None, "baseline": ()}
if platform.machine() == "x86_64" and torch.backends.cpu.get_cpu_capability() == "AVX512":
    CPU_BUILDS["avx2"] = ("-march=haswell",)
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
if INTERPRETING:  # its bfloat16 dot is wrong
    TARGETS = ["interpreter-float32", "interpreter-float16"]
else:
    TARGETS = [pytest.param(f"{build}-float32", marks=needs_compiler) for build in CPU_BUILDS]
    TARGETS += [pytest.param(f"cuda-{dtype}", marks=ON_GPU) for dtype in ("float32", "float16", "bfloat16")]


@dataclass
class Target:
    kernels: Kernels
    dtype: torch.dtype
    device: str
    rounds: int

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def sliced(self, *shape):
        """As cut from a fused projection: only the last axis is contiguous."""
        return self.randn(*shape[:-1], shape[-1] + 5)[..., 2:-3]

    def stored_dtypes(self):
        return itertools.islice(itertools.cycle(TOLERANCES), self.rounds)

    def cache(self, blocks, kv_heads, block_size, head_dim, dtype):
        pool = torch.full((blocks, 3, kv_heads, block_size, head_dim), torch.nan, dtype=dtype, device=self.device)
        return pool, LayerCache(pool[:, 0], pool[:, 2])

    def batch(self, rows, contexts, tables):
        starts = [0, *itertools.accumulate(rows)]
        tensors = [torch.as_tensor(x).to(self.device, torch.int32) for x in (starts, contexts, tables)]
        return AttentionBatch(*tensors, max(rows), max(contexts))


@cache
def cpu_kernels(build):
    kernels = CpuKernels(load_library(CPU_BUILDS[build]), threads=3)
    kernels._reference = None  # a silent hand-over to the oracle would pass every test
    return kernels


@pytest.fixture(params=TARGETS)
def target(request):
    random.seed(7)
    torch.manual_seed(7)
    name, dtype = request.param.split("-")
    if name in CPU_BUILDS:
        return Target(cpu_kernels(name), torch.float32, "cpu", rounds=60)
    device = "cuda" if name == "cuda" else "cpu"
    return Target(select_kernels(torch.device(device), 1, "triton").kernels, getattr(torch, dtype), device, rounds=6)


def assert_close(actual, expected, equal_nan=False):
    tolerance = TOLERANCES[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=equal_nan)


def test_triton_kernels_pass_these_tests_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-x", __file__, "-k", "not these_tests"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_linear(target):
    for tokens, dtype in zip(itertools.cycle([*range(18), 23, 32, 47, 49, 128, 161]), target.stored_dtypes()):
        depth, features = random.choice([2, 7, 64, 193, 576]), random.choice([1, 5, 24, 131])
        x, weight = target.sliced(tokens, depth), (target.randn(features, depth + 3) / depth**0.5).to(dtype)[:, 3:]
        bias = random.choice([None, target.randn(features, dtype=random.choice(list(TOLERANCES)))])
        assert_close(target.kernels.linear(x, weight, bias), REFERENCE.linear(x, weight, bias))


def test_rms_norm(target):
    for index, dtype in enumerate(target.stored_dtypes()):
        width = random.choice([2, 33, 64, 576, 4100])
        x = target.sliced(*[(0,), (1,), (37,), (5, 3)][index % 4], width)
        weight = target.randn(width, dtype=dtype)
        assert_close(target.kernels.rms_norm(x, weight, 0.01), REFERENCE.rms_norm(x, weight, 0.01))


def test_add_rms_norm(target):
    for tokens, dtype in zip(itertools.cycle([0, 1, 5, 37]), target.stored_dtypes()):
        width = random.choice([2, 33, 64, 576, 4100])
        x, residual = target.sliced(tokens, width), target.sliced(tokens, width)
        weight, expected_residual = target.randn(width, dtype=dtype), residual.clone()
        expected = REFERENCE.add_rms_norm(x, expected_residual, weight, 1e-5)
        assert_close(target.kernels.add_rms_norm(x, residual, weight, 1e-5), expected)
        assert_close(residual, expected_residual)


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (1, 1), (70, 33), (13, 1536), (3, 2100)])
def test_swiglu(target, tokens, width):
    gate_up = target.sliced(tokens, 2 * width)
    gate_up[::2, :width] *= 20
    assert_close(target.kernels.swiglu(gate_up), REFERENCE.swiglu(gate_up))


def test_rope_and_cache(target):
    for tokens, dtype in zip(itertools.cycle([1, 9, 37, 0]), target.stored_dtypes()):
        kv_heads, group, head_dim = random.randint(1, 3), random.choice([1, 3, 7]), random.choice([6, 16, 80, 128, 256])
        shape = (12, kv_heads, random.choice([4, 8, 16]), head_dim, dtype)
        (pool, actual_cache), (expected_pool, expected_cache) = target.cache(*shape), target.cache(*shape)
        heads = [target.sliced(tokens, count, head_dim) for count in (kv_heads * group, kv_heads, kv_heads)]
        slots = torch.randperm(12 * shape[2])[:tokens].to(target.device)
        inputs = (*heads, target.randn(tokens, head_dim, dtype=torch.float32), slots)
        expected = REFERENCE.rope_and_cache(*inputs, expected_cache)
        assert_close(target.kernels.rope_and_cache(*inputs, actual_cache), expected)
        assert_close(pool, expected_pool, equal_nan=True)


def test_paged_attention(target):
    shapes = itertools.cycle([(3, 64), (7, 80), (1, 16), (4, 256), (17, 22), (2, 96), (4, 128)])
    for index, ((group, head_dim), dtype) in enumerate(zip(shapes, target.stored_dtypes(), strict=False)):
        kv_heads, block_size = random.randint(1, 2), random.choice([4, 8, 16, 24])
        rows = [0, 1, 1, 1] if index % 4 == 0 else [0, 1, 2, random.randint(3, 40)]
        random.shuffle(rows)
        contexts = [count and count + random.choice([0, 1, 31, 64, 100]) for count in rows]
        _, layer = target.cache(4 * 36, kv_heads, block_size, head_dim, dtype)
        tables = torch.randperm(4 * 36).view(4, 36)
        for table, context in zip(tables, contexts, strict=True):
            positions = torch.arange(context)
            for pool in (layer.keys, layer.values):
                written = target.randn(context, kv_heads, head_dim, dtype=dtype)
                pool[table[positions // block_size], :, positions % block_size] = written
            table[-(-context // block_size) :] = 2**30
        batch = target.batch(rows, contexts, tables)
        batch = replace(batch, block_tables=batch.block_tables[:, :35])
        inputs = (target.sliced(sum(rows), kv_heads * group, head_dim), layer, batch, head_dim**-0.5)
        actual = target.kernels.paged_attention(*inputs)
        assert actual.is_contiguous()
        assert_close(actual, REFERENCE.paged_attention(*inputs))


def test_cache_offsets_past_2_to_the_31(target):
    stride, elements = 2**30 + 64, 2**31 + 1024
    if target.device == "cpu":  # pages that are never touched cost nothing
        pool = torch.frombuffer(mmap.mmap(-1, 2 * elements, flags=mmap.MAP_PRIVATE), dtype=torch.float16)
    else:
        pool = torch.empty(elements, dtype=torch.float16, device="cuda")
    layer = LayerCache(*(pool.as_strided((3, 1, 4, 16), (stride, 64, 16, 1), offset) for offset in (0, 64)))
    query, key, value = (target.randn(3, 1, 16) for _ in range(3))
    cos_sin, slots = target.randn(3, 16, dtype=torch.float32), torch.arange(8, 11, device=target.device)
    target.kernels.rope_and_cache(query, key, value, cos_sin, slots, layer)
    assert_close(layer.values[2, 0, :3], value[:, 0].half())
    inputs = (query, layer, target.batch([3], [3], [[2]]), 0.25)
    assert_close(target.kernels.paged_attention(*inputs), REFERENCE.paged_attention(*inputs))
