"""The disk tier of the KV cache. It needs no torch."""
