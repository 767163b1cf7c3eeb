"""Gives a fleet the store that its file names."""

from pathlib import Path
from typing import TYPE_CHECKING

from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import Store, StoreError
from stoker_fleet.config import FleetConfig

if TYPE_CHECKING:
    from stoker_agent.database.postgres import PostgresStore

_NO_EPOCH = -1  # which no lease has


def store_for(fleet: FleetConfig, directory: Path, epoch: int | None = None) -> Store:
    """It opens nothing yet. PostgreSQL serves it only while the lease has that epoch."""
    if fleet.store is None:
        return FileStore(directory, simulated=fleet.simulation is not None)
    return postgres_of(fleet, _NO_EPOCH if epoch is None else epoch)


def postgres_of(fleet: FleetConfig, epoch: int | None = None) -> "PostgresStore":
    """With no epoch it is not fenced, which is for the election and for copying."""
    try:
        from stoker_agent.database.postgres import PostgresStore
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise StoreError(f"`store` needs psycopg: install Stoker with its extra `postgres` ({cause})") from error
    assert fleet.store
    return PostgresStore(fleet.store, fleet.store_password_file, epoch, simulated=fleet.simulation is not None)
