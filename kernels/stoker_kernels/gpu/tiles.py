# mypy: disable-error-code="untyped-decorator, no-untyped-def, no-untyped-call"
"""Numbers the tiles of runs of rows, such as sequences or experts, with no prefix sum and no host sync.

Each run gets one spare tile for its remainder, so a grid of `rows * GROUP // TILE + runs` covers them all.
"""

import triton
import triton.language as tl

MIN_DOT_SIDE = 16
BUSY_PROGRAMS = 264  # two for each of an H100's processors


@triton.jit
def first_tile(starts, run, GROUP: tl.constexpr, TILE: tl.constexpr):
    return tl.load(starts + run) * GROUP // TILE + run


@triton.jit
def run_of(tile, starts, runs, GROUP: tl.constexpr, TILE: tl.constexpr):
    low = tile * 0
    high = runs
    while high - low > 1:
        middle = (low + high) // 2
        reached = first_tile(starts, middle, GROUP, TILE) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit
def table_of(sequence, block_tables, table_rows, table_stride):
    if table_rows is not None:
        sequence = tl.load(table_rows + sequence)
    return block_tables + sequence.to(tl.int64) * table_stride


def power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


def padded(size: int) -> int:
    """As a side of a product."""
    return max(MIN_DOT_SIDE, power_of_two_from(size))
