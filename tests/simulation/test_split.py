"""A migration from one model to another, on a simulated fleet with a real gateway."""

import asyncio
import json
import os
from contextlib import asynccontextmanager

import msgspec
import pytest

from stoker_console.cli.read import status_json
from stoker_core.errors import StokerError
from stoker_core.tls import TLS_VARIABLE
from stoker_fleet.client.fleet_client import connect
from stoker_fleet.session import fleet_session
from stoker_fleet.split import SPLITS_PATH, SplitChange
from stoker_fleet.split_view import compare, splits_of
from support.fleet import stoker
from support.secure_fleet import TOKEN, simulating, until, write_fleet

HOST = f"127.{7 + os.getpid() % 200}.31.1"
SESSIONS = [f"session-{number}" for number in range(40)]


@pytest.fixture
def config(tmp_path, monkeypatch):
    models = [
        {"name": "chat", "source": "v1", "split": {"to": "next", "percent": 25}},
        {"name": "next", "source": "v2"},
    ]
    workers = [[{"id": "new", "model": "next"}], [{"id": "old", "model": "chat"}]]
    config = write_fleet(tmp_path, HOST, workers, models=models, simulation={"slowdown": 0.05})
    monkeypatch.setenv(TLS_VARIABLE, msgspec.json.encode(config.tls).decode())
    return config


class Migration:
    def __init__(self, config, client, http):
        self.client, self.http, self.url = client, http, config.nodes[0].gateway.url

    async def post(self, path, body, **headers):
        async with self.http.post(self.url + path, json=body, headers=headers) as response:
            assert response.status in (200, 202), await response.text()
            return await response.json(), response.headers

    async def worker_for(self, session):
        body = {"model": "chat", "prompt": "the river", "max_tokens": 4}
        answer, headers = await self.post("/v1/completions", body, **{"x-session-affinity": session})
        assert answer["model"] == "chat"
        return headers["x-stoker-decode"]

    async def gone_over(self):
        workers = await asyncio.gather(*map(self.worker_for, SESSIONS))
        return {session for session, worker in zip(SESSIONS, workers, strict=True) if worker == "new"}

    async def gateway_reports(self, holds):
        async def probe():
            return any(each.report and holds(each.report) for each in (await self.client.refresh()).gateways)

        await until(probe)

    async def wait_until_followed(self):
        """Each change starts the tallies afresh, which shows that the gateway has it."""
        await self.gateway_reports(lambda report: not report.splits)


@asynccontextmanager
async def migrating(config):
    async with simulating(config), connect(config) as client, fleet_session(TOKEN, config.tls) as http:
        migration = Migration(config, client, http)
        await migration.gateway_reports(lambda report: len(report.workers) == 2)
        yield migration


@pytest.mark.full
async def test_a_name_goes_over_step_by_step_and_outlives_its_own_workers(config, tmp_path):
    async def command(*arguments):
        result = await asyncio.to_thread(stoker, "split", *arguments, "--fleet", tmp_path / "fleet.toml")
        assert result.returncode == 0, result.stderr
        return result.stdout

    async with migrating(config) as fleet:
        client = fleet.client
        first = await fleet.gone_over()
        assert 0 < len(first) < 20 and await fleet.gone_over() == first
        await fleet.gateway_reports(lambda report: sum(side.completed for side in report.splits) == 80)
        (shown,) = json.loads(await command("--json"))["splits"]
        assert (shown["new"]["completed"], shown["new"]["engine"]) == (2 * len(first), "stoker")
        assert (shown["old"]["completed"], shown["old"]["mean_output_tokens"]) == (80 - 2 * len(first), 4)
        async with fleet.http.get(f"{fleet.url}/metrics") as response:
            counted = [
                line for line in (await response.text()).splitlines() if line.startswith("stoker_requests_total")
            ]
        assert {line.split('model="')[1][:4] for line in counted if float(line.split()[-1])} == {"chat"}

        assert "Send 70% of the requests for chat to next" in await command("chat", "70%", "--yes")
        status = ["status", "--fleet", tmp_path / "fleet.toml"]
        assert "split of chat: 70% to next" in (await asyncio.to_thread(stoker, *status)).stdout
        assert status_json(await client.refresh())["splits"] == [{"model": "chat", "to": "next", "percent": 70}]
        for node in (await client.refresh()).nodes:
            assert any("split of chat set: 70% to next" in each.text and each.actor for each in node.status.events)
        await fleet.wait_until_followed()
        assert first < await fleet.gone_over() < set(SESSIONS)

        with pytest.raises(StokerError, match="splits do not chain"):
            await client.set_split("next", "chat", 10)
        with pytest.raises(StokerError, match="a later change"):
            await client.link("node-0").post(SPLITS_PATH, SplitChange("chat", "next", 5, serial=1))

        # Only the node with no gateway and no lead hears of this one.
        await fleet.gateway_reports(lambda report: report.splits)
        serial = splits_of(await client.refresh())["chat"].serial + 1
        await client.link("node-1").post(SPLITS_PATH, SplitChange("chat", "next", 100, serial))
        await fleet.wait_until_followed()
        assert await fleet.gone_over() == set(SESSIONS)

    without_old = msgspec.structs.replace(config.nodes[1], workers=())
    config = msgspec.structs.replace(config, nodes=(config.nodes[0], without_old))
    async with simulating(config), connect(config) as client, fleet_session(TOKEN, config.tls) as http:
        fleet = Migration(config, client, http)
        await fleet.gateway_reports(lambda report: report.workers)
        assert await fleet.gone_over() == set(SESSIONS)
        assert (await fleet.post("/tokenize", {"model": "chat", "prompt": "the river"}))[0]["count"] > 0
        async with http.get(f"{fleet.url}/health") as response:
            assert response.status == 200

        run = "/client/v4/accounts/any/ai/run/chat"
        queued, _ = await fleet.post(f"{run}?queueRequest=true", {"requests": [{"prompt": "a", "max_tokens": 4}] * 3})

        async def results():
            return (await fleet.post(run, {"request_id": queued["result"]["request_id"]}))[0]["result"].get("responses")

        assert [each["success"] for each in await until(results)] == [True] * 3
        await fleet.gateway_reports(lambda report: sum(side.completed for side in report.splits) >= len(SESSIONS))
        view = await client.refresh()
        comparison = compare(view, splits_of(view)["chat"])
        assert (comparison.split.percent, comparison.new.traffic.completed) == (100, len(SESSIONS))
