"""Stores of several hosts, with their real routes on loopback, and a hub that counts what it sends."""

import asyncio
import json
import random
import shutil
from collections import Counter
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web
from safetensors.torch import load_file, save_file

from stoker_agent.models import gathering, lending, peers
from stoker_agent.models.peer_wire import BLOB_PATH, STOCK_PATH, Part, Stock
from stoker_agent.models.peers import Peer, Peers, Throttle
from stoker_agent.models.receiving import Attempt, Receipt
from stoker_agent.models.store import DiskModelStore
from stoker_agent.models.swarming import next_part
from stoker_agent.workers.first_copy import FirstCopy
from stoker_agent.workers.record import Posting
from stoker_core.auth import require_token
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_fleet.session import fleet_session
from support.fake_hub import REPO
from support.stores import ended, flip_byte, large_files, listed, pull, until
from support.virtual_time import run_in_virtual_time

TOKEN = "t" * 32


@pytest.fixture
async def hosts(tmp_path, monkeypatch):
    """Makes a host in each of the given zones. One's `trick` may answer a request in its place."""
    monkeypatch.setattr(gathering, "LOOK_S", 0.02)
    monkeypatch.setattr(gathering, "_ASK_WAIT_S", 60)

    async def start(zones, bytes_per_s=0):
        listeners = [stack.enter_context(listen("127.0.0.1")) for _ in zones]
        urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in listeners]
        everyone = [Peer(f"n{number:02}", urls[number], zone) for number, zone in enumerate(zones)]
        for peer, listener in zip(everyone, listeners, strict=True):
            others = tuple(other for other in everyone if other is not peer)
            known = Peers(others, lambda: fleet_session(TOKEN), peer.zone, bytes_per_s)
            store = DiskModelStore(tmp_path / peer.id, peer.id, peers=known)
            host = SimpleNamespace(id=peer.id, url=peer.url, zone=peer.zone, root=tmp_path / peer.id, store=store)
            host.trick, host.asked, host.site = None, [], await stack.enter_async_context(AsyncExitStack())
            app = web.Application(middlewares=[require_token(TOKEN), watching(host)])
            app.add_routes(store.routes())
            await host.site.enter_async_context(serving(app, listener, grace_s=0.01))
            started.append(host)
        return started

    started = []
    async with AsyncExitStack() as stack:
        yield start
        for host in started:
            await host.store.inventory()


def watching(host):
    @web.middleware
    async def middleware(request, handler):
        if request.path == BLOB_PATH:
            host.asked.append(json.loads(await request.read()))
        tricked = await host.trick(request, handler) if host.trick else None
        return await handler(request) if tricked is None else tricked

    return middleware


@pytest.fixture
def sharded(folder, hub):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{number % 4}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    hub.publish(folder)


async def one_download(hub, tmp_path):
    """What a host with no peers takes from the hub."""
    await pull(DiskModelStore(tmp_path / "alone", "alone"), REPO)
    sent_bytes, hub.sent_bytes = hub.sent_bytes, 0
    return sent_bytes


def assert_holds(host, folder):
    stored = host.store.folder(open_checkpoint(str(folder)).version)
    assert stored, host.store.status().pulls
    for path in (host.root / stored).iterdir():
        assert path.read_bytes() == (folder / path.name).read_bytes()


@pytest.mark.usefixtures("sharded")
async def test_twelve_hosts_in_two_zones_need_one_download(hosts, hub, folder, tmp_path):
    once = await one_download(hub, tmp_path)
    fleet = await hosts(["east", "west"] * 6)
    pulls = await asyncio.gather(*(pull(host.store, REPO) for host in fleet))
    for host in fleet:
        assert_holds(host, folder)
    assert hub.sent_bytes == once
    assert sum(not each.senders for each in pulls) == 1
    assert len({sender for each in pulls for sender in each.senders}) > 2


async def test_a_peer_in_the_same_zone_is_preferred_and_needs_no_hub(hosts, hub, folder):
    far, near, late = await hosts(["east", "west", "west"])
    version = (await pull(far.store, REPO)).version
    hub.status = 503
    assert (await pull(near.store, version.source)).senders == (far.id,)
    assert (await pull(late.store, REPO, version.id)).senders == (near.id,)
    assert_holds(late, folder)


@pytest.mark.usefixtures("sharded")
async def test_each_file_enters_a_zone_once(hosts, folder):
    holder, *others = await hosts(["east", "west", "west", "west"])
    source, looks, all_look = (await pull(holder.store, REPO)).version.source, [], asyncio.Event()
    served = Counter()

    async def count(request, handler):
        response = await handler(request)
        if request.path == BLOB_PATH and response.status == 200:
            served[json.loads(await request.read())["sha256"]] += 1
        return response

    async def once_all_have_begun(request, _):
        looks.append(request.path)
        if len(looks) == 6:
            all_look.set()
        await all_look.wait()

    holder.trick = count
    for host in others:
        host.trick = once_all_have_begun
    await asyncio.gather(*(pull(host.store, source) for host in others))
    for host in others:
        assert_holds(host, folder)
    assert set(served.values()) == {1}


async def test_wrong_bytes_cost_a_retry_elsewhere_and_at_last_at_the_source(hosts, hub, folder):
    rotten, sound, first, second = await hosts(["west", "east", "west", "west"])
    source = (await pull(rotten.store, REPO)).version.source
    await pull(sound.store, source)
    flip_byte(max(large_files(rotten.root), key=lambda path: path.stat().st_size))
    hub.sent_bytes = 0
    assert sound.id in (await pull(first.store, source)).senders
    assert_holds(first, folder)
    assert hub.sent_bytes == 0

    await sound.site.aclose()
    await first.site.aclose()
    await pull(second.store, source)
    assert_holds(second, folder)
    assert hub.sent_bytes > 0


@pytest.mark.parametrize("fault", ["dies", "stalls"])
async def test_a_file_that_breaks_off_is_resumed_from_another(hosts, hub, folder, monkeypatch, fault):
    faulty, sound, taker = await hosts(["west", "east", "west"], bytes_per_s=16 * 2**20)
    source = (await pull(faulty.store, REPO)).version.source
    await pull(sound.store, source)
    blob = next(faulty.root.glob("versions/*/model.safetensors")).resolve()
    monkeypatch.setattr(taker.store._sharing._throttle, "piece_bytes", 50_000)

    async def break_off(request, _):
        if request.path != BLOB_PATH or (query := json.loads(await request.read()))["sha256"] != blob.name:
            return None
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(blob.read_bytes()[query["offset"] : 100_000])
        await until(lambda: [part for part in taker.root.rglob(f"{blob.name}.part") if part.stat().st_size == 100_000])
        if fault == "stalls":
            await until(lambda: len(list(taker.root.glob("incoming/*/" + "?" * 64))) == files - 1)
            monkeypatch.setattr(peers, "SILENCE_S", 0.05)  # for the piece after the next
            await response.write(blob.read_bytes()[100_000:150_000])
            await asyncio.Event().wait()
        request.transport.close()
        return response

    async def attempt(receipt, *arguments, real=Receipt.attempt):
        if (outcome := await real(receipt, *arguments)) is Attempt.STALLED:
            monkeypatch.setattr(peers, "SILENCE_S", 30)
        return outcome

    monkeypatch.setattr(Receipt, "attempt", attempt)
    files = len(list(faulty.root.glob("blobs/*")))
    faulty.trick, hub.sent_bytes = break_off, 0
    await pull(taker.store, source)
    assert_holds(taker, folder)
    assert min(query["offset"] for query in sound.asked if query["sha256"] == blob.name) >= 100_000
    assert hub.sent_bytes == 0


async def test_another_host_reads_the_source_when_the_reader_stops(hosts, hub, folder):
    reader, *others = await hosts([""] * 3)
    hub.stall_at_offset = 100_000
    reader.store.start_pull("pull", REPO)
    await until(lambda: listed(reader.store, "pull").progress.done_bytes)
    for host in others:
        host.store.start_pull("pull", REPO)
    await until(lambda: all(listed(host.store, "pull").progress.done_bytes for host in others))
    assert {listed(host.store, "pull").progress.phase for host in others} == {"from peers"}
    hub.stall_at_offset, hub.sent_bytes = None, 0
    reader.store.stop_pull("pull")
    for host in others:
        await ended(host.store, "pull")
        assert_holds(host, folder)
    sent_bytes, hub.sent_bytes = hub.sent_bytes, 0
    assert sent_bytes == await one_download(hub, reader.root.parent)


@pytest.mark.parametrize("forged", ["../../outside", "tokenizer.json"])
async def test_a_list_of_files_that_is_not_the_versions_is_not_used(hosts, folder, hub, forged):
    holder, taker = await hosts(["", ""])
    version = (await pull(holder.store, REPO)).version

    async def forge(request, handler):
        if request.path == STOCK_PATH:
            stock = json.loads((await handler(request)).body)
            if stock["manifest"]:
                stock["manifest"]["files"][forged] = stock["manifest"]["files"]["config.json"]
            return web.json_response(stock)
        return None

    holder.trick = forge
    assert (await pull(taker.store, REPO, version.id)).version == version
    assert_holds(taker, folder)
    assert not list(taker.root.rglob("outside"))


async def test_a_version_whose_folder_is_gone_comes_from_a_peer(hosts, folder, tmp_path):
    holder, taker = await hosts(["", ""])
    source = shutil.copytree(folder, tmp_path / "gone")
    version = (await pull(holder.store, source)).version
    shutil.rmtree(source)
    assert "does not exist" in (await pull(taker.store, source)).error
    assert "does not exist" in (await pull(taker.store, source, "0" * 12)).error
    assert (await pull(taker.store, source, version.id)).senders == (holder.id,)
    assert_holds(taker, folder)


async def test_a_first_start_waits_for_the_one_download(hosts, hub, folder, tmp_path, store):
    once = await one_download(hub, tmp_path)
    fleet = await hosts([""] * 3)
    copies = [FirstCopy(host.store, Posting("m", REPO)) for host in fleet * 2]
    await asyncio.gather(*(copy.fetch() for copy in copies))
    assert {open_checkpoint(copy.folder).version for copy in copies} == {open_checkpoint(str(folder)).version}
    for models, source in ((store, REPO), (fleet[0].store, str(folder)), (fleet[0].store, "acme/absent")):
        await (copy := FirstCopy(models, Posting("m", source))).fetch()
        assert copy.folder is None
    assert hub.sent_bytes == once


async def test_only_files_of_the_store_are_sent_and_only_two_at_once(hosts, folder):
    (host,) = await hosts([""], bytes_per_s=1000)
    await pull(host.store, folder)
    name = large_files(host.root)[0].resolve().name
    async with fleet_session(TOKEN) as session, AsyncExitStack() as stack:

        async def status_of(**query):
            return (await stack.enter_async_context(session.post(host.url + BLOB_PATH, json=query))).status

        assert await status_of(sha256="../catalog.json") == await status_of(sha256=name, offset=-1) == 400
        assert await status_of(sha256="0" * 64) == 404
        assert [await status_of(sha256=name) for _ in range(3)] == [200, 200, lending.BUSY]


def test_senders_share_one_rate_and_idle_time_buys_no_burst():
    async def scenario():
        now_s = asyncio.get_running_loop().time
        throttle, times_s = Throttle(1600, now_s), []

        async def send():
            for _ in range(40):
                await throttle.admit(throttle.piece_bytes)
                times_s.append(now_s())

        await asyncio.sleep(100)
        await asyncio.gather(send(), send())
        return times_s[-1] - times_s[0]

    assert run_in_virtual_time(scenario()) == pytest.approx(79 * 100 / 1600, abs=0.01)


@pytest.mark.parametrize("seed", range(30))
def test_however_questions_interleave_exactly_one_node_reads(seed):
    chance, nodes = random.Random(seed), [Peer(f"n{number}", "") for number in range(5)]
    parts, heard = dict.fromkeys(nodes, Part.FOLLOWING), {node: {} for node in nodes}
    for _ in range(2000):
        node = chance.choice([each for each in nodes if parts[each] is not Part.READING])
        if unasked := [other for other in nodes if other is not node and other not in heard[node]]:
            other = chance.choice(unasked)
            heard[node][other] = Stock(parts[other])
        else:
            parts[node], heard[node] = next_part(node.id, parts[node], heard[node]), {}
    assert Counter(parts.values())[Part.READING] == 1
