"""A stretch of a fleet's history, in one file that opens offline."""

from contextlib import AbstractContextManager
from pathlib import Path

from stoker_fleet.view import FleetSource


def open_bundle(path: Path) -> AbstractContextManager[FleetSource]:
    """Raises `StokerError` if it is damaged, or is no bundle."""
    raise NotImplementedError
