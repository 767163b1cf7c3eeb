"""Real agents and gateways, whose lead is moved by the manual's steps: to another node, and into PostgreSQL."""

import json
import os
import re
import signal
import urllib.error
import urllib.request
from contextlib import suppress

import pytest

from stoker_console.cli.read import status_json
from stoker_core.auth import bearer
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.fleet_file.files import load_fleet
from support.fleet import DEADLINE_S, eventually, on_its_own_loop, stoker
from support.rack import Rack

pytestmark = pytest.mark.full

QUEUE_PATH = "/client/v4/accounts/acme/ai/run/model?queueRequest=true"
ITEM = {"prompt": "Once", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


def on_host(rack, node, *arguments):
    return stoker(*arguments, "--fleet", rack.folder / node / "fleet.toml")


def done(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def end_agents(rack, *nodes):
    for node in nodes:
        rack.agents[node].send_signal(signal.SIGTERM)
        rack.agents[node].wait(DEADLINE_S)


def give_every_host_the_file(rack):
    rack.save()
    for node in rack.nodes:
        (rack.folder / node / "fleet.toml").write_text(rack.file.read_text())


def lead_of(rack):
    return status_json(on_its_own_loop(read_fleet(load_fleet(rack.file))))["lead"]


def call(rack, path, body, secret):
    """Through b's gateway. The status is None while that is away."""
    url = rack.nodes["b"]["gateway"]["url"] + path
    request = urllib.request.Request(url, body and json.dumps(body).encode(), bearer(secret))
    with suppress(OSError):
        try:
            with urllib.request.urlopen(request, timeout=DEADLINE_S) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, None
    return None, None


def test_the_steps_that_promote_prints_move_the_lead_with_all_that_it_kept(tmp_path, tiny_model):
    def complete():
        return call(rack, "/v1/completions", {"model": "model", **ITEM}, secret)[0]

    def billed():
        return json.loads(done(rack.run("usage", "--json")))["total"]["requests"]

    with Rack(tmp_path, ["a", "b"], tiny_model) as rack:
        rack.nodes["a"]["workers"] = [{"id": "w", "device": "cpu", "threads": 1, "kv_device": "8MiB"}]
        rack.nodes["b"]["gateway"] = {"url": rack.new_url()}
        rack.start("a", "b")
        secret = rack.change("keys", "create", "ana").stdout.strip()
        eventually(lambda: rack.is_healthy("b"), "the gateway")
        gateway_pid = rack.status("b").gateway.pid
        worker_pid, epoch = rack.status("a").workers[0].pid, lead_of(rack)["epoch"]
        steps = rack.run("promote", "b").stderr
        order = re.findall(r'SIGTERM|stoker backup|lead = "b"|stoker restore|start the agents', steps)
        assert order == ["SIGTERM", "stoker backup", 'lead = "b"', "stoker restore", "start the agents"]

        rack.change("queue", "pause")
        assert complete() == 200
        batch = call(rack, QUEUE_PATH, {"requests": [ITEM]}, secret)[1]["result"]["request_id"]
        end_agents(rack, "a", "b")
        assert complete() == 200
        done(on_host(rack, "a", "backup", tmp_path / "saved"))
        rack.settings["lead"] = "b"
        give_every_host_the_file(rack)
        done(on_host(rack, "b", "restore", tmp_path / "saved", "--yes"))
        rack.start("a", "b")

        eventually(lambda: (lead := lead_of(rack))["epoch"] > epoch and not lead["problem"], "the new lead")
        assert lead_of(rack)["node"] == "b" and rack.status("a").lead is None
        assert rack.status("a").workers[0].pid == worker_pid
        eventually(lambda: rack.status("b").gateway.pid not in (None, gateway_pid), "a gateway that knows the new lead")
        rack.change("queue", "resume")

        def answers():
            answer = call(rack, QUEUE_PATH, {"request_id": batch}, secret)[1]
            return answer and answer["result"].get("responses")

        assert [each["success"] for each in eventually(answers, "the batch")] == [True]
        assert complete() == 200 and call(rack, "/v1/models", None, "a-key-that-nobody-has")[0] == 401
        assert eventually(lambda: (count := billed()) >= 4 and count, "the usage") == 4


def test_a_store_is_not_led_from_until_it_has_the_data_and_then_lists_its_members(tmp_path):
    from support.postgres import shared_server

    def store_errors():
        errors = [rack.status(node).leadership.store_error for node in "ab"]
        return all(errors) and errors

    def members():
        return {each["id"]: each for each in json.loads(done(rack.run("store", "members", "--json")))["members"]}

    with Rack(tmp_path, ["a", "b"]) as rack:
        rack.nodes["b"]["gateway"] = {"url": rack.new_url()}
        rack.start("a")
        secret = rack.change("keys", "create", "ana").stdout.strip()
        end_agents(rack, "a")
        rack.settings["store"] = shared_server().new_database()
        rack.settings["lead"] = "b"
        rack.save()
        (tmp_path / "a" / "fleet.toml").write_text(rack.file.read_text())
        rack.start("a")
        rack.start("b")  # which is new, so its gateway has never had the keys
        of_a, of_b = eventually(store_errors, "both agents to hold")
        assert "`stoker store migrate --node a`" in of_a and "waits for a" in of_b
        assert lead_of(rack)["problem"] in (f"Nobody leads: {of_a}", f"Nobody leads: {of_b}")
        assert eventually(lambda: call(rack, "/v1/models", None, "a-key-that-nobody-has")[0]) == 503

        end_agents(rack, "a")
        done(on_host(rack, "a", "store", "migrate", "--node", "a", "--yes"))
        rack.start("a")
        eventually(lambda: call(rack, "/v1/models", None, secret)[0] == 200, "the key")
        assert call(rack, "/v1/models", None, "a-key-that-nobody-has")[0] == 401

        before = members()
        assert {node: (each["url"], each["flags"]) for node, each in before.items()} == {
            node: (each["url"], []) for node, each in rack.nodes.items()
        }
        del rack.nodes["b"], rack.settings["lead"]
        assert re.search(r"^b .*not in this fleet file, runs another", done(rack.run("store", "members")), re.MULTILINE)
        rack.change("apply", "--settle", 0)
        assert rack.agents["b"].wait(DEADLINE_S) == 0
        after = eventually(lambda: (found := members())["a"]["flags"] == [] and found, "a's report")
        assert [*after] == ["a"] and after["a"]["joined_at"] == before["a"]["joined_at"]


def test_an_agent_reads_its_fleet_file_from_a_pipe(tmp_path):
    with Rack(tmp_path, ["a"]) as rack:
        rack.settings |= {"token_file": str(tmp_path / "token"), "state_dir": str(tmp_path / "state")}
        rack.save()
        reading, writing = os.pipe()
        os.write(writing, rack.file.read_bytes()), os.close(writing)
        agent = rack.agents["a"] = rack.family.start("agent", "--fleet", f"/dev/fd/{reading}", pass_fds=[reading])
        os.close(reading)
        eventually(lambda: agent.poll() is not None or rack.status("a"), "the agent")
        assert agent.poll() is None
        for command in ("apply", "upgrade"):
            assert "is not an ordinary file" in rack.run(command, "--yes").stderr
