"""The Triton kernels compile for absent GPUs. The real wrappers run on meta tensors, and launches only compile.

`test_gpu_builds.py` runs this file under each version of Triton.
"""

import re
import subprocess
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from stoker_kernels.gpu.kernels import TritonKernels
from stoker_kernels.interface import AttentionBatch, Draws, Experts, LayerCache, Packed, Routing

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # an A100 has more, but an A10, L4 or L40S gets the same tiles
FP8 = torch.float8_e4m3fn


class Builds:
    def __init__(self, capability, folder):
        self.capability, self._folder = capability, folder
        self.binaries = {}

    def assert_fit(self, count, large_products=(), may_spill=()):
        assert len(self.binaries) == count, "a batch's size must cause no further compilation"
        for binary in self.binaries.values():
            assert binary.metadata.shared <= SHARED_BYTES[self.capability], binary.name
            assert binary.name in may_spill or self._stack_bytes(binary) == 0, binary.name
        for name in large_products:
            assert self.all_use("wgmma" if self.capability == 90 else "mma.sync", name), name

    def all_use(self, instruction, name):
        uses = [instruction in binary.asm["ptx"] for binary in self.binaries.values() if binary.name == name]
        assert uses, name
        return all(uses)

    def _stack_bytes(self, binary):
        """What a kernel spills from its registers."""
        (self._folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", self._folder / "kernel.cubin"]
        return int(re.search(r"STACK:(\d+)", subprocess.run(command, capture_output=True, text=True).stdout)[1])


@pytest.fixture
def builds(capability, monkeypatch, tmp_path):
    builds, run = Builds(capability, tmp_path), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        binary = run(kernel, *args, warmup=True, **kwargs)
        builds.binaries[binary.hash] = binary

    absent_gpu = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"absent sm_{capability}",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", absent_gpu)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return builds


pytestmark = pytest.mark.parametrize("capability", [80, 90], ids=["sm_80", "sm_90"])


def run_layer(shape, dtype, sequences, rows):
    hidden, mlp, heads, kv_heads, head_dim = shape
    kernels, tokens = TritonKernels(), sequences * rows

    meta = partial(on_meta, dtype=dtype)
    pool = meta(20_000, 32, 2, kv_heads, 16, head_dim)
    cache = LayerCache(pool[:, 1, 0], pool[:, 1, 1])
    query, key, value = meta(tokens, heads + 2 * kv_heads, head_dim).split([heads, kv_heads, kv_heads], dim=1)
    indices = [meta(*size, dtype=torch.int32) for size in [(sequences + 1,), (sequences,), (sequences, tokens)]]
    kernels.rms_norm(meta(tokens, hidden), meta(hidden), 1e-5)
    kernels.rms_norm(query, meta(head_dim), 1e-5)
    kernels.add_rms_norm(meta(tokens, hidden), meta(tokens, hidden), meta(hidden), 1e-5)
    kernels.swiglu(meta(tokens, 2 * mlp))
    cos_sin, slots = meta(tokens, head_dim, dtype=torch.float32), meta(tokens, dtype=torch.int64)
    query = kernels.rope_and_cache(query, key, value, cos_sin, slots, cache)
    kernels.paged_attention(query, cache, AttentionBatch(*indices, rows, 16 * tokens, indices[1]), 0.1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((4096, 14336, 32, 8, 128), torch.bfloat16, id="llama-8b"),
        pytest.param((576, 1536, 9, 3, 64), torch.bfloat16, id="smollm2-135m"),
        pytest.param((3584, 18944, 28, 4, 128), torch.bfloat16, id="qwen2-7b"),
        pytest.param((2560, 6912, 32, 32, 80), torch.float16, id="head-80"),
        pytest.param((2048, 16384, 8, 1, 256), torch.bfloat16, id="head-256"),
        pytest.param((576, 1536, 9, 3, 64), torch.float32, id="float32"),
    ],
)
def test_a_model_compiles_once_for_every_batch(builds, shape, dtype):
    for sequences, rows in [(1, 1), (16, 1), (7, 1), (256, 1), (1, 512), (3, 33)]:
        run_layer(shape, dtype, sequences, rows)
    count, attention = 8, ("prefill_attention_kernel", "decode_attention_kernel")  # and 3 norms, SwiGLU, RoPE, a merge
    if dtype == torch.float32:
        builds.assert_fit(count, may_spill=attention)
        assert not any(builds.all_use("tf32", name) for name in attention)
    else:
        builds.assert_fit(count, attention[:1])
        assert builds.all_use("mma", attention[1])
        assert all(builds.all_use("cp.async.cg", name) for name in attention), "KV is fetched ahead, 16 bytes a thread"


@pytest.mark.parametrize("vocab_size", [128_256, 202_048], ids=["llama-8b", "scout"])
def test_sampling_compiles_at_real_shapes(builds, vocab_size):
    for rows, dtype in [(1, torch.bfloat16), (7, torch.bfloat16), (256, torch.bfloat16), (16, torch.float32)]:
        settings = [on_meta(rows, dtype=each) for each in (torch.float32, torch.float32, torch.int32)]
        draws = Draws(*settings, on_meta(rows, 2, dtype=torch.int32))
        TritonKernels().sample(on_meta(rows, vocab_size, dtype=dtype), draws)
    builds.assert_fit(2)


def on_meta(*size, dtype=torch.bfloat16):
    return torch.empty(size, dtype=dtype, device="meta")


def matrix(kind, *shape):
    *stack, rows, depth = shape
    if kind == "int4":
        return Packed(on_meta(*stack, rows, depth // 8, dtype=torch.int32), on_meta(*stack, rows, depth // 32), 1, 32)
    scales = on_meta(*stack, -(-rows // 128), depth // 128, dtype=torch.float32)
    return Packed(on_meta(*shape, dtype=FP8), scales, 128, 128) if kind == "fp8" else on_meta(*shape)


@pytest.mark.parametrize("kv_dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("heads", "ranks"), [(64, 8), (64, 1), (128, 8)], ids=["kimi-tp8", "kimi-pp8", "deepseek-tp8"])
def test_latent_attention_compiles_at_real_shapes(builds, heads, ranks, kv_dtype):
    kernels, own = TritonKernels(), heads // ranks
    cache = on_meta(30_000, 61, 16 // ranks, 576, dtype=kv_dtype)[:, 1]
    for sequences, rows in [(1, 1), (64, 1), (3, 170)]:
        tokens = sequences * rows
        indices = [on_meta(*size, dtype=torch.int32) for size in [(sequences + 1,), (sequences,), (sequences, 999)]]
        visible, slots = on_meta(tokens, dtype=torch.int32), on_meta(tokens, dtype=torch.int64)
        query, cos_sin = on_meta(tokens, own, 192), on_meta(tokens, 64, dtype=torch.float32)
        key = on_meta(tokens, 576)[:, 512:]
        kernels.rope_and_cache_latent(query[..., 128:], on_meta(tokens, 512), key, cos_sin, slots, cache, True)
        kernels.latent_attention(
            on_meta(tokens, heads, 576), cache, AttentionBatch(*indices, rows, 9999, indices[1]), visible, 512, 1.0
        )
        kernels.expanded_attention(query, on_meta(8192, own, 192), on_meta(8192, own, 256)[..., 128:], visible, 1.0)
    wide = ["latent_attention_kernel"] if (heads, kv_dtype) == (64, torch.bfloat16) else []
    builds.assert_fit(3, (*wide, "expanded_attention_kernel"))


@pytest.mark.parametrize(
    ("kind", "experts", "held", "hidden", "width", "routing"),
    [
        pytest.param("int4", 384, 48, 7168, 2048, Routing(8, True, True, 2.827), id="kimi-ep8"),
        pytest.param("int4", 384, 384, 7168, 256, Routing(8, True, True, 2.827), id="kimi-tp8"),
        pytest.param("fp8", 256, 32, 7168, 2048, Routing(8, True, True, 2.5, 8, 4), id="deepseek-ep8-fp8"),
        pytest.param("plain", 16, 16, 5120, 4096, Routing(1, True, False), id="scout-tp2"),
        pytest.param("plain", 128, 128, 2048, 768, Routing(8, False, True), id="qwen3-30b"),
    ],
)
def test_experts_compile_at_real_shapes(builds, kind, experts, held, hidden, width, routing):
    kernels, bias = TritonKernels(), on_meta(experts, dtype=torch.float32) if routing.scale != 1 else None
    layer = Experts(matrix(kind, held, 2 * width, hidden), matrix(kind, held, hidden, width), 0, routing.top_k == 1)
    for tokens in (1, 16, 7, 8192, 1001):
        x = on_meta(tokens, hidden)
        kernels.mix_experts(x, layer, kernels.route(x, on_meta(experts, hidden), bias, routing))
    # Routing, SwiGLU, the sum, and two tilings of two products.
    builds.assert_fit(7, ("matmul_kernel",))


def test_an_fp8_projection_and_an_fp8_cache_compile_at_real_shapes(builds):
    kernels, pool = TritonKernels(), on_meta(20_000, 36, 2, 4, 16, 128, dtype=FP8)
    cache = LayerCache(pool[:, 1, 0], pool[:, 1, 1])
    for tokens in (1, 512):
        kernels.linear(on_meta(tokens, 7168), matrix("fp8", 576, 7168))
        query, key, value = on_meta(tokens, 28, 128).split([20, 4, 4], dim=1)
        slots, cos_sin = on_meta(tokens, dtype=torch.int64), on_meta(tokens, 128, dtype=torch.float32)
        indices = [on_meta(*size, dtype=torch.int32) for size in [(2,), (1,), (1, 512)]]
        query = kernels.rope_and_cache(query, key, value, cos_sin, slots, cache)
        kernels.paged_attention(query, cache, AttentionBatch(*indices, tokens, 8192, indices[1]), 0.1)
    builds.assert_fit(6, ("matmul_kernel",))
