"""A real agent and gateway, with simulated workers, whose PostgreSQL crashes while the queue is busy."""

import json
import signal
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress

import pytest
import tomli_w

from stoker_core.auth import bearer
from support.fleet import DEADLINE_S, Family, Fleet, eventually
from support.own_fleet import free_url
from support.postgres import Postgres

pytestmark = pytest.mark.full
KEY, BATCHES, ITEMS = "the-key-of-this-test", 4, 25
ITEM = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


def ask(fleet, body, queued=False):
    """None if it is unavailable."""
    url = f"{fleet.url}/client/v4/accounts/acme/ai/run/model?queueRequest={queued}"
    request = urllib.request.Request(url, json.dumps(body).encode(), bearer(KEY))
    try:
        with urllib.request.urlopen(request, timeout=DEADLINE_S) as response:
            return json.load(response)["result"]
    except urllib.error.HTTPError as error:
        with error:
            assert error.code >= 500, error.read()


def ask_lead(fleet, path, body):
    with suppress(urllib.error.HTTPError):
        return [fleet.ask_agent("node-0", path, body)]


def test_no_acknowledged_item_is_lost_or_billed_twice_and_other_requests_go_on(tmp_path):
    (tmp_path / "token").write_text("the-token-of-this-test")
    (tmp_path / "keys").write_text(KEY)
    gateway = {"url": free_url("127.6.9.1"), "api_keys_file": "keys"}
    with Postgres() as server, Family() as family:
        settings = {
            "version": 1,
            "state_dir": ".",
            "store": server.new_database(),
            "simulation": {"slowdown": 0.1},
            "models": [{"name": "model", "source": "v1"}],
            "nodes": [{"id": "node-0", "url": free_url("127.6.9.2"), "gateway": gateway, "workers": [{"id": "w"}]}],
        }
        (tmp_path / "fleet.toml").write_text(tomli_w.dumps(settings))
        agent = family.start("agent", "--fleet", tmp_path / "fleet.toml", stderr=subprocess.DEVNULL)
        fleet = Fleet(tmp_path / "fleet.toml", family, gateway["url"], api_key=KEY)
        fleet.client.close()
        fleet.wait_until_routed(1)

        def change(**body):
            eventually(lambda: ask_lead(fleet, "/v1/queue/change", {"actor": "a test", **body}), "a lead")

        def submit():
            return eventually(lambda: ask(fleet, {"requests": [ITEM] * ITEMS}, queued=True))["request_id"]

        change(verb="throttle", throttle=1)
        batches = [submit() for _ in range(BATCHES)]
        eventually(lambda: fleet.metric("stoker_queue_attempts_total", ending="succeeded") >= 2)
        server.stop()
        assert fleet.metric("stoker_queue_attempts_total", ending="succeeded") < len(batches) * ITEMS
        assert ask(fleet, ITEM)["response"] and ask(fleet, {"request_id": batches[0]}) is None
        eventually(lambda: "cannot use the store" in json.dumps(fleet.ask_agent("node-0", "/v1/status")))
        server.start()
        change(verb="throttle", throttle=100)
        for batch in batches:
            responses = eventually(lambda batch=batch: (ask(fleet, {"request_id": batch}) or {}).get("responses"))
            assert [each["success"] for each in responses] == [True] * ITEMS

        def bill():
            total = (ask_lead(fleet, "/v1/read/usage", {}) or [{}])[0].get("total", {})
            is_whole = total.get("requests", 0) > BATCHES * ITEMS
            return is_whole and (total["queued_requests"], total["requests"], total["output_tokens"])

        assert eventually(bill) == (BATCHES * ITEMS, BATCHES * ITEMS + 1, 4 * (BATCHES * ITEMS + 1))
        agent.send_signal(signal.SIGINT)
        assert agent.wait(DEADLINE_S) == 0
