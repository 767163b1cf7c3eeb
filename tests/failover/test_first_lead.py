"""Who may lead first from a new store, when the fleet file that adds it also names another lead."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from stoker_agent.database.interface import StoreError
from stoker_agent.lead.admittance import Admittance
from stoker_core.launch import json_response
from stoker_fleet.client.fleet_client import FleetClient
from stoker_fleet.config import FleetConfig, NodeEntry
from stoker_fleet.session import fleet_session
from stoker_fleet.state import HostStatus, NodeStatus


@asynccontextmanager
async def fleet_led_by_new(old_remembers):
    async def status(_):
        host = HostStatus("host", 1, None, 0, 1)
        return json_response(NodeStatus("old", 1, 0.0, host, None, [], [], [], sqlite_lead=old_remembers))

    app = web.Application()
    app.router.add_get("/v1/status", status)
    async with TestServer(app) as server, fleet_session("token") as session:
        nodes = tuple(NodeEntry(node_id, f"http://127.0.0.1:{server.port}") for node_id in ("old", "new"))
        yield FleetClient(FleetConfig(version=1, lead="new", models=(), nodes=nodes), session)


@pytest.mark.parametrize(
    ("new_remembers", "old_remembers", "first"),
    [("old", "old", "old"), ("", "old", "old"), ("", "", "new"), ("removed", "removed", "new")],
    ids=["a member", "a newcomer asks", "a new fleet", "the last lead has left the file"],
)
async def test_only_the_last_sqlite_lead_may_begin_a_store(tmp_path, new_remembers, old_remembers, first):
    async with fleet_led_by_new(old_remembers) as client:
        nodes = {
            "new": Admittance(client, "new", tmp_path, new_remembers),
            "old": Admittance(client, "old", tmp_path, old_remembers),
        }
        await nodes.pop(first).check(0, was_filled=False)
        (other,) = nodes.values()
        with pytest.raises(StoreError, match=f"waits for {first} to lead first"):
            await other.check(0, was_filled=False)
        await other.check(1, was_filled=False)
