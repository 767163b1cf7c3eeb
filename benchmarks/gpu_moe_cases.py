"""The kernels of latent attention and experts, at the shapes of one of Kimi K2.5's eight ranks."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_cases import BLOCK_SIZE, Case, Setup
from stoker_kernels.formats import unpack
from stoker_kernels.interface import AttentionBatch, Choices, Experts, Matrix, Packed, Routing


@dataclass(frozen=True)
class Shapes:
    hidden: int
    heads: int
    latent: int
    rope: int
    value: int
    experts: int
    held_experts: int
    width: int
    top_k: int


KIMI = Shapes(7168, 64, 512, 64, 128, 384, 48, 2048, 8)
TINY = Shapes(64, 4, 32, 16, 16, 4, 2, 32, 2)


def cases(setup: Setup, shapes: Shapes) -> Iterator[Case]:
    yield _latent_decode(setup, shapes)
    yield _latent_prefill(setup, shapes)
    for tokens in (setup.decode.count, setup.prefill.rows):
        yield _routing(setup, shapes, tokens)
        for kind in ("16-bit", "int4"):
            yield _experts(setup, shapes, tokens, kind)
        yield _fp8_product(setup, shapes, tokens)


def _latent_decode(setup: Setup, shapes: Shapes) -> Case:
    count, context, width = setup.decode.count, setup.decode.context, shapes.latent + shapes.rope
    blocks, scale = count * context // BLOCK_SIZE, width**-0.5
    indices = (torch.arange(count + 1), torch.full((count,), context), torch.randperm(blocks).view(count, -1))
    batch = AttentionBatch(*(x.to(setup.device, torch.int32) for x in indices), 1, context)
    query, cache = setup.randn(count, shapes.heads, width), setup.randn(blocks, BLOCK_SIZE, width)
    dense, visible = cache.view(count, context, width), batch.context_lengths
    return Case(
        "latent_attention", f"{count} x 1 of {context}",
        lambda kernels: kernels.latent_attention(query, cache, batch, visible, shapes.latent, scale).mixed,
        "bmm on dense latents", lambda: ((query * scale) @ dense.mT).softmax(-1) @ dense[..., : shapes.latent],
    )  # fmt: skip


def _latent_prefill(setup: Setup, shapes: Shapes) -> Case:
    rows, heads, width = setup.prefill.rows, max(1, shapes.heads // 8), shapes.value + shapes.rope
    (query, keys), values = setup.randn(2, rows, heads, width), setup.randn(rows, heads, shapes.value)
    visible = torch.arange(1, rows + 1, dtype=torch.int32, device=setup.device)
    dense = [each.transpose(0, 1)[None] for each in (query, keys, values)]
    return Case(
        "expanded_attention", f"{rows} x {heads} x {width}",
        lambda kernels: kernels.expanded_attention(query, keys, values, visible, width**-0.5).mixed,
        "SDPA", lambda: F.scaled_dot_product_attention(*dense, is_causal=True),
    )  # fmt: skip


def _routing(setup: Setup, shapes: Shapes, tokens: int) -> Case:
    x, router = setup.randn(tokens, shapes.hidden), setup.randn(shapes.experts, shapes.hidden) / shapes.hidden**0.5
    bias, routing = torch.zeros(shapes.experts, device=setup.device), Routing(shapes.top_k, True, True, 2.827)

    def peer() -> Tensor:
        scores = F.linear(x.float(), router.float()).sigmoid()
        weights = scores.gather(1, (scores + bias).topk(shapes.top_k).indices)
        return weights / weights.sum(1, keepdim=True) * routing.scale

    shape = f"{tokens} x {shapes.experts}"
    return Case("route", shape, lambda kernels: kernels.route(x, router, bias, routing).weights, "eager topk", peer)


def _experts(setup: Setup, shapes: Shapes, tokens: int, kind: str) -> Case:
    """Each token's first choice is held here, as one in eight is on a rank of eight."""

    def stack(rows: int, depth: int) -> Matrix:
        if kind != "int4":
            return setup.randn(shapes.held_experts, rows, depth) / depth**0.5
        size = (shapes.held_experts, rows, depth // 8)
        words = torch.randint(-(2**31), 2**31, size, dtype=torch.int32, device=setup.device)
        return Packed(words, setup.randn(shapes.held_experts, rows, depth // 32) / (4 * depth**0.5), 1, 32)

    x, experts = (
        setup.randn(tokens, shapes.hidden),
        Experts(stack(2 * shapes.width, shapes.hidden), stack(shapes.hidden, shapes.width)),
    )
    chosen = torch.full((tokens, shapes.top_k), shapes.experts - 1, dtype=torch.int32, device=setup.device)
    chosen[:, 0] = torch.arange(tokens, device=setup.device) % shapes.held_experts
    choices = Choices(chosen, torch.full_like(chosen, 0.5, dtype=torch.float32))
    # The peer is spared the sorting and the unpacking: it gets each expert's tokens together, and plain weights.
    grouped = setup.randn(shapes.held_experts, -(-tokens // shapes.held_experts), shapes.hidden)
    gate_up, down = (
        torch.stack([unpack(each[expert], setup.dtype) for expert in range(shapes.held_experts)])
        for each in (experts.gate_up, experts.down)
    )

    def peer() -> Tensor:
        gate, up = (grouped @ gate_up.mT).chunk(2, dim=2)
        return (F.silu(gate) * up) @ down.mT

    shape = f"{tokens} over {shapes.held_experts} x {shapes.width}"
    return Case(f"mix_experts ({kind})", shape, lambda kernels: kernels.mix_experts(x, experts, choices), "bmm", peer)


def _fp8_product(setup: Setup, shapes: Shapes, tokens: int) -> Case:
    x, data = setup.randn(tokens, shapes.hidden), setup.randn(shapes.width, shapes.hidden).to(torch.float8_e4m3fn)
    scales = setup.randn(-(-shapes.width // 128), -(-shapes.hidden // 128)).float() / shapes.hidden**0.5
    packed = Packed(data, scales, 128, 128)
    plain, shape = unpack(packed, setup.dtype), f"{tokens} x {shapes.hidden} x {shapes.width}"
    return Case(
        "linear (fp8)", shape, lambda kernels: kernels.linear(x, packed), "F.linear", lambda: F.linear(x, plain)
    )
