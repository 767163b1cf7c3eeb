"""What a node's model store holds, and what it is fetching."""

from msgspec import Struct

from stoker_core.external import external_version
from stoker_core.report import Progress


class Version(Struct, frozen=True):
    """One state of a model's files."""

    id: str  # a hash of their content
    source: str  # where they came from; it may hold other files by now
    weight_bytes: int = 0

    @property
    def is_external(self) -> bool:
        """Another engine reads it, and no store holds it."""
        return self.id == external_version(self.source)


class StoredVersion(Struct, frozen=True):
    version: Version
    size_bytes: int
    stored_at: float  # Unix time
    needed: bool = False  # a worker of this host runs it, or a rollback would


class Pull(Struct, frozen=True):
    """Running until it has a `version` or an `error`."""

    key: str
    source: str
    progress: Progress
    version: Version | None = None
    error: str | None = None
    senders: tuple[str, ...] = ()  # the nodes that files have come from


class StoreStatus(Struct, frozen=True):
    versions: list[StoredVersion] = []
    pulls: list[Pull] = []
    free_bytes: int | None = None
    has_peers: bool = False  # stores of other hosts, from which it may fetch


class SourceFacts(Struct, frozen=True):
    """What can be known of a source without fetching its weights."""

    source: str  # a hub id is pinned to a commit here, so that every node fetches the same files
    family: str
    weight_bytes: int
