"""The store's record of its versions and of who needs them, and the rule for which may go."""

from msgspec import Struct

from stoker_fleet.inventory import PullRequest
from stoker_fleet.stored import Version

FORMAT = 1
MAX_SPARE_VERSIONS = 2  # pulled for a rollout that never used them


class Blob(Struct, frozen=True):
    sha256: str
    size_bytes: int


class Entry(Struct):
    version: Version
    files: dict[str, Blob]
    stored_at: float
    by_hand: bool = False
    was_claimed: bool = False

    @property
    def size_bytes(self) -> int:
        return sum(blob.size_bytes for blob in self.files.values())


class Holder(Struct):
    """One node."""

    claims: list[str] = []
    pulled: dict[str, str] = {}  # versions by the key of a pull that is still listed: a claim may be about to follow
    requests: dict[str, PullRequest] = {}  # pulls by hand that have not ended, by key

    def needs(self, version_id: str) -> bool:
        return version_id in self.claims or version_id in self.pulled.values()


class Catalog(Struct):
    format: int
    store_id: str
    versions: dict[str, Entry] = {}  # in the order of their last pull
    holders: dict[str, Holder] = {}
    repairs: int = 0  # counts blobs that came or went with no other change, so that other agents look again

    def holder(self, node_id: str) -> Holder:
        return self.holders.setdefault(node_id, Holder())

    def needed_by(self, version_id: str) -> list[str]:
        return sorted(node_id for node_id, holder in self.holders.items() if holder.needs(version_id))

    def note_pull(self, entry: Entry, node_id: str, key: str, by_hand: bool) -> None:
        self.versions.pop(entry.version.id, None)
        self.versions[entry.version.id] = entry
        entry.was_claimed = False
        entry.by_hand |= by_hand
        if not by_hand:
            self.holder(node_id).pulled[key] = entry.version.id

    def collect(self) -> None:
        """Drop what nobody has a reason to keep."""
        claimed = {version_id for holder in self.holders.values() for version_id in holder.claims}
        spares = []
        for version_id, entry in list(self.versions.items()):
            entry.was_claimed |= version_id in claimed
            if entry.by_hand or self.needed_by(version_id):
                continue
            if entry.was_claimed:
                del self.versions[version_id]
            else:
                spares.append(version_id)
        for version_id in spares[:-MAX_SPARE_VERSIONS]:
            del self.versions[version_id]
