"""Which part of every KV block a rank holds. Off the device a block is always whole, so any layout can take it."""

from dataclasses import dataclass

from msgspec.structs import replace

from stoker_core.checkpoint.architecture import ModelConfig
from stoker_core.kv_format import CacheGroup, KvFormat
from stoker_core.parallel.blueprint import kv_heads_of
from stoker_core.parallel.layout import Place


@dataclass(frozen=True)
class KvPart:
    """A latent cache has no heads to divide, so a stage's ranks take its tokens in turn."""

    layers: tuple[range, ...]  # of each cache group, counted within it
    heads: range
    tokens: range  # of a block
    is_copy: bool  # of what the rank before it holds
    format: KvFormat  # of the part alone; its `block_size` counts slots, and its chunks are as many blocks long

    def with_whole(self, group: CacheGroup, block_size: int, *, held: bool) -> "KvPart":
        """With a further group, of which it has all or nothing, whatever its `heads` and `tokens`."""
        own = replace(group, layers=group.layers if held else 0, whole_tokens=block_size)
        kv_format = replace(self.format, layout=(*self.format.layout, own))
        return KvPart((*self.layers, range(own.layers)), self.heads, self.tokens, self.is_copy, kv_format)


def kv_part(config: ModelConfig, whole: KvFormat, place: Place) -> KvPart:
    tp, index = place.layout.tp, place.index
    groups = [config.cache_group_of(layer) for layer in range(place.layers.stop)]
    layers = tuple(
        range(groups[: place.layers.start].count(group), groups.count(group)) for group in range(len(whole.layout))
    )
    if config.latent:
        heads, tokens, is_copy = range(1), range(index, whole.block_size, tp), False
    else:
        heads, tokens = kv_heads_of(config, tp, index), range(whole.block_size)
        is_copy = index > 0 and heads == kv_heads_of(config, tp, index - 1)
    layout = tuple(
        replace(group, layers=len(own), kv_heads=len(heads)) for group, own in zip(whole.layout, layers, strict=True)
    )
    return KvPart(layers, heads, tokens, is_copy, replace(whole, block_size=len(tokens), layout=layout))
