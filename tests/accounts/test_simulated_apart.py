"""`stoker up` runs real and simulated fleets from one state directory."""

import time
from types import SimpleNamespace

import msgspec

from stoker_agent.accounts.desk import AccountDesk
from stoker_agent.placement import gateway_spec, node_directory
from stoker_fleet.config import FleetConfig
from stoker_fleet.usage import Credit, Use
from stoker_fleet.usage_report import UsageQuery
from stoker_gateway.tenants.service import Tenants


def books(root, simulation):
    """The lead's desk, and its gateway's outbox."""
    nodes = [{"id": "n", "url": "unused", "gateway": {"url": "unused"}}]
    settings = {"version": 1, "state_dir": str(root), "models": [], "nodes": nodes, "simulation": simulation}
    fleet, directory = msgspec.convert(settings, FleetConfig), node_directory(root, "n")
    directory.mkdir(parents=True, exist_ok=True)
    desk = AccountDesk(SimpleNamespace(fleet=fleet, directory=directory))
    outbox = Tenants(gateway_spec(fleet, fleet.nodes[0]), None, "token").outbox
    outbox._send = desk._credit
    return desk, outbox


async def test_simulated_usage_never_enters_a_real_bill(tmp_path):
    desk, outbox = books(tmp_path, {})
    await desk._credit(Credit("earlier", 1, [Use(time.time(), "", "anonymous", "m", requests=10)]))
    outbox.open_use("", "anonymous", "m").requests += 1
    await outbox.save()
    for simulation, requests in ((None, 0), ({}, 11)):
        desk, outbox = books(tmp_path, simulation)
        await outbox.deliver()
        assert (await desk._report(UsageQuery())).total.requests == requests
