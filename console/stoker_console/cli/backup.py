"""`stoker backup` and `stoker restore`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict

from stoker_agent.database.backup_file import Label, read_backup, write_backup
from stoker_agent.database.choice import postgres_of
from stoker_agent.database.contents import snapshot, tally
from stoker_agent.database.files import FileStore
from stoker_agent.database.interface import StoreError
from stoker_agent.database.loading import OccupiedError, check_vacant, load_files, load_postgres
from stoker_agent.placement import node_directory, state_root
from stoker_agent.store import open_store
from stoker_console.cli.common import (
    FleetOption,
    fleet_of,
    unknown_name,
)
from stoker_console.cli.manner import Manner, with_manner
from stoker_core.errors import StokerError
from stoker_fleet.config import FleetConfig
from stoker_fleet.history.times import iso_time

if TYPE_CHECKING:
    from stoker_agent.database.postgres import PostgresStore

FileArgument = Annotated[Path, typer.Argument(metavar="FILE", show_default=False)]
NodeOption = Annotated[
    str | None, typer.Option("--node", metavar="ID", help="Whose SQLite files, on this host. Default: the lead's.")
]


@with_manner(always_waits=True)
def backup(
    context: typer.Context,
    file: FileArgument,
    node: NodeOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Save the fleet's operations, keys, usage and queue, while it runs."""
    config = fleet_of(context, fleet)
    store = _store_of(config, node)
    if isinstance(store, FileStore):
        require_state(store)
    if file.exists():
        if not file.is_file():
            raise StokerError(f"{file} is not an ordinary file")
        manner.say(f"{file} exists, and would be replaced.")
        manner.goes_ahead()
    label = Label(config.name, time.time(), config.simulation is not None)
    with snapshot(store) as rows:
        counts = tally(rows) if manner.dry_run else write_backup(file, label, rows)
    done = f"Saved to {file}. It holds queued prompts and their answers, so only you can read it."
    manner.say(f"Fleet {config.name} has {counts}.")
    manner.conclude({**asdict(counts), "file": str(file)}, done)


@with_manner(always_waits=True)
def restore(
    context: typer.Context,
    file: FileArgument,
    replace: Annotated[bool, typer.Option("--replace", help="Even in the place of other data.")] = False,
    node: NodeOption = None,
    fleet: FleetOption = None,
    *,
    manner: Manner,
) -> None:
    """Put a backup into the fleet's store. Stop the lead's agent first, or with PostgreSQL every agent."""
    config = fleet_of(context, fleet)
    store = _store_of(config, node)
    with read_backup(file) as (label, rows):
        counts = tally(rows)
    if label.simulated != (config.simulation is not None):
        raise StokerError("a simulated fleet's state and a real one's cannot take each other's place")
    if not replace:
        try:
            check_vacant(store)
        except StoreError as error:
            is_replaceable = isinstance(error, OccupiedError) or isinstance(store, FileStore)
            raise StokerError(f"{error}; --replace goes ahead anyway" if is_replaceable else str(error)) from error
    place = store.directory if isinstance(store, FileStore) else config.store
    lines = [
        f"Restore fleet {label.fleet} as of {iso_time(label.taken_at)} into {place}",
        f"  {counts}",
        "  Warning: keys revoked since then are in force again, and later keys, usage and batches are gone",
    ]
    manner.say(*lines)
    aside = None
    if manner.goes_ahead():
        with read_backup(file) as (_, rows):
            if isinstance(store, FileStore):
                with open_store(store.directory):
                    aside = load_files(store, rows)
            else:
                load_postgres(store, rows, replace=replace)
    done = "Restored." + (f" The files that were there are in {aside}." if aside else "")
    manner.conclude({**asdict(counts), "file": str(file), "replaced_files": aside and str(aside)}, done)


def files_of(config: FleetConfig, node: str | None) -> FileStore:
    if node is not None and node not in (ids := [each.id for each in config.nodes]):
        raise unknown_name("node", node, ids)
    return FileStore(node_directory(state_root(config), node or config.lead), simulated=config.simulation is not None)


def require_state(store: FileStore) -> None:
    if not any(path.exists() for path in (store.keys_path, *store.paths.values())):
        raise StokerError(f"{store.directory} has no lead's state; run this on the lead's host, as its agent's user")


def _store_of(config: FleetConfig, node: str | None) -> "FileStore | PostgresStore":
    """A node that is named has its files meant, also in a fleet that has moved to PostgreSQL."""
    return postgres_of(config) if config.store and node is None else files_of(config, node)
