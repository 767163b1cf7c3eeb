"""Tells which fleet file an agent runs, without sending the file."""

import hashlib

from msgspec import Struct


class FileStamp(Struct, frozen=True):
    digest: str
    saved_at: float  # Unix time on its host


def digest_of_file(text: str) -> str:
    """Of the text, as `stoker apply` compares it: once loaded, a file's paths differ from host to host."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]
