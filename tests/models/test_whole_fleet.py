"""Whole agents with real workers, over TLS, each with a store of its own as if it had a host."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

import pytest
from msgspec.structs import replace

from stoker_agent.agent import serve_node
from stoker_agent.host.real_machine import RealMachine
from stoker_agent.models import peers, sources
from stoker_agent.models.store import DiskModelStore
from stoker_core.checkpoint.source import open_checkpoint
from stoker_core.errors import StokerError
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.state import State
from support.eagle import write_tiny_head, write_tiny_target
from support.fake_hub import REPO
from support.fleet import stoker
from support.secure_fleet import write_fleet
from support.stores import pull, until, variant

pytestmark = pytest.mark.full

_SMALL = {"device": "cpu", "kv_device": "8MiB", "kv_host": 0, "graphs": False}
_NODE = ContextVar("node", default=None)


@asynccontextmanager
async def running(fleet, tmp_path):
    stores, stop = {}, asyncio.Event()

    def machine_for(node, hooks):
        known = peers.peers_of(fleet, node)
        stores[node.id] = DiskModelStore(tmp_path / node.id / "models", node.id, hooks.on_change, peers=known)
        return RealMachine(stores[node.id])

    async def serve(node):
        _NODE.set(node.id)
        await serve_node(replace(fleet, state_dir=str(tmp_path / node.id)), node, partial(machine_for, node), stop)

    agents = asyncio.gather(*map(serve, fleet.nodes))
    try:
        async with connect(fleet) as client, client.following():

            async def until_serving(folder):
                ready = [(State.READY, open_checkpoint(str(folder)).version)] * 2
                await until(lambda: agents.done() or [(w.state, w.version) for w in client.view().workers] == ready)
                assert not agents.done()

            yield stores, until_serving
    finally:
        stop.set()
        await agents


def hide_from_all_but(holder, folder, monkeypatch):
    """The agents share this process's file system."""

    def open_origin(source, *arguments, **options):
        if source == str(folder) and _NODE.get() != holder:
            raise StokerError(f"the model folder {source} does not exist")
        return sources.open_origin(source, *arguments, **options)

    for module in ("store", "pulling"):
        monkeypatch.setattr(f"stoker_agent.models.{module}.open_origin", open_origin)


async def test_models_drafts_and_far_ranks_are_downloaded_once_and_a_folder_need_be_on_one_node_only(
    hub, store, tmp_path, monkeypatch
):
    first = write_tiny_target(tmp_path / "first")
    second, third = (variant(first, tmp_path / f"variant-{number}", number) for number in (1, 2))
    hub.publish(first)
    hub.publish(second, "second")
    hub.publish(write_tiny_head(tmp_path / "head", first), "head")
    assert (await pull(store, REPO)).version and (await pull(store, f"{REPO}@head")).version
    model_and_head_bytes, hub.sent_bytes = hub.sent_bytes, 0

    monkeypatch.setattr(peers, "host_of", lambda node: node.id)
    workers = [[{"id": "whole", **_SMALL}], [{"id": "spanning", "pp": 2, "spans": ["node-2"], **_SMALL}], []]
    models = [{"name": "model", "source": REPO, "speculate": f"{REPO}@head"}]
    fleet = write_fleet(tmp_path, "127.6.7.1", workers, models=models)

    async def reload(source):
        return await asyncio.to_thread(stoker, "reload", source, "--yes", "--fleet", tmp_path / "fleet.toml")

    async with running(fleet, tmp_path) as (stores, until_serving):
        await until_serving(first)
        assert hub.sent_bytes == model_and_head_bytes

        hub.offsets.clear()
        reloaded = await reload(f"{REPO}@second")
        assert reloaded.returncode == 0, reloaded.stderr
        await until_serving(second)
        assert len(hub.offsets) == 4  # the header for the preview, the operation and the pull; then the file
        assert all(each.folder(open_checkpoint(str(second)).version) for each in stores.values())

        hide_from_all_but("node-1", third, monkeypatch)
        assert "does not exist on node-0 or node-1" in (await reload(tmp_path / "nowhere")).stderr
        reloaded = await reload(third)
        assert reloaded.returncode == 0, reloaded.stderr
        await until_serving(third)
    assert not list((tmp_path / "hf").rglob("*.safetensors"))  # where a worker's own download would be
