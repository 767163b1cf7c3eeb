"""What a worker's KV blocks mean, and whether another worker can use them."""

from bisect import bisect_right
from collections.abc import Sequence, Sized
from math import prod

from msgspec import Struct

FLOAT_DTYPES = ("float32", "float16", "bfloat16")  # that can be computed in
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8": 1, "int32": 4}
_CHUNKED_POOL_SHARE = 0.1  # of the blocks; the rest of a long sequence's chunks are finished, and take none


class CacheGroup(Struct, frozen=True, omit_defaults=True):
    """Layers that cache alike. Each group has its own pool and block table."""

    name: str  # of its kind; blocks' names depend on it, and not on the fields that have a default
    layers: int
    kv_heads: int
    head_dim: int
    chunk_tokens: int = 0  # unless 0, a token sees only its own chunk, so finished chunks are not kept
    latent: bool = False  # one vector stands for both key and value
    shifted: bool = False  # a position's entry depends on the token after it too
    whole_tokens: int = 0  # unless 0: in a rank's part of a block, this group is undivided, and has so many

    def block_shape(self, block_tokens: int) -> tuple[int, ...]:
        """A block's axes, on the device and off it. The second holds keys, then values."""
        return (self.layers, 1 if self.latent else 2, self.kv_heads, self.whole_tokens or block_tokens, self.head_dim)


class KvFormat(Struct, frozen=True):
    weights: str  # a hash of their content
    dtype: str
    block_size: int  # in tokens
    layout: tuple[CacheGroup, ...]  # the first is never chunked, and the chunks of the others are equally long

    @property
    def block_bytes(self) -> int:
        """The bytes of `block_size` tokens over all groups."""
        return sum(self.group_bytes)

    @property
    def group_bytes(self) -> list[int]:
        """Of one block of each group."""
        return [prod(group.block_shape(self.block_size)) * DTYPE_BYTES[self.dtype] for group in self.layout]

    @property
    def lasting_bytes(self) -> int:
        """Of a block in a finished chunk."""
        return sum(size for size, group in zip(self.group_bytes, self.layout, strict=True) if not group.chunk_tokens)

    @property
    def chunk_tokens(self) -> int:
        return max(group.chunk_tokens for group in self.layout)

    @property
    def lookahead_tokens(self) -> int:
        """After a block, that its content depends on, and so its name."""
        return int(any(group.shifted for group in self.layout))

    def pool_blocks(self, block_count: int) -> list[int]:
        """The size of each group's pool, in a cache that can hold one sequence of `block_count` blocks."""
        chunked = min(block_count, max(2 * self.blocks_for(self.chunk_tokens), int(block_count * _CHUNKED_POOL_SHARE)))
        return [chunked if group.chunk_tokens else block_count for group in self.layout]

    def pool_bytes(self, block_count: int) -> int:
        return sum(count * size for count, size in zip(self.pool_blocks(block_count), self.group_bytes, strict=True))

    def blocks_within(self, size_bytes: int) -> int:
        """The reverse of `pool_bytes`, rounding down."""
        return bisect_right(range(1, size_bytes // self.lasting_bytes + 1), size_bytes, key=self.pool_bytes)

    def bytes_of(self, blocks: Sequence[Sized]) -> int:
        """`blocks` has some of each group."""
        return sum(len(ids) * size for ids, size in zip(blocks, self.group_bytes, strict=True))

    def blocks_for(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def mismatch(self, other: "KvFormat") -> str | None:
        """Name the first field that keeps KV from moving between the two, with both values."""
        for field in self.__struct_fields__:
            mine, theirs = getattr(self, field), getattr(other, field)
            if mine != theirs:
                return f"{field} differs ({mine} and {theirs})"
        return None
