"""Names for blocks that mean the same on every host and in every tier."""

import hashlib
from array import array
from collections.abc import Sequence

import msgspec

from stoker_core.kv_format import KvFormat

_NAME_BYTES = 16


def root_name(kv_format: KvFormat, salt: str, tenant: str) -> bytes:
    """What every chain of one tenant and cache group starts from."""
    identity = msgspec.json.encode([kv_format.weights, kv_format.dtype, kv_format.block_size, salt, tenant])
    return hashlib.sha256(identity).digest()[:_NAME_BYTES]


def chain_name(parent: bytes, token_ids: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + array("I", token_ids).tobytes()).digest()[:_NAME_BYTES]


def fingerprint(kv_format: KvFormat, tenant: str, token_ids: Sequence[int]) -> bytes:
    """Both ends of a transfer compute this on their own, so KV that means something else is never taken."""
    return chain_name(root_name(kv_format, repr(kv_format.layout), tenant), token_ids)
