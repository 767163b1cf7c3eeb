# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""One token from each row of logits, with no sort: the floors of top-k and top-p are found a bit at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker_kernels.gpu.tiles import power_of_two_from
from stoker_kernels.interface import Draws

_TILE_LOGITS = 8192


@triton.jit
def _load(logits, ids, WIDTH: tl.constexpr):
    own = tl.load(logits + ids, mask=ids < WIDTH, other=float("-inf")).to(tl.float32)
    return tl.where(own == own, own, float("-inf"))


@triton.jit
def _weigh_from(logits, floor, peak, temperature, COUNTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    sums = tl.zeros([TILE], tl.float32)
    for start in range(0, WIDTH, TILE):
        own = _load(logits, start + tl.arange(0, TILE), WIDTH)
        sums += tl.where(own >= floor, 1.0 if COUNTS else tl.exp((own - peak) * (1 / temperature)), 0.0)
    return tl.sum(sums)


@triton.jit
def _find_floor(logits, needed, peak, temperature, COUNTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """The highest that keeps the `needed` count or weight. Ranks are integers in the order of the floats."""
    BITS: tl.constexpr = 16 if logits.dtype.element_ty == tl.bfloat16 else 32
    rank, floor = tl.zeros([], tl.int64), tl.full([], float("-inf"), tl.float32)
    for place in range(BITS):
        trial_rank = rank | (tl.full([], 2**31, tl.int64) >> place)
        bits = tl.where(trial_rank >= 2**31, trial_rank - 2**31, -1 - trial_rank).to(tl.int32)
        trial = bits.to(tl.float32, bitcast=True)
        enough = _weigh_from(logits, trial, peak, temperature, COUNTS, WIDTH, TILE) >= needed
        rank, floor = tl.where(enough, trial_rank, rank), tl.where(enough, trial, floor)
    return floor


@triton.jit
def _scramble(bits):
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
    return bits ^ ((bits >> 15) & 0x1FFFF)


@triton.jit
def _gumbel_noise(ids, key):
    bits = _scramble(_scramble(ids ^ tl.load(key)) + tl.load(key + 1))
    return -tl.log(-tl.log(((bits & 0x7FFFFF).to(tl.float32) + 0.5) * (1.0 / 0x800000)))


@triton.jit
def _best(logits, key, floor, peak, temperature, NOISY: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """The highest merit, and the first token that has it."""
    best, chosen = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    for start in range(0, WIDTH, TILE):
        ids = start + tl.arange(0, TILE)
        merits = _load(logits, ids, WIDTH)
        if NOISY:
            merits = tl.where(merits >= floor, (merits - peak) / temperature + _gumbel_noise(ids, key), float("-inf"))
        chosen = tl.where(merits > best, ids, chosen)
        best = tl.where(merits > best, merits, best)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, chosen, WIDTH - 1))


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ps", "top_ks", "keys"])
def sample_kernel(out, logits, temperatures, top_ps, top_ks, keys, stride, WIDTH: tl.constexpr, TILE: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    temperature, top_p, top_k = tl.load(temperatures + row), tl.load(top_ps + row), tl.load(top_ks + row)
    floor = tl.full([], float("-inf"), tl.float32)
    peak, chosen = _best(logits, keys, floor, floor, temperature, False, WIDTH, TILE)
    if temperature > 0:
        if (top_k > 0) & (top_k < WIDTH):
            floor = _find_floor(logits, top_k, peak, temperature, True, WIDTH, TILE)
        if top_p < 1:
            needed = top_p * _weigh_from(logits, floor, peak, temperature, False, WIDTH, TILE)
            # The top token weighs 1, and always stays.
            floor = tl.maximum(
                floor, _find_floor(logits, tl.maximum(needed, 0.5), peak, temperature, False, WIDTH, TILE)
            )
        _, chosen = _best(logits, keys + 2 * row, floor, peak, temperature, True, WIDTH, TILE)
    tl.store(out + row, chosen.to(tl.int64))


def sample(logits: Tensor, draws: Draws) -> Tensor:
    rows, width = logits.shape
    out = logits.new_empty(rows, dtype=torch.int64)
    if rows:
        tile = min(_TILE_LOGITS, power_of_two_from(width))
        stride = logits.stride(0) if rows > 1 else width  # a lone row's is arbitrary, and would cause a compilation
        sample_kernel[(rows,)](out, logits, *draws, stride, WIDTH=width, TILE=tile, num_warps=16)
    return out
