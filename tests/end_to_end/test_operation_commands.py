"""Each fleet operation through the real `stoker` command, on a simulated fleet with two models."""

import asyncio
import json
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from stoker_fleet.client.fleet_client import connect
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.operation import Scale
from support.fleet import DEADLINE_S, Family, Fleet, eventually

pytestmark = pytest.mark.full

FLEET_FILE = """
version = 1
simulation = {{ slowdown = 0.1 }}
models = [{{ name = "chat", source = "v1" }}, {{ name = "code", source = "c1" }}]

[[nodes]]
id = "node-0"
url = "http://127.0.0.1:{0}"
gateway = {{ url = "http://127.0.0.1:{1}" }}
workers = [
    {{ id = "a", model = "chat", role = "prefill", device = "cuda:0" }},
    {{ id = "b", model = "chat", role = "decode", device = "cuda:1" }},
    {{ id = "c", model = "chat", role = "decode", device = "cuda:2" }},
    {{ id = "d", model = "code", role = "mixed", device = "cuda:3" }},
]
"""
CHAT = ("--name", "chat")


@pytest.fixture
def fleet(tmp_path):
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    file = tmp_path / "fleet.toml"
    file.write_text('state_dir = "."' + FLEET_FILE.format(*ports))
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_text("a-token-for-this-test-only\n")
    with Family() as family:
        agent = family.start("agent", "--fleet", file)
        fleet = Fleet(file, family, f"http://127.0.0.1:{ports[1]}")
        with fleet.client:
            fleet.wait_until_routed(4)
            yield fleet
        agent.terminate()
        agent.wait(DEADLINE_S)


def done(fleet, *arguments):
    result = fleet.run(*arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def refused(fleet, *arguments, status=1):
    result = fleet.run(*arguments)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    return result.stderr


@contextmanager
def waiting(fleet, *arguments):
    with fleet.family.start(
        *arguments, "--fleet", fleet.file, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, phrase):
    for line in process.stdout:
        print(line, end="")  # for the report, should the phrase never come
        if phrase in line:
            return
    pytest.fail(f"it ended without {phrase!r}: {process.stderr.read()}")


def test_pools_are_rebalanced_scaled_and_moved(fleet):
    split = ("rebalance", "--prefill", 2, "--decode", 1)
    assert "several models" in refused(fleet, *split, status=2)
    assert "add --yes" in refused(fleet, *split, *CHAT)
    assert "3" in refused(fleet, "rebalance", "--prefill", 9, "--decode", 9, *CHAT, "--yes")
    assert done(fleet, *split, *CHAT, "--dry-run", "--json")["operation"] is None

    done(fleet, "pin", "b", "--yes")
    assert done(fleet, *split, *CHAT, "--yes").startswith("SIMULATED")
    assert done(fleet, "scale", 4, "--role", "mixed", *CHAT, "--yes", "--json")["operation"]["state"] == "done"
    assert "--confirm code" in refused(fleet, "move", "d", "--to", "chat", "--yes")
    done(fleet, "move", "a", "--to", "code", "--yes")
    done(fleet, "autopilot", "off", "--yes")

    status = fleet.status()
    workers = {each["id"]: each for each in status["workers"]}
    (added,) = workers.keys() - set("abcd")
    assert [workers[name]["role"] for name in ("b", "c", added)] == ["decode", "prefill", "mixed"]
    assert (workers["a"]["model"], workers["b"]["pin"]) == ("code", "pinned")
    assert (status["autopilot"], status["simulated"], status["operations"]) == ("off", True, [])
    history = done(fleet, "operations", "--json")["operations"]
    assert [each["change"]["kind"] for each in history] == ["rebalance", "scale", "move"]
    assert all("@" in each["actor"] for each in history)


def test_weights_are_reloaded_and_rolled_back_and_bad_ones_are_refused(fleet):
    assert "such as 10%" in refused(fleet, "reload", "v2", "--canary", "10", *CHAT, status=2)
    assert "Longest of each phase" in done(fleet, "reload", "v2", *CHAT, "--yes")
    failure = refused(fleet, "reload", "v3-nan", *CHAT, "--yes")
    record = done(fleet, "operations", 2, "--json")
    assert record["state"] == "failed" and record["cause"] in failure
    assert "already ended" in refused(fleet, "cancel", 2, "--yes")
    assert "no operation #7" in refused(fleet, "operations", 7)

    done(fleet, "rollback", *CHAT, "--yes")
    status = fleet.status()
    chat = status["models"][0]
    assert (chat["current"]["source"], chat["previous"]["source"], chat["candidate"]) == ("v1", "v2", None)
    assert {each["version"] for each in status["workers"] if each["model"] == "chat"} == {chat["current"]["id"]}


def test_waiting_outlasts_the_lead_and_only_cancel_stops_an_operation(fleet):
    with waiting(fleet, "reload", "v2", "--canary", "10%", "--canary-for", 600, *CHAT, "--yes") as first:
        read_until(first, "[1/")
        first.send_signal(signal.SIGINT)
        assert "`stoker cancel 1`" in first.stderr.read() and first.wait(DEADLINE_S) == 130

    with waiting(fleet, "operations", "--follow") as second:
        read_until(second, "[1/")
        done(fleet, "fault", "agent-crash", "node-0", "--yes")
        read_until(second, "The lead (node-0) is down")
        read_until(second, "The lead is back")
        assert done(fleet, "cancel", 1, "--yes", "--json")["operation"]["state"] == "cancelled"
        assert "#1 was cancelled by" in second.stderr.read() and second.wait(DEADLINE_S) == 1
    eventually(lambda: fleet.status()["models"][0]["candidate"] is None)


def test_two_models_that_grow_at_once_get_their_own_gpus_and_one_scaled_to_none_keeps_its_version(fleet):
    async def grow_both():
        async with connect(load_fleet(fleet.file)) as client:
            await asyncio.gather(client.submit(Scale("chat", 5)), client.submit(Scale("code", 3)))

    asyncio.run(grow_both())
    eventually(lambda: not fleet.status()["operations"])
    workers = fleet.workers().values()
    assert (len({each["device"] for each in workers}), sum(each["model"] == "code" for each in workers)) == (8, 3)

    version = fleet.workers()["d"]["version"]
    done(fleet, "scale", 0, "--name", "code", "--confirm", "code")
    stored = {each["id"]: each for each in done(fleet, "models", "--json")["stores"][0]["versions"]}
    assert stored[version]["needed_by"] == ["node-0"]
