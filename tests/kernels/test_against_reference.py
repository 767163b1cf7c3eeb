"""Every fast path against the reference, on seeded random shapes."""

import itertools
import mmap
import os
import platform
import random
import subprocess
import sys
from dataclasses import dataclass, field, replace
from functools import cache

import pytest
import torch

from stoker_kernels.cpu.build import load_library
from stoker_kernels.cpu.kernels import CpuKernels
from stoker_kernels.formats import merge
from stoker_kernels.interface import AttentionBatch, Draws, Experts, Kernels, LayerCache, Packed, Partial, Routing
from stoker_kernels.reference import ReferenceKernels
from stoker_kernels.select import select_kernels
from support.compiler import needs_compiler

REFERENCE = ReferenceKernels()
TOLERANCES = {torch.float32: 5e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
FLOAT8 = torch.float8_e4m3fn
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
    turns: itertools.count = field(default_factory=itertools.count)

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def sliced(self, *shape):
        """As cut from a fused projection: only the last axis is contiguous."""
        return self.randn(*shape[:-1], shape[-1] + 5)[..., 2:-3]

    def stored_dtypes(self):
        return itertools.islice(itertools.cycle(TOLERANCES), self.rounds)

    def cache_dtypes(self):
        return itertools.islice(itertools.cycle([*TOLERANCES, FLOAT8]), self.rounds)

    def matrix(self, kind, *shape):
        """Of a size that keeps products near 1."""
        *stack, rows, depth = shape
        if kind == "plain":
            return self.randn(*shape) / depth**0.5
        if kind == "int4":
            data = torch.randint(-(2**31), 2**31, (*stack, rows, depth // 8), dtype=torch.int32, device=self.device)
            cover, size = (1, random.choice([8, 32, 128])), 4 * depth**0.5
        else:
            data = self.randn(*shape, dtype=FLOAT8)
            cover, size = random.choice([(1, 2**30), (16, 16), (128, 128)]), depth**0.5
        scales = self.randn(*stack, -(-rows // cover[0]), -(-depth // cover[1]), dtype=torch.float32) / size
        return Packed(data, scales.to(random.choice(list(TOLERANCES))), *cover)

    def cache(self, blocks, kv_heads, block_size, head_dim, dtype):
        pool = torch.full((blocks, 3, kv_heads, block_size, head_dim), torch.nan, dtype=dtype, device=self.device)
        return pool, LayerCache(pool[:, 0], pool[:, 2])

    def batch(self, rows, contexts, tables):
        """Every other one reaches its tables by their row numbers."""
        starts, order = [0, *itertools.accumulate(rows)], None
        if next(self.turns) % 2:
            order = torch.randperm(len(rows))
            tables = torch.as_tensor(tables)[order.argsort()]
            order = order.to(self.device, torch.int32)
        tensors = [torch.as_tensor(x).to(self.device, torch.int32) for x in (starts, contexts, tables)]
        return AttentionBatch(*tensors, max(rows), max(contexts), order)


@cache
def cpu_kernels(build):
    kernels = CpuKernels(load_library(CPU_BUILDS[build]), threads=3)
    kernels.caller.fall_back = None  # a silent hand-over to the oracle would pass every test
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


_SLOW = "latent or expanded or route or experts"


@pytest.mark.parametrize(
    "chosen", [f"not ({_SLOW})", pytest.param(_SLOW, marks=pytest.mark.full)], ids=["dense", "rest"]
)
@pytest.mark.timeout(900)  # a whole test run in itself, which a busy fleet beside it slows fourfold
def test_triton_kernels_pass_these_tests_in_the_interpreter(chosen):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        __file__,
        "-k",
        f"not these_tests and not may_round and ({chosen})",
    ]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_linear(target):
    for tokens, dtype in zip(itertools.cycle([*range(18), 23, 32, 47, 49, 128, 161, 270]), target.stored_dtypes()):
        depth, features = random.choice([2, 7, 64, 193, 576]), random.choice([1, 5, 24, 131])
        x, weight = target.sliced(tokens, depth), (target.randn(features, depth + 3) / depth**0.5).to(dtype)[:, 3:]
        bias = random.choice([None, target.randn(features, dtype=random.choice(list(TOLERANCES)))])
        assert_close(target.kernels.linear(x, weight, bias), REFERENCE.linear(x, weight, bias))


@needs_compiler
@pytest.mark.parametrize("build", CPU_BUILDS)
def test_a_product_that_may_round_its_inputs_is_otherwise_exact(build):
    library, _ = load_library(CPU_BUILDS[build]), torch.manual_seed(7)
    kernels = CpuKernels(library, threads=3, may_round=True)
    for tokens, features, depth in itertools.product([1, 7, 16, 37, 270], [32, 40, 96], [8, 60, 264, 576]):
        x, bias = torch.randn(tokens, depth + 5)[:, 2:-3], torch.randn(features)
        weight = (torch.randn(features, depth) / depth**0.5).bfloat16()
        rounds = library.stoker_has_pairs() and tokens > 1 and features != 40 and depth != 60
        expected = REFERENCE.linear(x.bfloat16().float() if rounds else x, weight, bias)
        assert_close(kernels.linear(x, weight, bias), expected)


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
        slots = (torch.randperm(12 * shape[2] + 9)[:tokens] - 9).clamp(min=-1).to(target.device)
        inputs = (*heads, target.randn(tokens, head_dim, dtype=torch.float32), slots)
        expected = REFERENCE.rope_and_cache(*inputs, expected_cache)
        assert_close(target.kernels.rope_and_cache(*inputs, actual_cache), expected)
        assert_close(pool, expected_pool, equal_nan=True)


def test_paged_attention(target):
    shapes = itertools.cycle([(3, 64), (7, 80), (1, 16), (4, 256), (17, 22), (2, 96), (4, 128)])
    for index, ((group, head_dim), dtype) in enumerate(zip(shapes, target.cache_dtypes(), strict=False)):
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


@pytest.mark.parametrize(
    ("rows", "contexts"), [([1], [4300]), ([1, 0, 1, 1], [129, 0, 1500, 3]), ([2, 1], [700, 900])], ids=str
)
def test_attention_splits_long_contexts_and_skips_padding(target, rows, contexts):
    blocks = -(-max(contexts) // 16)
    _, layer = target.cache(len(rows) * blocks, 1, 16, 32, target.dtype)
    tables = torch.randperm(len(rows) * blocks).view(len(rows), blocks)
    for table, context in zip(tables, contexts, strict=True):
        positions = torch.arange(context)
        for pool in (layer.keys, layer.values):
            pool[table[positions // 16], :, positions % 16] = target.randn(context, 1, 32)
    inputs = (target.randn(sum(rows) + 2, 3, 32), layer, target.batch(rows, contexts, tables), 0.6)
    assert_close(target.kernels.paged_attention(*inputs)[:-2], REFERENCE.paged_attention(*inputs)[:-2])


@pytest.mark.parametrize("width", [1, 37, 9001])
def test_sample(target, width):
    settings = list(itertools.product([0, 0.4, 1.6], [1, 0.8, 0.2, 0], [0, 1, 20, 2**31 - 1]))
    settings = random.sample(settings, 8) if INTERPRETING else settings * 4
    temperatures, top_ps, top_ks = torch.tensor(settings, dtype=torch.float64, device=target.device).T
    keys = torch.randint(-(2**31), 2**31, (len(settings), 2), dtype=torch.int32, device=target.device)
    draws = Draws(temperatures.float(), top_ps.float(), top_ks.int(), keys)
    logits = target.sliced(len(settings), width).mul_(3).sub_(target.randn(len(settings), 1) * 20)
    logits[::3] = logits[::3].round()  # ties
    logits[1::4, 1::2] = -torch.inf
    assert torch.equal(target.kernels.sample(logits, draws), REFERENCE.sample(logits, draws))
    chosen = target.kernels.sample(logits * torch.nan, draws)
    assert 0 <= chosen.min() <= chosen.max() < width


def test_sample_where_a_mask_has_left_fewer_tokens_than_top_k(target):
    settings = [(0, 1, 0), (1, 1, 0), (1.6, 0.9, 20), (1, 0, 0), (1e6, 1, 20), (0.4, 0.5, 2)]
    temperatures, top_ps, top_ks = torch.tensor(settings, dtype=torch.float32, device=target.device).T.contiguous()
    keys = torch.randint(-(2**31), 2**31, (len(settings), 2), dtype=torch.int32, device=target.device)
    draws = Draws(temperatures, top_ps, top_ks.int(), keys)
    for kept in ([299], [17, 130, 298]):
        logits = torch.full((len(settings), 300), -torch.inf, device=target.device)
        logits[:, kept] = target.randn(len(settings), len(kept), dtype=torch.float32) - 30
        chosen = target.kernels.sample(logits, draws)
        assert set(chosen.tolist()) <= set(kept) and torch.equal(chosen, REFERENCE.sample(logits, draws))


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


def test_an_8_bit_cache_rounds_and_saturates_as_the_reference_does(target):
    values = torch.arange(256, dtype=torch.uint8).view(FLOAT8).float().nan_to_num(9e3)
    if not INTERPRETING:  # its rounding to 8 bits is wrong, so it is given only what needs none
        values = torch.cat([values, (values[1:] + values[:-1]) / 2, -values[-1:], values * 1.04])
    value = values.view(-1, 1, 16).to(target.device, target.dtype)
    cos_sin = torch.tensor([1.0] * 8 + [0.0] * 8, device=target.device).repeat(len(value), 1)
    pools = []
    for kernels in (target.kernels, REFERENCE):
        pool, layer = target.cache(len(value) // 16, 1, 16, 16, FLOAT8)
        kernels.rope_and_cache(value, value, value, cos_sin, torch.arange(len(value), device=target.device), layer)
        pools.append(pool[:, ::2].float())
    assert torch.equal(*pools) and pools[0].max() == 448


@pytest.mark.parametrize("kind", ["int4", "fp8"])
def test_packed_linear(target, kind):
    for tokens, _ in zip(itertools.cycle([1, 70, 0, 5, 17, 33]), range(target.rounds)):
        depth, features = random.choice([8, 72, 256, 1096]), random.choice([1, 24, 131])
        inputs = (target.sliced(tokens, depth), target.matrix(kind, features, depth), target.randn(features))
        assert_close(target.kernels.linear(*inputs), REFERENCE.linear(*inputs))


@pytest.mark.parametrize("adjacent", [False, True])
def test_rope_and_cache_latent(target, adjacent):
    for tokens, dtype in zip(itertools.cycle([1, 9, 0]), target.stored_dtypes()):
        heads, latent, rope = random.choice([(3, 20, 6), (8, 512, 64)])
        pools = torch.full((2, 6, 2, 4, latent + rope), torch.nan, dtype=dtype, device=target.device)
        slots = (torch.randperm(30)[:tokens] - 6).to(target.device)
        inputs = [target.sliced(*shape) for shape in ((tokens, heads, rope), (tokens, latent), (tokens, rope))]
        inputs += [target.randn(tokens, rope, dtype=torch.float32), slots]
        expected = REFERENCE.rope_and_cache_latent(*inputs, pools[1, :, 1], adjacent)
        assert_close(target.kernels.rope_and_cache_latent(*inputs, pools[0, :, 1], adjacent), expected)
        assert_close(*pools, equal_nan=True)


def assert_partials_close(actual, expected):
    assert_close(actual.mixed, expected.mixed)
    tolerance = 4 * TOLERANCES[expected.mixed.dtype]
    torch.testing.assert_close(actual.log_totals, expected.log_totals, atol=tolerance, rtol=0)


def rising_to(limit, count):
    return [*sorted(random.randint(0, limit) for _ in range(count - 1)), limit][:count]


def test_latent_attention(target):
    shapes = itertools.cycle([(3, 20, 6), (64, 512, 64), (8, 64, 16), (1, 32, 8), (20, 48, 16)])
    for index, ((heads, latent, rope), dtype) in enumerate(zip(shapes, target.cache_dtypes(), strict=False)):
        block_slots, rows = random.choice([1, 2, 16]), random.sample([0, 1, 1, 2, random.randint(3, 6)], 5)
        contexts = [count and random.choice([0, 1, 33, 70]) for count in rows]
        contexts[rows.index(1)] = 600 if index % 2 == 0 else 5  # long enough to be split
        cache = torch.full((3000, 2, block_slots, latent + rope), torch.nan, dtype=dtype, device=target.device)[:, 1]
        tables = torch.randperm(3000).view(5, 600)
        for table, context in zip(tables, contexts, strict=True):
            slots = torch.arange(context)
            cache[table[slots // block_slots], slots % block_slots] = target.randn(context, latent + rope, dtype=dtype)
            table[-(-context // block_slots) :] = 2**30
        visible = [each for count, context in zip(rows, contexts, strict=True) for each in rising_to(context, count)]
        visible = torch.tensor(visible, dtype=torch.int32, device=target.device)
        query, batch = target.sliced(sum(rows), heads, latent + rope), target.batch(rows, contexts, tables)
        inputs = (query, cache, batch, visible, latent, latent**-0.5)
        assert_partials_close(target.kernels.latent_attention(*inputs), REFERENCE.latent_attention(*inputs))


def test_expanded_attention_and_its_merge(target):
    shapes = itertools.cycle([(2, 192, 128), (3, 22, 10), (1, 8, 40)])
    for (heads, width, value_width), _ in zip(shapes, range(target.rounds), strict=False):
        rows, span = random.choice([1, 9, 150]), random.choice([2, 70, 131])
        query, keys = target.sliced(rows, heads, width), target.sliced(span, heads, width)
        values = target.sliced(span, heads, value_width)
        visible = torch.tensor(rising_to(span, rows), dtype=torch.int32, device=target.device)
        expected, cut = REFERENCE.expanded_attention(query, keys, values, visible, width**-0.5), span // 2
        assert_partials_close(target.kernels.expanded_attention(query, keys, values, visible, width**-0.5), expected)
        halves = [
            target.kernels.expanded_attention(query, keys[part], values[part], seen, width**-0.5)
            for part, seen in ((slice(cut), visible.clamp(max=cut)), (slice(cut, None), (visible - cut).clamp(min=0)))
        ]
        merged = merge(Partial(*map(torch.stack, zip(*halves, strict=True))))
        assert_partials_close(Partial(merged.mixed.to(target.dtype), merged.log_totals), expected)


@pytest.mark.parametrize(
    ("experts", "biased", "routing"),
    [
        pytest.param(384, True, Routing(8, True, True, 2.827), id="kimi"),
        pytest.param(256, True, Routing(8, True, True, 2.5, 8, 4), id="deepseek"),
        pytest.param(15, True, Routing(3, True, False, 1.5, 3, 2), id="odd groups"),
        pytest.param(16, False, Routing(1, True, False), id="llama 4"),
        pytest.param(32, False, Routing(8, False, True), id="granite"),
        pytest.param(6, False, Routing(6, False, False), id="all"),
    ],
)
def test_route(target, experts, biased, routing):
    x, router = target.sliced(21, 40), target.matrix("plain", experts, 40)
    bias = target.randn(experts, dtype=torch.float32) / 4 if biased else None
    actual, expected = target.kernels.route(x, router, bias, routing), REFERENCE.route(x, router, bias, routing)
    assert torch.equal(actual.experts, expected.experts)
    assert_close(actual.weights, expected.weights)
    chosen = target.kernels.route(x * torch.nan, router, bias, routing).experts
    assert 0 <= chosen.min() <= chosen.max() < experts


@pytest.mark.parametrize("kind", ["plain", "int4", "fp8"])
def test_mix_experts(target, kind):
    for index, tokens in zip(range(min(target.rounds, 24)), itertools.cycle([1, 70, 9, 0]), strict=False):
        hidden, width, top_k = random.choice([40, 136]), random.choice([8, 72]), random.randint(1, 3)
        first, count = [(0, 6), (2, 2), (3, 3)][index % 3]
        matrices = target.matrix(kind, count, 2 * width, hidden), target.matrix(kind, count, hidden, width)
        x, experts = target.sliced(tokens, hidden), Experts(*matrices, first, weigh_input=index % 2 == 1)
        choices = REFERENCE.route(x, target.matrix("plain", 6, hidden), None, Routing(top_k, False, True))
        assert_close(target.kernels.mix_experts(x, experts, choices), REFERENCE.mix_experts(x, experts, choices))
