"""Sees to it that the model store holds every version that this node runs, or might go back to."""

from collections.abc import Collection
from contextlib import suppress

from stoker_agent.host.machine import ModelStore
from stoker_agent.store import GuestVersions, NodeStore
from stoker_agent.workers import drafts, first_copy
from stoker_agent.workers.record import WorkerRecord
from stoker_core.errors import StokerError
from stoker_core.report import Progress
from stoker_fleet.stored import Version

_KEY_PREFIX = "keep-"


class Keeper:
    def __init__(
        self,
        node_id: str,
        store: NodeStore,
        models: ModelStore,
        external: Collection[str] = (),
        guest_ids: Collection[str] = (),
    ) -> None:
        """The files of the `external` models are their servers' business."""
        self._external = external
        self._node_id = node_id
        self._store = store
        self._models = models
        self._claimed: set[str] | None = None
        self._given_up: set[str] = set()
        for worker_id in store.guests.keys() - set(guest_ids):
            store.guests.forget(worker_id)
        self._for_guests = dict(store.guests)

    def keep_for_guest(self, worker_id: str, version: Version) -> None:
        known = self._for_guests.get(worker_id, GuestVersions(version, version))
        kept = GuestVersions(version, known.before if known.latest.id == version.id else known.latest)
        self._for_guests[worker_id] = kept
        if self._store.guests.get(worker_id) != kept:
            with suppress(StokerError):  # a full disk must not keep a rank from being started
                self._store.guests.save(worker_id, kept)

    def awaited_for_guest(self, worker_id: str, version: Version) -> Progress | None:
        """None once the store has it, or will not get it from a peer."""
        if not self._models.status().has_peers:
            return None
        self.keep_for_guest(worker_id, version)
        self.claim()
        self._copy(version)
        pulls = (pull for pull in self._models.status().pulls if pull.key == _KEY_PREFIX + version.id)
        return next((pull.progress for pull in pulls if not (pull.version or pull.error)), None)

    def claim(self) -> None:
        records = self._records()
        postings = [record.current for record in records]
        postings += [record.succession.posting for record in records if record.succession]
        versions = [posting.version for posting in postings]
        for release in self._store.releases.values():  # with no worker here too: its last may just have left
            if release.model not in self._external:
                versions += [release.current, release.previous, release.candidate]
        versions += [version for kept in self._for_guests.values() for version in (kept.latest, kept.before)]
        versions += self._store.draft_copies.values()
        needed = {version.id for version in versions if version}
        if needed != self._claimed:
            self._models.keep(needed)
            self._claimed = needed
            self._given_up &= needed

    def tend(self) -> None:
        """A worker that first read its source itself did not wait for a copy. The copy follows."""
        self.claim()
        all_claimed = all(record.current.version for record in self._records())
        for pull in self._models.status().pulls:
            if pull.key.startswith(first_copy.KEY_PREFIX) and (pull.error or (pull.version and all_claimed)):
                self._models.stop_pull(pull.key)
                if pull.error:
                    self._store.journal(self._node_id, f"cannot fetch {pull.source}, so workers try it: {pull.error}")
            if pull.key.startswith(drafts.KEY_PREFIX) and pull.source in self._store.draft_copies:
                self._models.stop_pull(pull.key)
            if pull.key.startswith(_KEY_PREFIX) and (pull.version or pull.error):
                self._models.stop_pull(pull.key)
                if pull.error:
                    self._give_up(pull.key.removeprefix(_KEY_PREFIX), pull.error)
        for record in self._records():
            if record.current.version:
                self._copy(record.current.version)
        for kept in self._for_guests.values():
            self._copy(kept.latest)

    def _records(self) -> list[WorkerRecord]:
        serving = (record for record in self._store.workers.values() if not record.retired)
        return [record for record in serving if record.current.model not in self._external]

    def _copy(self, version: Version) -> None:
        if version.id not in self._given_up and self._models.folder(version.id) is None:
            try:
                self._models.start_pull(_KEY_PREFIX + version.id, version.source, version.id)
            except StokerError as error:
                self._give_up(version.id, str(error))

    def _give_up(self, version_id: str, cause: str) -> None:
        self._given_up.add(version_id)
        self._store.journal(self._node_id, f"keeps no copy of version {version_id}, so a rollback may fail: {cause}")
