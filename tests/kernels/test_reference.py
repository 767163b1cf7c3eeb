"""The oracle against PyTorch's own operations and complex arithmetic."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

from stoker_kernels import reference
from stoker_kernels.interface import AttentionBatch, LayerCache

KERNELS = reference.ReferenceKernels()


def test_linear_widens_a_large_weight_in_slices():
    x, weight, bias = torch.randn(3, 512), torch.randn(2500, 512).bfloat16(), torch.randn(2500).bfloat16()
    expected = F.linear(x.double(), weight.double(), bias.double()).float()
    assert_close(KERNELS.linear(x, weight, bias), expected, atol=1e-3, rtol=0)


def test_norms():
    x, residual, weight = torch.randn(5, 48), torch.randn(5, 48), torch.randn(48)
    total = x + residual
    assert_close(KERNELS.rms_norm(x, weight, 0.1), F.rms_norm(x, (48,), weight, 0.1))
    assert_close(KERNELS.add_rms_norm(x, residual, weight, 0.1), F.rms_norm(total, (48,), weight, 0.1))
    assert_close(residual, total)


def test_swiglu():
    gate, up = torch.randn(2, 5, 9)
    assert_close(KERNELS.swiglu(torch.cat([gate, up], dim=1)), gate * F.glu(torch.cat([up, gate], dim=1)))


def test_rope_then_attention_over_a_cached_prefix(monkeypatch):
    monkeypatch.setattr(reference, "SCORE_ELEMENTS", 6 * 11 * 3)  # three rows at a time
    query, key, value, angles = torch.randn(11, 6, 8), torch.randn(11, 2, 8), torch.randn(11, 2, 8), torch.randn(11, 4)

    def rotated(x):
        turned = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(1j * angles)[:, None]
        return torch.cat([turned.real, turned.imag], dim=-1)

    dense = [x.transpose(0, 1) for x in (rotated(query), rotated(key), value)]
    expected = F.scaled_dot_product_attention(*dense, is_causal=True, scale=0.3, enable_gqa=True).transpose(0, 1)

    cache, table = LayerCache(*torch.full((2, 5, 2, 4, 8), torch.nan)), torch.tensor([3, 0, 4, 99])
    slots = table[torch.arange(11) // 4] * 4 + torch.arange(11) % 4
    query = KERNELS.rope_and_cache(query, key, value, torch.cat([angles.cos(), angles.sin()], dim=1), slots, cache)
    batch = AttentionBatch(torch.tensor([0, 0, 7]).int(), torch.tensor([0, 11]).int(), table.int().expand(2, 4), 7, 11)
    assert_close(KERNELS.paged_attention(query[4:], cache, batch, 0.3), expected[4:])
