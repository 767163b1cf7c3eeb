"""The Triton kernels compile for sm_90. The real wrappers run on meta tensors, and launches only compile."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from stoker_kernels.gpu.kernels import TritonKernels
from stoker_kernels.interface import AttentionBatch, LayerCache

HOPPER_SHARED_BYTES = 227 * 1024


@pytest.fixture
def compiled(monkeypatch):
    binaries = {}
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        binary = run(kernel, *args, warmup=True, **kwargs)
        binaries[binary.hash] = binary

    hopper = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: "absent hopper",
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", hopper)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return binaries


def run_layer(shape, dtype, sequences, rows):
    hidden, mlp, heads, kv_heads, head_dim = shape
    kernels, tokens = TritonKernels(), sequences * rows

    def meta(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta")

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
    kernels.paged_attention(query, cache, AttentionBatch(*indices, rows, 16 * tokens), 0.1)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((4096, 14336, 32, 8, 128), torch.bfloat16, id="llama-8b"),
        pytest.param((576, 1536, 9, 3, 64), torch.bfloat16, id="smollm2-135m"),
        pytest.param((3584, 18944, 28, 4, 128), torch.bfloat16, id="qwen2-7b"),
        pytest.param((2560, 6912, 32, 32, 80), torch.float16, id="head-80", marks=pytest.mark.full),
        pytest.param((2048, 16384, 8, 1, 256), torch.bfloat16, id="head-256", marks=pytest.mark.full),
        pytest.param((2048, 16384, 8, 1, 256), torch.float32, id="head-256-float32", marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_a_model_compiles_once_for_every_batch(compiled, shape, dtype):
    for sequences, rows in [(1, 1), (16, 1), (7, 1), (1, 512), (3, 33)]:
        run_layer(shape, dtype, sequences, rows)
    *others, decode, prefill = sorted(compiled.values(), key=lambda binary: binary.name == "paged_attention_kernel")
    assert len(others) == 5  # three norms, SwiGLU and RoPE
    assert all(binary.asm["cubin"] and binary.metadata.shared <= HOPPER_SHARED_BYTES for binary in compiled.values())
    if dtype == torch.float32:
        assert "tf32" not in decode.asm["ptx"] + prefill.asm["ptx"]
    else:
        assert "mma" in decode.asm["ptx"]
        assert "wgmma" in prefill.asm["ptx"]
