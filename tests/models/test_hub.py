"""Pulls from a hub on loopback."""

import asyncio
import sys
from pathlib import Path

import pytest

from stoker_agent.models import staging
from stoker_agent.models.hub_client import RETRY_PAUSES_S
from stoker_agent.models.store import DiskModelStore
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from support.checkpoints import edit_config, write_tiny_checkpoint
from support.fake_hub import REPO
from support.stores import ended, flip_byte, large_files, listed, pull, stored_ids, until, variant

STALL_BYTES = 150_000
AS_A_WORKER = """
import sys
from stoker_core.checkpoint.source import open_checkpoint
print(open_checkpoint(sys.argv[1]).version)
"""
AN_AGENT = """
import asyncio, pathlib, sys
from stoker_agent.models.store import DiskModelStore
from stoker_fleet.inventory import PullRequest

async def main():
    store = DiskModelStore(pathlib.Path(sys.argv[1]), "node-a")
    print((await store.pull_by_hand(PullRequest(sys.argv[2], "ann"))).key, flush=True)
    await asyncio.sleep(120)

asyncio.run(main())
"""


def python(script, *arguments):
    return asyncio.create_subprocess_exec(sys.executable, "-c", script, *arguments, stdout=asyncio.subprocess.PIPE)


async def load_as_a_worker(source):
    """Through `huggingface_hub`, into its cache."""
    printed, _ = await (await python(AS_A_WORKER, source)).communicate()
    return printed.decode().strip()


async def stop_midway(store, hub):
    hub.stall_at_offset = STALL_BYTES
    store.start_pull("pull", REPO)
    await until(lambda: listed(store, "pull").progress.done_bytes == STALL_BYTES)
    store.stop_pull("pull")
    hub.stall_at_offset = None


def assert_holds(store, version, folder):
    stored = Path(store.folder(version.id))
    assert all((stored / path.name).read_bytes() == path.read_bytes() for path in folder.iterdir())
    assert version.id == open_checkpoint(str(folder)).version


async def test_a_source_is_pinned_to_the_newest_commit_of_its_revision(store, hub, folder, tmp_path):
    first = hub.refs["release/1"] = hub.refs["main"]
    assert_holds(store, (await pull(store, REPO, key="first")).version, folder)
    sharded = write_tiny_checkpoint(tmp_path / "sharded", "qwen3", shard_size="100KB")
    second = hub.publish(sharded)
    facts = await store.describe(REPO)
    assert (facts.source, facts.family) == (f"{REPO}@{second}", "qwen3")
    assert (await store.describe(f"{REPO}@release/1")).source == f"{REPO}@{first}"

    hub.publish(folder)
    version = (await pull(store, facts.source)).version
    assert_holds(store, version, sharded)
    assert (version.source, version.weight_bytes) == (facts.source, facts.weight_bytes)
    hub.requests = 0
    assert ((await pull(store, facts.source)).version, hub.requests) == (version, 0)


@pytest.mark.parametrize("is_mirror", [False, True])
async def test_what_a_worker_has_downloaded_is_stored_with_no_network_and_no_copy(
    store, hub, folder, tmp_path, is_mirror
):
    hub.is_mirror = is_mirror
    commit = hub.publish(variant(folder, tmp_path / "tagged", 1), "v2")
    version_id = await load_as_a_worker(f"{REPO}@v2")
    assert version_id == open_checkpoint(str(tmp_path / "tagged")).version
    hub.requests = 0
    assert (await pull(store, REPO, version_id)).version.source == f"{REPO}@{commit}"
    assert hub.requests == 0
    (cached,) = large_files(tmp_path / "hf")
    assert Path(store.folder(version_id), "model.safetensors").samefile(cached)

    hub.status = 503
    assert (await store.describe(f"{REPO}@v2")).source == f"{REPO}@{commit}"
    with pytest.raises(StokerError, match=r"has no copy of it.*HTTP 503"):
        await store.describe(REPO)

    hub.status = None
    flip_byte(cached)
    other = DiskModelStore(tmp_path / "another store", "node-b")
    assert_holds(other, (await pull(other, f"{REPO}@v2", version_id)).version, tmp_path / "tagged")


async def test_cut_connections_are_resumed_for_as_long_as_they_bring_something(store, hub, folder):
    hub.cut_after_bytes = 30_000
    assert_holds(store, (await pull(store, REPO)).version, folder)
    assert len(set(hub.offsets)) > 2 * len(RETRY_PAUSES_S)


async def test_retries_end(store, hub):
    hub.cut_after_bytes, hub.ignores_ranges = 30_000, True
    assert "the connection was cut" in (error := (await pull(store, REPO)).error)
    assert len(hub.offsets) < 3 * len(RETRY_PAUSES_S) and "secret" not in error


@pytest.mark.parametrize("trouble", [None, "ranges are ignored", "what was kept is spoilt"])
async def test_a_stopped_pull_is_resumed(store, hub, root, folder, trouble):
    await stop_midway(store, hub)
    hub.ignores_ranges = trouble == "ranges are ignored"
    if trouble == "what was kept is spoilt":
        flip_byte(*large_files(root))
    assert_holds(store, (await pull(store, REPO)).version, folder)
    assert hub.offsets[3:] == ([STALL_BYTES, 0] if trouble == "what was kept is spoilt" else [STALL_BYTES])
    assert list((root / "incoming").iterdir()) == []


async def test_a_pull_by_hand_goes_on_after_its_agent_is_killed(hub, root, folder):
    hub.stall_at_offset = STALL_BYTES
    agent = await python(AN_AGENT, str(root), REPO)
    try:
        key = (await agent.stdout.readline()).decode().strip()
        await until(lambda: [path.stat().st_size for path in root.glob("incoming/*/*.part")] == [STALL_BYTES])
        neighbour = DiskModelStore(root, "node-b")
        neighbour.start_pull("pull", REPO)
        assert (await neighbour.inventory()).pulls[0].progress.phase == "waiting"
        hub.stall_at_offset = None
    finally:
        agent.kill()
        await agent.wait()
    store = DiskModelStore(root, "node-a")
    version = (await ended(store, key)).version
    assert (await ended(neighbour, "pull")).version == version
    assert_holds(store, version, folder)
    assert hub.offsets[3:] == [STALL_BYTES], "and only one of the two fetched the rest"


async def test_a_wrong_checksum_stores_nothing(store, hub, root):
    hub.flips_last_byte = True
    assert "model.safetensors arrived damaged" in (await pull(store, REPO)).error
    assert (await stored_ids(store), large_files(root)) == ([], [])


async def test_the_token_goes_to_the_hub_alone(store, hub, folder, monkeypatch):
    hub.token = "hf_right"
    assert "needs HF_TOKEN (HTTP 401)" in (await pull(store, REPO)).error
    for token in ("hf_wrong", "hf_wrong\x7f"):
        monkeypatch.setenv("HF_TOKEN", token)
        error = (await pull(store, REPO)).error
        assert "HF_TOKEN has" in error and "hf_wrong" not in error
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert_holds(store, (await pull(store, REPO)).version, folder)
    assert not hub.cdn_saw_a_token


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, model_type="gpt2"), "unsupported architecture"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "model.safetensors").unlink(), "must be in safetensors"),
        (lambda folder: (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (
            lambda folder: (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": ".."}}'),
            "own folder",
        ),
    ],
)
async def test_what_cannot_run_is_refused_before_its_weights_come(store, hub, root, folder, spoil, message):
    spoil(folder)
    hub.publish(folder)
    with pytest.raises(StokerError, match=message):
        await store.describe(REPO)
    assert message in (await pull(store, REPO)).error
    assert large_files(root) == []


async def test_other_refusals_name_their_cause(store, hub, root, monkeypatch):
    assert "has no revision 'v9'" in (await pull(store, f"{REPO}@v9")).error
    assert "has no such model" in (await pull(store, "acme/other")).error
    assert "not 000000000000" in (await pull(store, REPO, "0" * 12)).error
    monkeypatch.setattr(staging, "free_bytes", lambda _: staging.RESERVE_BYTES + 1000)
    assert "256 MiB free" in (await pull(store, REPO)).error
    monkeypatch.setenv("HF_ENDPOINT", "mirror")
    assert "HF_ENDPOINT must be" in (await pull(store, REPO)).error
    assert large_files(root) == []
