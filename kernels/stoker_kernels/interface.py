"""The operations that model code calls. Only implementations of this interface differ by device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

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
    max_query_length: int  # or more
    max_context_length: int  # or more
    table_rows: Tensor | None = None  # [sequences]: each one's row of `block_tables`, if not its own number


@dataclass(frozen=True)
class LayerCache:
    """One layer's paged keys and values, each [blocks, kv_heads, block_size, head_dim].

    The pool keeps all layers of a block together, so the first axis has a large stride and offsets can pass 2^31.
    The other three axes are contiguous. Slots that no token was written to hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Packed:
    """Quantised [out, in] weights, or [experts, out, in], as their checkpoint stores them.

    `data` is float8_e4m3fn; or int32 with eight columns to a word, lowest nibble first, each 8 above its value.
    One scale covers `scale_rows` by `scale_columns` weights. The latter is a power of two, and at least 8.
    """

    data: Tensor
    scales: Tensor
    scale_rows: int
    scale_columns: int

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.data.shape
        return (*leading, columns if self.data.is_floating_point() else 8 * columns)

    def __getitem__(self, expert: int) -> "Packed":
        return Packed(self.data[expert], self.scales[expert], self.scale_rows, self.scale_columns)


Matrix = Tensor | Packed


@dataclass(frozen=True)
class Routing:
    """How a token's experts are chosen. A bias and groups steer only the choice, never the weights."""

    top_k: int
    sigmoid: bool  # else a softmax over all experts
    normalised: bool  # the chosen weights sum to 1
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1  # only experts of so many groups can be chosen; a group scores as its best two together


class Choices(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k], best first
    weights: Tensor  # float32


@dataclass(frozen=True)
class Experts:
    """The experts numbered from `first` on. Those of other ranks add nothing here."""

    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    first: int = 0
    weigh_input: bool = False  # else the output


class Partial(NamedTuple):
    """Attention over some of a context. A row that saw no key has zeros, and -inf."""

    mixed: Tensor  # [..., tokens, heads, width]
    log_totals: Tensor  # float32 [..., tokens, heads]: the log of the softmax's denominator


class Draws(NamedTuple):
    """How each row's token is drawn."""

    temperatures: Tensor  # float32; 0 takes the top token
    top_ps: Tensor  # float32
    top_ks: Tensor  # int32; 0 keeps every token
    keys: Tensor  # int32 [rows, 2]: all the randomness of a draw


class Kernels(Protocol):
    """Weights and the cache may have another dtype than the activations; results take the activations' dtype.

    An 8-bit cache has no scales, and saturates at 448.
    Activations are contiguous in their last axis only, since they are often slices of a fused projection.
    """

    @property
    def name(self) -> str:
        """What operators are shown, such as `triton` or `cpu-avx2`."""

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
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
        `slots` is int64 [tokens]: block * block_size + offset. A negative one is padding, and is not written.
        """

    def paged_attention(self, query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float) -> Tensor:
        """Causal grouped-query attention of [tokens, heads, head_dim] over the cache, as a contiguous tensor."""

    def rope_and_cache_latent(
        self, query: Tensor, latent: Tensor, key: Tensor, cos_sin: Tensor, slots: Tensor, cache: Tensor, adjacent: bool
    ) -> Tensor:
        """Rotate `query` [tokens, heads, rope] and `key` [tokens, rope]; cache each `latent` with its key after it.

        `cache` is [blocks, block_slots, latent + rope]. A token whose slot is negative belongs to another rank.
        With `adjacent`, dimension 2i is paired with 2i + 1. The results have each pair half a head apart either way.
        """

    def latent_attention(
        self, query: Tensor, cache: Tensor, batch: AttentionBatch, visible: Tensor, latent_size: int, scale: float
    ) -> Partial:
        """MLA's decode form: each head of [tokens, heads, latent + rope] reads the latents as keys and as values.

        `visible` is int32 [tokens]: how many of its sequence's slots each row sees. It never falls within a sequence,
        and ends at the sequence's context length.
        """

    def expanded_attention(self, query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float) -> Partial:
        """MLA's prefill form, for one sequence: `keys` and `values` are [span, heads, width], each of its own width."""

    def route(self, x: Tensor, router: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
        """`router` is [experts, hidden], and `bias` float32. Scores are float32 throughout."""

    def mix_experts(self, x: Tensor, experts: Experts, choices: Choices) -> Tensor:
        """For each token, the weighted sum of its chosen experts' gated MLPs."""

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """An int64 token for each row: top-k, then top-p among what is left, both keeping ties; then Gumbel-max.

        The noise is a hash of the key and the token's id, so no generator has to follow a request around. Unlike a walk
        along the CDF, it lets rounding in another batch or worker matter only at near-ties.
        """


Replay = Sequence[Callable[[], object]]  # to be called in order


class Graphs(Protocol):
    """Repeats a step without its Python, on whatever the same buffers hold by then."""

    def bucket(self, rows: int) -> int:
        """The rows that a batch is padded to, so that few graphs serve every size."""

    def capture(self, step: Callable[[], None], largest_bytes: int = 0) -> Replay | None:
        """Runs `step`, which must leave its results in tensors that it did not make. None if it cannot be repeated.

        `largest_bytes` is the largest temporary that any later step will have.
        """
