# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""Mixture of experts, with no host sync: routing, and the sum over each token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker_kernels.gpu.matmul import Grouping, matmul
from stoker_kernels.gpu.rowwise import swiglu
from stoker_kernels.gpu.tiles import power_of_two_from
from stoker_kernels.interface import Choices, Experts, Routing

_SUM_COLUMNS = 1024


@triton.jit
def _bar_weak_groups(merits, TOP_GROUPS: tl.constexpr, PADDED_GROUPS: tl.constexpr, PADDED_SIZE: tl.constexpr):
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, PADDED_SIZE)[None, :]
    best = tl.max(merits, 1)
    place_of_best = tl.min(tl.where(merits == best[:, None], members, PADDED_SIZE), 1)
    group_merits = best + tl.max(tl.where(members == place_of_best[:, None], float("-inf"), merits), 1)
    kept = tl.zeros([PADDED_GROUPS], tl.int1)
    for _ in tl.static_range(TOP_GROUPS):
        left = tl.where(kept, float("-inf"), group_merits)
        kept |= groups == tl.min(tl.where(left == tl.max(left), groups, PADDED_GROUPS))
    return tl.where(kept[:, None], merits, float("-inf"))


@triton.jit
def route_kernel(
    chosen, weights, all_logits, bias, scale,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALISED: tl.constexpr, PADDED_GROUPS: tl.constexpr, PADDED_SIZE: tl.constexpr, PADDED_K: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_SIZE)[None, :]
    experts, real = groups * SIZE + members, (groups < GROUPS) & (members < SIZE)
    logits = tl.load(all_logits + token * (GROUPS * SIZE) + experts, mask=real, other=float("-inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-logits))
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    merits = logits
    if bias is not None:
        merits = scores + tl.load(bias + experts, mask=real, other=float("-inf"))
    if TOP_GROUPS < GROUPS:
        merits = _bar_weak_groups(merits, TOP_GROUPS, PADDED_GROUPS, PADDED_SIZE)

    places = tl.arange(0, PADDED_K)
    ids, shares = tl.zeros([PADDED_K], tl.int32), tl.zeros([PADDED_K], tl.float32)
    for place in tl.static_range(TOP_K):
        # Unlike an argmax, this stays in range among NaNs.
        best = tl.min(tl.where(real & (merits == tl.max(merits)), experts, GROUPS * SIZE - 1))
        taken = real & (experts == best)
        ids = tl.where(places == place, best, ids)
        shares = tl.where(places == place, tl.sum(tl.where(taken, scores, 0.0)), shares)
        merits = tl.where(taken, float("-inf"), merits)
    if NORMALISED:
        shares /= tl.sum(shares) + 1e-20
    tl.store(chosen + token * TOP_K + places, ids, mask=places < TOP_K)
    tl.store(weights + token * TOP_K + places, shares * scale, mask=places < TOP_K)


def route(x: Tensor, router: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
    if x.is_cuda and x.dtype == router.dtype != torch.float32:
        logits = torch.mm(x, router.T, out_dtype=torch.float32)
    else:
        logits = x.float() @ router.float().T
    (tokens, experts), top_k = logits.shape, routing.top_k
    out = Choices(logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k))
    size = experts // routing.groups
    if tokens:
        route_kernel[(tokens,)](
            *out, logits, bias, routing.scale, GROUPS=routing.groups, SIZE=size, TOP_GROUPS=routing.top_groups,
            TOP_K=top_k, SIGMOID=routing.sigmoid, NORMALISED=routing.normalised,
            PADDED_GROUPS=power_of_two_from(routing.groups), PADDED_SIZE=power_of_two_from(size),
            PADDED_K=power_of_two_from(top_k), num_warps=1,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["first", "end"])
def sum_choices_kernel(out, parts, chosen, first, end, TOP_K: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for place in tl.static_range(TOP_K):
        expert = tl.load(chosen + token * TOP_K + place)
        written = columns < tl.where((expert >= first) & (expert < end), WIDTH, 0)
        total += tl.load(parts + (token * TOP_K + place) * WIDTH + columns, mask=written, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), mask=columns < WIDTH)


def mix_experts(x: Tensor, experts: Experts, choices: Choices) -> Tensor:
    (tokens, hidden), top_k, count = x.shape, choices.experts.shape[1], experts.down.shape[0]
    chosen, weights = choices.experts.contiguous(), choices.weights.contiguous()
    in_order, order = chosen.view(-1).sort()
    ids = torch.arange(experts.first, experts.first + count + 1, dtype=torch.int32, device=x.device)
    grouping = Grouping(order.int(), torch.searchsorted(in_order, ids, out_int32=True), tokens * top_k // count)
    before, after = (weights, None) if experts.weigh_input else (None, weights)
    gated = swiglu(matmul(x, experts.gate_up, grouping, top_k, before))
    parts = matmul(gated, experts.down, grouping, 1, after)
    out = x.new_empty(tokens, hidden)
    if tokens:
        sum_choices_kernel[(tokens, -(-hidden // _SUM_COLUMNS))](
            out, parts, chosen, experts.first, experts.first + count, TOP_K=top_k, WIDTH=hidden, COLUMNS=_SUM_COLUMNS
        )
    return out
