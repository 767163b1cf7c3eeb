"""Three agents in processes of their own, two gateways and a real PostgreSQL. Only the workers are simulated."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import aiohttp
import pytest
import tomli_w

from stoker_console.ui.figures.lead import lead_problem
from stoker_core.auth import bearer
from stoker_core.errors import StokerError
from stoker_fleet.api_keys import KeyTerms
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.history.archive import Seek, Stretch
from stoker_fleet.history.frames import Frame, nodes_of, unpack
from stoker_fleet.incident import IncidentKind
from stoker_fleet.operation import LEAD, Reload
from stoker_fleet.orders import Order
from stoker_fleet.queue import QueueChange, QueueVerb
from stoker_fleet.usage_report import UsageQuery
from support import simulated_node
from support.fleet import DEADLINE_S, Family, Fleet
from support.own_fleet import free_url
from support.postgres import Postgres

pytestmark = pytest.mark.full

ITEM = {"prompt": "Hello", "max_tokens": 30, "temperature": 0, "ignore_eos": True}
ITEMS = 200


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """`bare` has nothing but its agent, so whatever befalls it, serving must not suffer."""
    folder = tmp_path_factory.mktemp("failover")
    (folder / "token").write_text("the-token-of-this-test")
    urls = [free_url(f"127.6.9.{host}") for host in range(1, 6)]
    workers = [{"id": f"worker-{number}", "device": f"cuda:{number}"} for number in range(2)]
    with Postgres() as store, Family() as family:
        settings = {
            "version": 1,
            "state_dir": ".",
            "store": store.new_database(),
            "simulation": {"slowdown": 0.1},
            "autopilot": {"mode": "off"},
            "models": [{"name": "model", "source": "v1"}],
            "nodes": [
                {"id": "bare", "url": urls[0]},
                {"id": "front", "url": urls[1], "gateway": {"url": urls[3]}},
                {"id": "busy", "url": urls[2], "gateway": {"url": urls[4]}, "workers": workers},
            ],
        }
        (folder / "fleet.toml").write_text(tomli_w.dumps(settings))
        fleet, other = (Fleet(folder / "fleet.toml", family, url) for url in urls[3:])
        fleet.store, fleet.gateways, fleet.agents = store, urls[3:], {}

        def start(node):
            with (folder / f"{node}.log").open("a") as log:
                command = [sys.executable, simulated_node.__file__, fleet.file, node]
                command.insert(1, "-P")  # or its folder's modules would hide others
                fleet.agents[node] = subprocess.Popen(command, env=os.environ | family.env, stderr=log)

        fleet.start = start
        with fleet.client, other.client:
            try:
                for node in settings["nodes"]:
                    start(node["id"])
                fleet.wait_until_routed(2)
                other.wait_until_routed(2)
                yield fleet
            finally:
                for agent in fleet.agents.values():
                    agent.kill()
                    agent.wait()


async def until(probe):
    """Through refusals too, since a busy machine can cost a lead its lease at any time."""
    async with asyncio.timeout(DEADLINE_S):
        while True:
            with suppress(StokerError):
                result = probe()
                if result := await result if asyncio.iscoroutine(result) else result:
                    return result
            await asyncio.sleep(0.05)


class Operator:
    def __init__(self, fleet, client, http):
        self.fleet, self.client, self.http = fleet, client, http

    def lead(self):
        view = self.client.view()
        return view.acting_lead if view.lead and not lead_problem(view) else None

    async def move_lead_to(self, node):
        async def moved():
            await self.client.promote(node)
            return (lead := self.lead()) and lead.lead == node and lead

        return await until(moved)

    async def new_key(self, **limits):
        secret, change = await self.client.accounts.create_key(KeyTerms("acme", **limits))
        for url in self.fleet.gateways:

            async def known(url=url):
                models = f"{url}/v1/models"
                async with self.http.get(models, headers=bearer(secret)) as keyed, self.http.get(models) as keyless:
                    return (keyed.status, keyless.status) == (200, 401)

            await until(known)
        return SimpleNamespace(id=change.key.id, secret=secret)

    async def run(self, key, body, gateway=0, queued=False):
        url = f"{self.fleet.gateways[gateway]}/client/v4/accounts/acme/ai/run/model?queueRequest={queued}"
        async with self.http.post(url, json=body, headers=bearer(key.secret)) as answer:
            return answer.status, (await answer.json())["result"]

    @asynccontextmanager
    async def traffic(self, key):
        """No request may fail."""
        statuses, stop = [], asyncio.Event()

        async def keep_asking():
            while not stop.is_set():
                statuses.append((await self.run(key, ITEM, len(statuses) % 2))[0])
                await asyncio.sleep(0.1)

        asking = asyncio.create_task(keep_asking())
        try:
            yield statuses
        finally:
            stop.set()
            await asking
        assert set(statuses) == {200}


@pytest.fixture
async def operator(fleet):
    async with connect(load_fleet(fleet.file)) as client, client.following(), aiohttp.ClientSession() as http:
        yield Operator(fleet, client, http)


@pytest.mark.parametrize("fate", ["promoted", "killed", "frozen"])
async def test_an_operation_queued_work_and_the_bill_outlast_the_lead(fleet, operator, fate):
    client = operator.client
    await until(lambda: all(node.status and node.status.recorder.first_at for node in client.view().nodes))
    before = await operator.move_lead_to("bare")
    key, began_at = await operator.new_key(), time.time()
    async with operator.traffic(key) as served:
        await client.queue.change(QueueChange(QueueVerb.THROTTLE, throttle=4))
        status, batch = await operator.run(key, {"requests": [ITEM] * ITEMS}, queued=True)
        assert status == 200

        async def progress(field):
            result = (await operator.run(key, {"request_id": batch["request_id"]}, gateway=1))[1] or {}
            return result.get("responses") or result.get(field)

        await until(lambda: progress("requests_done"))
        number = (await client.submit(Reload("model", f"after-{fate}"))).id
        lost_at = time.time()
        if fate == "promoted":
            await client.promote("front")
        else:
            fleet.agents["bare"].send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
        after = await until(lambda: (lead := operator.lead()) and lead.lead != "bare" and lead)
        print(f"{fate}: {after.lead} leads after {time.time() - lost_at:.1f} s")
        assert after.epoch > before.epoch
        with pytest.raises(StokerError, match="follows a later lead"):
            await client.link(after.lead).post("/v1/orders", Order(before.epoch, LEAD))
        await client.queue.change(QueueChange(QueueVerb.THROTTLE))
        assert [each["success"] for each in await until(lambda: progress("responses"))] == [True] * ITEMS
        operation = await until(lambda: (last := client.view().lead.operations[-1]).ended_at and last)
        assert (operation.id, operation.state) == (number, "done") and operation.ended_at > lost_at
        await operator.new_key()  # so the gateways have followed for keys too

        if fate == "killed":
            fleet.agents["bare"].wait()
            fleet.start("bare")
        fleet.agents["bare"].send_signal(signal.SIGCONT)
        await until(lambda: (s := client.link("bare").status) and s.epoch >= after.epoch and not (s.lead or s.queue))

    async def billed():
        return (await client.accounts.usage(UsageQuery(key=key.id))).total.requests >= ITEMS + len(served)

    await until(billed)
    assert (await client.accounts.usage(UsageQuery(key=key.id))).total.requests == ITEMS + len(served)
    texts = [entry.text for entry in await client.past.entries(Stretch(began_at, time.time()))]
    assert any("leads the fleet after bare" in text for text in texts)
    assert fate != "promoted" or any("promoted to lead by" in text for text in texts)
    frame = unpack((await client.past.moment(Seek(lost_at, forward=False))).frame, Frame)
    assert {node.id for node in nodes_of(frame) if node.status} >= {"front", "busy"}  # of the earlier lead's time


async def test_without_the_store_nobody_leads_and_serving_and_shared_limits_go_on(fleet, operator):
    client = operator.client
    await until(operator.lead)
    key, limited = await operator.new_key(), await operator.new_key(tokens_per_minute=5)
    async with operator.traffic(key):
        fleet.store.stop()
        try:
            await until(lambda: "Nobody leads: cannot use the store" in (lead_problem(client.view()) or ""))
            with pytest.raises(StokerError, match="nobody leads: cannot use the store"):
                await client.history(1)
            assert (await operator.run(limited, ITEM, gateway=0))[0] == 200  # and now it owes for minutes
            refusal = await asyncio.to_thread(fleet.run, "promote", "busy", "--yes")
            assert refusal.returncode == 1 and "Nobody leads" in refusal.stderr

            def leaderless():
                return [each for each in client.view().open_incidents if each.kind is IncidentKind.LEAD_DOWN]

            assert "the store cannot be used" in (await until(leaderless))[0].summary

            async def limited_elsewhere():
                """A request that is too long uses nothing, so this gateway's own count cannot refuse it."""
                status, _ = await operator.run(limited, ITEM | {"max_tokens": 10**6}, gateway=1)
                assert status in (400, 429)
                return status == 429

            await until(limited_elsewhere)
        finally:
            fleet.store.start()
        target = "busy" if (await until(operator.lead)).lead != "busy" else "front"
    promoted = await asyncio.to_thread(fleet.run, "promote", target, "--yes", "--json")
    assert (promoted.returncode, json.loads(promoted.stdout)["to"]) == (0, target)
    assert fleet.status()["lead"]["node"] == target
    await until(lambda: not leaderless())
