"""What the store holds, kept in memory so that asking costs one `stat`."""

import logging
import time
from typing import Self

from stoker_agent.models.shelf import Shelf
from stoker_agent.models.staging import free_bytes
from stoker_core.errors import StokerError
from stoker_fleet.inventory import Holding
from stoker_fleet.stored import StoredVersion

log = logging.getLogger(__name__)

_MAX_AGE_S = 5.0  # free space changes with no change to the catalog, and so may files


class Survey:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._stamp = shelf.stamp()
        self.catalog = shelf.read()
        self._look_at_files()

    def current(self) -> Self:
        return self.renewed() if time.monotonic() > self._expiry_s or self._shelf.stamp() != self._stamp else self

    def expire(self) -> None:
        self._expiry_s = float("-inf")

    def renewed(self) -> Self:
        stamp = self._shelf.stamp()
        try:
            self.catalog = self._shelf.read()
        except StokerError as error:  # the versions that were known can still be served
            if stamp != self._stamp:
                log.warning("%s", error)
        self._stamp = stamp
        self._look_at_files()
        return self

    def _look_at_files(self) -> None:
        self._expiry_s = time.monotonic() + _MAX_AGE_S
        self.holdings = [
            Holding(
                entry.version,
                entry.size_bytes,
                entry.stored_at,
                self.catalog.needed_by(version_id),
                entry.by_hand,
                self._shelf.damaged_files(entry),
            )
            for version_id, entry in self.catalog.versions.items()
        ]
        claimed = {version_id for holder in self.catalog.holders.values() for version_id in holder.claims}
        whole = [each for each in self.holdings if not each.damaged_files]
        self.whole_versions = [
            StoredVersion(each.version, each.size_bytes, each.stored_at, each.version.id in claimed) for each in whole
        ]
        self.folders = {each.version.id: str(self._shelf.folder(each.version.id)) for each in whole}
        self.free_bytes: int | None
        try:
            self.free_bytes = free_bytes(self._shelf.root)
        except OSError:
            self.free_bytes = None
