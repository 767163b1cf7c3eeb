"""Two whole agents with real workers, each with a store of its own, start from a hub id."""

import asyncio
from functools import partial

import aiohttp
import pytest
import tomli_w
from msgspec.structs import replace

from stoker_agent.agent import serve_node
from stoker_agent.host.real_machine import RealMachine
from stoker_agent.models import peers
from stoker_agent.models.store import DiskModelStore
from stoker_console.cli.read import _print_status, status_json
from stoker_console.ui.panels.nodes.node_list import nodes_box
from stoker_core.checkpoint.source import open_checkpoint
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.state import State
from support.fake_hub import REPO
from support.own_fleet import free_url
from support.stores import pull, until

pytestmark = pytest.mark.full


async def test_a_fleets_first_start_downloads_once_and_its_zones_and_reservations_hold(
    hub, folder, store, tmp_path, monkeypatch, capsys
):
    await pull(store, REPO)
    once, hub.sent_bytes = hub.sent_bytes, 0
    monkeypatch.setattr(peers, "host_of", lambda node: node.id)
    (tmp_path / "token").write_text("the-token-of-this-test")
    nodes = [
        {"id": name, "url": free_url("127.6.6.1"), "zone": f"zone-{name}", "workers": [{"id": f"{name}-0"}]}
        for name in "ab"
    ]
    for node in nodes:
        node["workers"][0] |= {"device": "cpu", "threads": 1, "kv_device": "8MiB", "kv_host": 0, "graphs": False}
    nodes[1]["workers"][0]["reserved_for"] = "acme"
    nodes[0]["gateway"] = {"url": free_url("127.6.6.2")}
    (tmp_path / "fleet.toml").write_text(tomli_w.dumps({"version": 1, "models": [{"source": REPO}], "nodes": nodes}))
    fleet, stores = load_fleet(tmp_path / "fleet.toml"), {}

    def machine_for(node, hooks):
        known = peers.peers_of(fleet, node)
        stores[node.id] = DiskModelStore(tmp_path / node.id / "models", node.id, hooks.on_change, peers=known)
        return RealMachine(stores[node.id])

    stop = asyncio.Event()
    agents = asyncio.gather(
        *(
            serve_node(replace(fleet, state_dir=str(tmp_path / node.id)), node, partial(machine_for, node), stop)
            for node in fleet.nodes
        )
    )
    try:
        async with connect(fleet) as client, client.following():
            await until(lambda: agents.done() or {each.state for each in client.view().workers} == {State.READY})
            assert not agents.done()
            await until(lambda: not any(each.status().pulls for each in stores.values()))
            await until(lambda: [g for g in client.view().gateways if g.report and len(g.report.workers) == 2])
            await ask_four_times(fleet.nodes[0].gateway.url)
            await until(lambda: sum(each.report.generated_tokens for each in client.view().workers) == 4)
            view = client.view()
    finally:
        stop.set()
        await agents
    version_id = open_checkpoint(str(folder)).version
    assert hub.sent_bytes == once
    assert all(each.folder(version_id) for each in stores.values())
    shown = status_json(view)
    assert [worker["generated_tokens"] for worker in shown["workers"]] == [4, 0]
    assert [node["zone"] for node in shown["nodes"]] == ["zone-a", "zone-b"]
    assert [worker["reserved_for"] for worker in shown["workers"]] == [None, "acme"]
    _print_status(view)
    printed = capsys.readouterr().out
    assert "zone zone-b: 1 mixed on b" in printed and "reserved for acme" in printed
    screen = ["".join(segment.text for segment in line) for line in nodes_box(view, view.nodes, 0, (), 80, 8)]
    assert "ZONE" in screen[1] and "zone-b" in screen[3]


async def ask_four_times(url):
    async with aiohttp.ClientSession() as session:
        for number in range(4):
            body = {"model": REPO, "prompt": [5 + number] * 4, "max_tokens": 1}
            async with session.post(f"{url}/v1/completions", json=body) as response:
                assert response.status == 200, await response.text()
