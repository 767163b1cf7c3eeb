"""The operations that model code calls. Only implementations of this interface differ by device."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class AttentionBatch:
    """Where each sequence of a flat token batch sits. Tensors are int32, on the model's device.

    Sequence `s` owns rows `query_starts[s] : query_starts[s + 1]`. They are the *last* tokens of its context:

        position  0 ......................... context_lengths[s]
                  |-- already in the cache --|-- this step's rows --|

    A sequence with no rows is padding, and is skipped.
    """

    query_starts: Tensor  # [sequences + 1]
    context_lengths: Tensor  # [sequences]
    block_tables: Tensor  # [sequences, blocks]; entries past the context are arbitrary, rows may be strided
    max_query_length: int
    max_context_length: int


@dataclass(frozen=True)
class LayerCache:
    """One layer's paged keys and values, each [blocks, kv_heads, block_size, head_dim].

    The pool keeps all layers of a block together, so the first axis has a large stride and offsets can pass 2^31.
    The other three axes are contiguous. Slots that no token was written to hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor


class Kernels(Protocol):
    """Weights and the cache may have another dtype than the activations; results take the activations' dtype.

    Activations are contiguous in their last axis only, since they are often slices of a fused projection.
    """

    @property
    def name(self) -> str:
        """What operators are shown, such as `triton` or `cpu-avx2`."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[tokens, in] times [out, in] gives [tokens, out]."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalise the last axis of [tokens, width] or [tokens, heads, width] into a new tensor."""

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the normalised sum."""

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """silu(gate) * up, from [tokens, 2 * width] with the gate first."""

    def rope_and_cache(
        self, query: Tensor, key: Tensor, value: Tensor, cos_sin: Tensor, slots: Tensor, cache: LayerCache
    ) -> Tensor:
        """Rotate query and key, write key and value to the cache, and return the rotated query.

        `query`, `key` and `value` are [tokens, heads, head_dim]; dimension i is paired with i + head_dim / 2.
        `cos_sin` is float32 [tokens, head_dim]: each token's cosines, then its sines.
        `slots` is int64 [tokens]: block * block_size + offset.
        """

    def paged_attention(self, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
        """Causal grouped-query attention of [tokens, heads, head_dim] over the cache, as a contiguous tensor."""
