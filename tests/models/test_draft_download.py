import asyncio
import shutil

import pytest
from huggingface_hub import hf_hub_url

from stoker_core.checkpoint.draft import open_draft
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from support.eagle import HEADS, write_tiny_head, write_tiny_target
from support.fake_hub import REPO
from support.fleet import eventually, fleet_up
from support.stores import pull
from support.streams import PROMPTS, answer, do, reference_text


async def test_a_head_is_fetched_once_though_it_has_no_tokenizer(hub, tmp_path):
    assert hf_hub_url(REPO, "config.json").startswith(hub.url)
    target = open_checkpoint(str(write_tiny_target(tmp_path / "target")))
    head = write_tiny_head(tmp_path / "head", target.folder, **HEADS["speculators"])
    hub.publish(head, "head")
    fetched = await asyncio.to_thread(open_draft, f"{REPO}@head", target)
    assert fetched.eagle and fetched.identity == open_draft(str(head), target).identity
    requests = hub.requests
    assert (await asyncio.to_thread(open_draft, f"{REPO}@head", target)).identity == fetched.identity
    assert hub.requests == requests


async def test_a_head_can_be_stored_but_is_no_model_to_serve(hub, store, tmp_path):
    head = write_tiny_head(tmp_path / "head", write_tiny_target(tmp_path / "target"))
    hub.publish(head)
    assert (await pull(store, REPO)).version.id == (await pull(store, head)).version.id
    for source in (REPO, str(head)):
        with pytest.raises(StokerError, match="is an EAGLE-3 head"):
            await store.describe(source)


@pytest.mark.full
async def test_a_head_from_the_hub_is_kept_so_that_a_restart_needs_neither_the_hub_nor_its_cache(hub, tmp_path):
    model = write_tiny_target(tmp_path / "target")
    hub.publish(write_tiny_head(tmp_path / "head", model, draft_vocab_size=200), "head")
    narrow = write_tiny_target(tmp_path / "narrow", hidden_size=48)

    def scenario():
        flags = ("--mixed", 1, "--speculate", f"{REPO}@head", "--speculate-tokens", 2)
        with fleet_up(tmp_path / "state", model, *flags) as fleet:

            def is_kept():
                store = fleet.ask_agent("node-0", "/v1/status")["store"]
                return not store["pulls"] and sum(each["needed"] for each in store["versions"]) == 2

            eventually(is_kept, "the store's copies of the model and its head")
            shutil.rmtree(tmp_path / "hf")
            requests = hub.requests
            refused = fleet.run("reload", narrow, "--dry-run").stderr
            assert f"cannot speculate with {REPO}@head: the draft's features are 96 wide" in refused
            do(fleet, "restart", "worker-0")
            assert answer(fleet, PROMPTS[0]) == reference_text(model, PROMPTS[0])
            eventually(lambda: fleet.workers()["worker-0"]["speculation"]["drafted_tokens"], "the new process's drafts")
            assert hub.requests == requests

    await asyncio.to_thread(scenario)
