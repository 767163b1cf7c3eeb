import time
from types import SimpleNamespace

import pytest

from stoker_fleet.history import past
from support import recordings


@pytest.fixture(scope="session")
def recorded_night(tmp_path_factory):
    return recordings.night(tmp_path_factory.mktemp("night"))


@pytest.fixture
def night(recorded_night, monkeypatch):
    """It has just ended."""
    monkeypatch.setattr(past, "time", SimpleNamespace(time=lambda: recorded_night.now, monotonic=time.monotonic))
    return recorded_night
