"""Names for blocks that mean the same on every host and in every tier."""

import hashlib
from array import array
from collections.abc import Sequence

import msgspec

from stoker_core.images import Image
from stoker_core.kv_format import KvFormat

_NAME_BYTES = 16


def root_name(kv_format: KvFormat, tenant: str) -> bytes:
    """What every chain of one tenant starts from. Stored blocks are found by it, so it must never change."""
    layout = [[group.name, group.layers, group.kv_heads, group.head_dim] for group in kv_format.layout]
    identity = msgspec.json.encode([kv_format.weights, kv_format.dtype, kv_format.block_size, layout, tenant])
    return hashlib.sha256(identity).digest()[:_NAME_BYTES]


def chain_name(parent: bytes, token_ids: Sequence[int], image_digests: bytes = b"") -> bytes:
    return hashlib.sha256(parent + array("I", token_ids).tobytes() + image_digests).digest()[:_NAME_BYTES]


def extend_chain(
    chain: list[bytes],
    root: bytes,
    token_ids: Sequence[int],
    count: int,
    block_size: int,
    images: Sequence[Image] = (),
    lookahead_tokens: int = 0,
) -> None:
    """Make `chain` name at least the first `count` blocks. An image enters it with its first token."""
    name = chain[-1] if chain else root
    for start in range(len(chain) * block_size, count * block_size, block_size):
        end = start + block_size
        digests = _digests(images, start, end) if images else b""
        chain.append(name := chain_name(name, token_ids[start : end + lookahead_tokens], digests))


def fingerprint(kv_format: KvFormat, tenant: str, token_ids: Sequence[int], images: Sequence[Image] = ()) -> bytes:
    """Both ends of a transfer compute this on their own, so KV that means something else is never taken."""
    return chain_name(root_name(kv_format, tenant), token_ids, _digests(images, 0, len(token_ids)))


def _digests(images: Sequence[Image], start: int, end: int) -> bytes:
    return b"".join(image.digest for image in images if start <= image.start < end)
