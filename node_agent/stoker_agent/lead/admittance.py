"""Keeps a fleet that was given a `store` from leading out of an empty one, while its data is still in SQLite."""

from pathlib import Path

from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import StoreError
from stoker_agent.database.loading import check_vacant
from stoker_fleet.config import FleetConfig


class Admittance:
    def __init__(self, fleet: FleetConfig, node_id: str, directory: Path) -> None:
        """The files are looked at once, since nothing writes to them while this agent holds the node's lock."""
        self._id, self._first_lead, self._directory = node_id, fleet.lead, directory
        try:
            check_vacant(FileStore(directory, simulated=fleet.simulation is not None))
            self._has_data = False
        except StoreError:  # a damaged file may hold some too
            self._has_data = True

    def check(self, epoch: int, was_filled: bool) -> None:
        """Raises `StoreError` if this node may not stand. `was_filled` is by a migration or a restore."""
        if self._has_data and not was_filled:
            raise StoreError(
                f"the store lacks the keys, usage, operations or queue in {self._id}'s SQLite files. End its agent "
                f"with SIGTERM, and run `stoker store migrate --node {self._id}` there. To do without them, move "
                f"the lead's files out of {self._directory} instead"
            )
        if epoch == 0 and self._id != self._first_lead:  # no other node can tell whether there is data to bring
            raise StoreError(
                f"the store is new, and waits for {self._first_lead} to lead first, "
                "or to bring its SQLite data with `stoker store migrate`"
            )
