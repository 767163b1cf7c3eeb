"""Snapshots of folders, and which versions a store keeps."""

import asyncio
import errno
import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest

from stoker_agent.models import files, folder_origin, shelf, staging
from stoker_agent.models.catalog import MAX_SPARE_VERSIONS
from stoker_agent.models.store import MAX_LISTED_PULLS, MAX_UNFINISHED_PULLS, DiskModelStore
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_fleet.inventory import PullRequest, RemoveRequest, VerifyRequest
from support.checkpoints import edit_config, write_tiny_checkpoint
from support.stores import ended, flip_byte, large_files, listed, pull, stored_ids, until, variant


@pytest.fixture
def no_clones(monkeypatch):
    """So that the file system under the tests makes no difference."""
    monkeypatch.setattr(folder_origin, "_clone", lambda *_: None)


async def verify(store):
    await store.verify(VerifyRequest(None, "ann"))
    while (found := (await store.inventory()).verification).damaged_files is None:
        assert found.error is None
        await asyncio.sleep(0.005)
    return found.damaged_files


async def test_a_snapshot_is_the_same_version_and_outlives_its_source(store, root, tmp_path):
    source = write_tiny_checkpoint(tmp_path / "sharded", "qwen2", shard_size="100KB")
    (source / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    originals = {path.name: path.read_bytes() for path in source.iterdir()}
    facts = await store.describe(str(source))
    version = (await pull(store, source)).version
    shutil.rmtree(tmp_path / "cache")  # the checksums that the store noted
    assert version.id == open_checkpoint(str(source)).version
    shard_bytes = sum(len(data) for name, data in originals.items() if name.endswith(".safetensors"))
    assert (facts.family, facts.weight_bytes, version.weight_bytes) == ("qwen2", shard_bytes, shard_bytes)

    for path in source.iterdir():
        os.truncate(path, 1)
    snapshot, steps = Path(store.folder(version.id)), []
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == originals
    assert open_checkpoint(str(snapshot), steps.append).version == version.id
    assert steps == [], "a worker does not hash it again"
    assert {path.stat().st_mode & 0o077 for path in (root, *root.rglob("*"))} == {0}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "model.safetensors is truncated"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\xff" * 99), "model.safetensors is corrupt"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: os.truncate(folder / "tokenizer.json", 500), "tokenizer.json is corrupt"),
        (lambda folder: edit_config(folder, model_type="gpt2"), "unsupported architecture"),
        (shutil.rmtree, "does not exist"),
    ],
)
async def test_what_cannot_run_is_refused_before_it_is_copied(store, root, folder, spoil, message):
    spoil(folder)
    with pytest.raises(StokerError, match=message):
        await store.describe(str(folder))
    assert message in (await pull(store, folder)).error
    assert large_files(root) == []


@pytest.mark.parametrize("source", ["", "a b", "a/b/c", "a/b@", "a/b@../c", "a/b?x=1", "a\0b", "/" + "x" * 5000])
async def test_a_source_that_is_nothing_is_named(store, source):
    with pytest.raises(StokerError, match=r"neither a folder nor|too long"):
        await store.describe(source)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
async def test_a_source_that_changes_during_the_copy_is_an_error(store, folder, monkeypatch, name):
    def pieces_with_a_write(path):
        yield from files.pieces(path)
        with (folder / name).open("ab") as file:
            file.write(b" ")

    monkeypatch.setattr(folder_origin, "pieces", pieces_with_a_write)
    assert f"{name} changed while it was being read" in (await pull(store, folder)).error
    assert await stored_ids(store) == []


async def test_a_pull_of_one_version_takes_no_other(store, folder):
    version = (await pull(store, folder)).version
    assert (await pull(store, "/gone", version.id)).version == version
    flip_byte(folder / "model.safetensors")
    assert "not 000000000000" in (await pull(store, folder, "0" * 12)).error
    assert await stored_ids(store) == [version.id]


async def test_agents_that_share_a_store_read_and_keep_a_source_once(store, root, folder, monkeypatch):
    reads = []
    monkeypatch.setattr(folder_origin, "pieces", lambda path: reads.append(path) or files.pieces(path))
    other = DiskModelStore(root, "node-b")
    first, second = await asyncio.gather(pull(store, folder), pull(other, folder))
    (folder / "chat_template.jinja").write_text("new")
    third = await pull(other, folder)
    assert first.version.id == second.version.id != third.version.id
    assert store.folder(third.version.id), "each sees what the other has stored"
    assert (len(reads), len(large_files(root))) == (1, 1)


async def test_a_version_goes_when_its_last_claim_does(store, root, folder):
    other = DiskModelStore(root, "node-b")
    version_id = (await pull(store, folder)).version.id
    other.keep([version_id])
    await other.inventory()
    other.keep([])
    assert await stored_ids(other) == [version_id], "the claim that follows node-a's pull is yet to come"
    store.keep([version_id])
    store.stop_pull("pull")
    await store.inventory()

    restarted = DiskModelStore(root, "node-a")
    await restarted.inventory()
    with pytest.raises(StokerError, match="needed by node-a"):
        await other.remove(RemoveRequest(version_id, "ann", ["node-a", "node-b"]))
    assert [each.needed for each in other.status().versions] == [True]
    restarted.keep([])
    assert await stored_ids(restarted) == []
    assert (other.folder(version_id), large_files(root)) == (None, [])


async def test_the_claim_of_a_node_that_has_left_the_fleet_does_not_stop_a_removal(store, root, folder):
    gone = DiskModelStore(root, "node-gone")
    version_id = (await pull(gone, folder)).version.id
    await store.remove(RemoveRequest(version_id, "ann", ["node-a"]))
    assert large_files(root) == []


@pytest.mark.parametrize("seed", range(3))
async def test_whatever_is_needed_stays_and_the_rest_is_bounded(root, tiny_model, tmp_path, seed):
    chance = random.Random(seed)
    sources = [variant(tiny_model, tmp_path / f"v{number}", number) for number in range(1, 9)]
    stores = {node: DiskModelStore(root, node) for node in "ab"}
    claims, pulled = {node: set() for node in stores}, dict.fromkeys(stores)
    by_hand = await stores["a"].pull_by_hand(PullRequest(str(sources[0]), "ann"))
    by_hand_id = (await ended(stores["a"], by_hand.key)).version.id
    for _ in range(30):
        node, move = chance.choice("ab"), chance.choice(["pull", "pull", "keep", "forget", "restart"])
        if move == "pull":
            pulled[node] = (await pull(stores[node], chance.choice(sources))).version.id
        elif move == "keep":
            claims[node] = {each for each in sorted(claims[node] | {pulled[node]} - {None}) if chance.random() < 0.6}
            stores[node].keep(claims[node])
        elif move == "forget":
            stores[node].stop_pull("pull")
            pulled[node] = None
        else:
            stores[node], pulled[node] = DiskModelStore(root, node), None
        held = await stored_ids(stores[node])
        needed = {by_hand_id, *claims["a"], *claims["b"], *pulled.values()} - {None}
        assert all(open_checkpoint(stores["a"].folder(each)).version == each for each in needed)
        assert len(large_files(root)) == len(held) <= len(needed) + MAX_SPARE_VERSIONS


async def test_a_damaged_version_is_withdrawn_until_a_pull_repairs_it(store, root, folder, tmp_path, journal):
    other = DiskModelStore(root, "node-b")
    sound_id = (await pull(other, variant(folder, tmp_path / "sound", 2))).version.id
    version_id = (await pull(store, folder)).version.id
    weights = Path(other.folder(version_id), "model.safetensors")
    flip_byte(weights)
    assert await verify(store) == {sound_id: [], version_id: ["model.safetensors"]}
    assert journal == [f"ann verified the model store: {sound_id} is whole, {version_id} is damaged"]
    assert (store.folder(version_id), other.folder(version_id)) == (None, None)
    assert [each.version.id for each in store.status().versions] == [sound_id]

    assert (await pull(store, folder, version_id)).version.id == version_id
    assert other.folder(version_id) and weights.read_bytes() == (folder / "model.safetensors").read_bytes()


async def test_space_is_checked_first(store, root, folder, monkeypatch, no_clones):
    monkeypatch.setattr(staging, "free_bytes", lambda _: staging.RESERVE_BYTES + 1000)
    assert "256 MiB free" in (await pull(store, folder)).error
    assert large_files(root) == []


async def test_a_full_disk_can_still_be_emptied(store, root, folder, monkeypatch):
    def refuse(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    version_id = (await pull(store, folder)).version.id
    store.stop_pull("pull")
    await store.inventory()
    monkeypatch.setattr(shelf, "write_whole", refuse)
    with pytest.raises(StokerError, match="No space left"):
        await store.remove(RemoveRequest(version_id, "ann", []))
    assert (await stored_ids(store), large_files(root)) == ([], [])


async def test_a_stopped_copy_ends_at_once_and_leaves_nothing(store, root, folder, monkeypatch, no_clones):
    go_on, read = threading.Event(), []

    def slow_pieces(path):
        for piece in files.pieces(path):
            read.append(piece)
            yield piece
            go_on.wait(60)

    monkeypatch.setattr(files, "PIECE_BYTES", 1000)
    monkeypatch.setattr(folder_origin, "pieces", slow_pieces)
    store.start_pull("pull", str(folder))
    await until(lambda: listed(store, "pull").progress.done_bytes)
    store.stop_pull("pull")
    await asyncio.sleep(0.05)  # for the loop to hand the cancellation on
    go_on.set()
    await until(lambda: not any((root / "incoming").iterdir()))
    assert len(read) < 20 and store.status().pulls == [] and await stored_ids(store) == []


async def test_the_list_of_pulls_is_bounded_and_changes_are_announced(root):
    changes = []
    store = DiskModelStore(root, "node-a", lambda: changes.append(threading.current_thread()))
    for number in range(3 * MAX_LISTED_PULLS):
        store.start_pull(str(number), "/gone")
    pulls = store.status().pulls
    assert (len(pulls), sum(each.error is None for each in pulls)) == (MAX_LISTED_PULLS, MAX_UNFINISHED_PULLS)
    assert "already has 16 pulls" in pulls[-1].error
    await until(lambda: all(each.error for each in store.status().pulls) and changes)
    assert set(changes) == {threading.current_thread()}


@pytest.mark.parametrize(
    ("catalog", "message"), [(json.dumps({"format": 2}), "format 2, from a newer Stoker"), ("{", "is damaged")]
)
async def test_a_store_that_cannot_be_read_is_left_alone(store, root, folder, catalog, message):
    version_id = (await pull(store, folder)).version.id
    (root / "catalog.json").write_text(catalog)
    with pytest.raises(StokerError, match=message):
        DiskModelStore(root, "node-b")
    assert message in (await pull(store, folder, key="again")).error
    assert open_checkpoint(store.folder(version_id)).version == version_id


async def test_a_folder_is_described_from_one_reading_of_its_headers(store, folder, monkeypatch):
    readings, find_tensors = [], folder_origin.find_tensors
    monkeypatch.setattr(folder_origin, "find_tensors", lambda path: readings.append(path) or find_tensors(path))
    await store.describe(str(folder))
    assert readings == [folder]
