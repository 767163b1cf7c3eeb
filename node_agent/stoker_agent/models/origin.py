"""What a pull needs of a source, be it a folder or a hub."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import msgspec

from stoker_agent.models.catalog import Blob
from stoker_agent.models.staging import Staging
from stoker_core.checkpoint.config import decode_config
from stoker_core.checkpoint.identity import identity_of
from stoker_core.checkpoint.source import decode_text_files, version_of
from stoker_core.errors import StokerError
from stoker_core.report import OnProgress, Progress
from stoker_fleet.stored import SourceFacts


@dataclass(frozen=True)
class Outline:
    """All of a source but the bytes of its weights."""

    facts: SourceFacts
    small_files: Mapping[str, bytes]
    checksums: Mapping[str, str | None]  # each shard's SHA-256, where that is known without reading it
    sizes: Mapping[str, int] = field(default_factory=dict)  # of the shards

    def version_id(self, checksums: Mapping[str, str | None]) -> str | None:
        known = [checksum for _, checksum in sorted(checksums.items()) if checksum]
        if len(known) < len(checksums):
            return None
        return version_of(identity_of(self.small_files["config.json"], known), decode_text_files(self.small_files))


class Origin(Protocol):
    @property
    def outline(self) -> Outline: ...

    async def fetch(self, staging: Staging, on_progress: OnProgress) -> dict[str, Blob]:
        """Bring every shard into `staging`."""


def checked_family(small_files: Mapping[str, bytes], place: Path) -> str:
    """Refuses what could not be served."""
    for name in ("config.json", "tiktoken.model" if "tiktoken.model" in small_files else "tokenizer.json"):
        if name not in small_files:
            raise StokerError(f"{place / name} is missing")
    try:
        msgspec.json.decode(
            small_files.get("tokenizer.json", b"{}").removeprefix(b"\xef\xbb\xbf"), type=dict[str, msgspec.Raw]
        )
    except ValueError as error:
        raise StokerError(f"{place / 'tokenizer.json'} is corrupt: {error}") from error
    return decode_config(small_files["config.json"], place / "config.json").family


class Tally:
    """Sums the progress of several files. Each may be advanced from a thread of its own."""

    def __init__(self, phase: str, sizes: Mapping[str, int], on_progress: OnProgress) -> None:
        self._phase, self._on_progress = phase, on_progress
        self._total_bytes = sum(sizes.values())
        self._done_bytes = dict.fromkeys(sizes, 0)

    def reach(self, name: str, done_bytes: int) -> None:
        self._done_bytes[name] = done_bytes
        self._on_progress(Progress(self._phase, sum(self._done_bytes.values()), self._total_bytes))
