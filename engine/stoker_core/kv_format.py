"""What a worker's KV blocks mean, and whether another worker can use them."""

from math import prod

from msgspec import Struct

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


class CacheGroup(Struct, frozen=True):
    """Layers that cache alike. Each group has its own pool, block table and hash salt."""

    name: str
    layers: int
    kv_heads: int
    head_dim: int

    def block_shape(self, block_tokens: int) -> tuple[int, ...]:
        """A block's axes, on the device and off it. The second holds keys, then values."""
        return (self.layers, 2, self.kv_heads, block_tokens, self.head_dim)


class KvFormat(Struct, frozen=True):
    weights: str  # a hash of their content
    dtype: str
    block_size: int  # in tokens
    layout: tuple[CacheGroup, ...]

    @property
    def block_bytes(self) -> int:
        """The bytes of `block_size` tokens over all groups."""
        return sum(prod(group.block_shape(self.block_size)) for group in self.layout) * DTYPE_BYTES[self.dtype]

    def blocks_for(self, token_count: int) -> int:
        return -(-token_count // self.block_size)

    def mismatch(self, other: "KvFormat") -> str | None:
        """Name the first field that keeps KV from moving between the two, with both values."""
        for field in self.__struct_fields__:
            mine, theirs = getattr(self, field), getattr(other, field)
            if mine != theirs:
                return f"{field} differs ({mine} and {theirs})"
        return None
