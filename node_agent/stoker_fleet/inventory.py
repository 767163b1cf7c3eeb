"""What `stoker models` asks of a node's model store, and what it answers."""

from typing import Annotated

from msgspec import Meta, Struct

from stoker_core.report import Progress
from stoker_fleet.stored import Pull, Version

_Source = Annotated[str, Meta(min_length=1, max_length=4096)]
_Name = Annotated[str, Meta(min_length=1, max_length=200)]


class Holding(Struct, frozen=True):
    version: Version
    size_bytes: int
    stored_at: float  # Unix time
    needed_by: list[str]  # nodes that run it, would roll back to it, or have just pulled it
    by_hand: bool  # so it stays until it is removed
    damaged_files: list[str]


class Verification(Struct, frozen=True):
    key: str
    progress: Progress
    damaged_files: dict[str, list[str]] | None = None  # once it is done: by version, and empty for a whole one
    error: str | None = None


class Inventory(Struct, frozen=True):
    store_id: str  # the same for nodes that share a store
    path: str
    free_bytes: int | None
    versions: list[Holding]
    pulls: list[Pull]
    verification: Verification | None  # the latest


class PullRequest(Struct, frozen=True):
    source: _Source
    actor: _Name


class VerifyRequest(Struct, frozen=True):
    version_id: _Name | None  # None for all
    actor: _Name


class RemoveRequest(Struct, frozen=True):
    version_id: _Name
    actor: _Name
    fleet_nodes: list[_Name]  # a claim of any other node is a leftover


class CancelRequest(Struct, frozen=True):
    key: _Name
    actor: _Name


BY_HAND_PREFIX = "by-hand-"  # of a pull's key
