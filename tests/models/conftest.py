import shutil

import pytest
from huggingface_hub import constants

from stoker_agent.models import hub_client
from stoker_agent.models.store import DiskModelStore
from support.fake_hub import fake_hub


@pytest.fixture(autouse=True)
def _own_settings(tmp_path, monkeypatch):
    """No test here reaches a real hub, or sees the user's token or caches."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf" / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub_client, "RETRY_PAUSES_S", (0.001,) * len(hub_client.RETRY_PAUSES_S))


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def journal():
    return []


@pytest.fixture
async def store(root, journal):
    store = DiskModelStore(root, "node-a", journal=lambda _, text: journal.append(text))
    yield store
    await store.inventory()


@pytest.fixture
async def hub(_own_settings, folder, monkeypatch):
    async with fake_hub() as hub:
        hub.publish(folder)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        # The hub's own client reads HF_ENDPOINT only when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub
