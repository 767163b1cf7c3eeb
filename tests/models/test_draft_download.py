import asyncio

import pytest
from huggingface_hub import constants, hf_hub_url

from stoker_core.checkpoint.draft import open_draft
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from support.eagle import HEADS, write_tiny_head, write_tiny_target
from support.fake_hub import REPO
from support.stores import pull


async def test_a_head_is_fetched_once_though_it_has_no_tokenizer(hub, tmp_path, monkeypatch):
    # The hub's own client reads HF_ENDPOINT only when it is imported.
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    assert hf_hub_url(REPO, "config.json").startswith(hub.url)
    target = open_checkpoint(str(write_tiny_target(tmp_path / "target")))
    head = write_tiny_head(tmp_path / "head", target.folder, **HEADS["speculators"])
    hub.publish(head, "head")
    fetched = await asyncio.to_thread(open_draft, f"{REPO}@head", target)
    assert fetched.eagle and fetched.identity == open_draft(str(head), target).identity
    requests = hub.requests
    assert (await asyncio.to_thread(open_draft, f"{REPO}@head", target)).identity == fetched.identity
    assert hub.requests == requests


async def test_a_head_can_be_stored_but_is_no_model_to_serve(store, tmp_path):
    head = write_tiny_head(tmp_path / "head", write_tiny_target(tmp_path / "target"))
    assert (await pull(store, head)).version
    with pytest.raises(StokerError, match="is an EAGLE-3 head"):
        await store.describe(str(head))
