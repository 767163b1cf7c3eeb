"""`stoker apply`, with real agents that have no workers."""

import json
import os
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import pytest
from aiohttp import web

from stoker_agent.renewal import own_file
from stoker_agent.renewal.difference import check_reachable, plan_node
from stoker_agent.workers.record import Addition, Posting, WorkerRecord
from stoker_core.errors import StokerError
from stoker_core.launch import serving
from stoker_core.network import listen
from stoker_core.protocol import Role
from stoker_fleet.client.agent_link import AgentLink
from stoker_fleet.client.fleet_client import fleet_session
from stoker_fleet.fleet_file.files import load_fleet
from support.fleet import DEADLINE_S
from support.rack import TOKEN, Rack

FILE = """
version = 1
[[models]]
name = "m"
source = "some/model"
[[nodes]]
id = "a"
url = "http://127.0.0.1:7100"
[nodes.gateway]
url = "http://127.0.0.1:8000"
[[nodes.workers]]
id = "w"
role = "decode"
block_size = 16
"""
SECOND_NODE = '[[nodes]]\nid = "b"\nurl = "http://127.0.0.1:7101"\n'


def loaded(folder, text):
    (folder / "fleet.toml").write_text(text)
    return load_fleet(folder / "fleet.toml")


@pytest.mark.parametrize(
    ("old", "new", "change", "restarts", "ends_gateway"),
    [
        ('"decode"', '"prefill"', '~ nodes.a.workers.w.role: "decode" -> "prefill"', [], False),
        ("= 16", "= 32", "~ nodes.a.workers.w.block_size: unset -> 32", ["w", "added"], False),
        ("some/model", "some/other", '~ models.m.source: "some/model" -> "some/other"', ["w", "added"], False),
        (':8000"', ':8000"\nmax_waiting = 9', "~ nodes.a.gateway.max_waiting: 1024 -> 9", [], True),
        ("= 16\n", f"= 16\n{SECOND_NODE}", "+ nodes.b", [], False),
    ],
)
def test_a_plan_names_each_change_and_what_it_restarts(tmp_path, old, new, change, restarts, ends_gateway):
    posting = Posting("m", "some/model", None)
    records = {
        "w": WorkerRecord("m", posting),
        "added": WorkerRecord("", posting, addition=Addition("m", Role.MIXED, "cpu", "an operator")),
    }
    plan = plan_node(loaded(tmp_path, FILE), loaded(tmp_path, FILE.replace(old, new)), "a", records, ())
    assert (plan.changes, plan.restarts, plan.ends_gateway) == ([change], restarts, ends_gateway)
    assert not (plan.starts or plan.stops or plan.leaves)


@pytest.mark.parametrize(("old", "new"), [("version = 1", 'version = 1\nstate_dir = "x"'), ("7100", "7200")])
def test_what_would_strand_a_node_is_refused(tmp_path, old, new):
    with pytest.raises(StokerError, match="cannot change one node at a time"):
        check_reachable(loaded(tmp_path, FILE), loaded(tmp_path, FILE.replace(old, new)), "a")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= 16", '= 16\nkv_host = "900TiB"', "overcommit this host's RAM"),
        ("version = 1", 'version = 1\nstore = "postgresql://u@db/d"\nstore_password_file = "absent"', "absent"),
        ("version = 1", 'version = 2\ntrusted_networks = ["10.0.1.0/24"]', "trusted_networks does not cover"),
    ],
)
def test_a_file_that_the_next_agent_could_not_start_with_is_refused(tmp_path, monkeypatch, old, new, message):
    bound = SimpleNamespace(getsockname=lambda: ("10.0.0.1", 1))  # as if its url had a name for that address
    monkeypatch.setattr(own_file, "listen", lambda _: nullcontext(bound))
    running = loaded(tmp_path, FILE)
    own_file.check_can_start(running, running, "a")
    with pytest.raises(StokerError, match=message):
        own_file.check_can_start(running, loaded(tmp_path, FILE.replace(old, new)), "a")


def test_a_replaced_file_keeps_its_owner_and_mode(tmp_path):
    (path := tmp_path / "fleet.toml").write_text(FILE)
    owner = (1234, 1234) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    path.chmod(0o640)
    own_file.OwnFile(path).replace(FILE + SECOND_NODE)
    for saved in map(os.stat, (path, f"{path}.previous")):
        assert (saved.st_uid, saved.st_gid, saved.st_mode & 0o777) == (*owner, 0o640)


@pytest.mark.full
async def test_the_trial_of_installed_code_runs_nothing_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "fleet.toml").write_text("version = 9")
    (tmp_path / "msgspec.py").write_text("raise SystemExit('a stray module')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StokerError, match="its version is 9"):
        await own_file.check_installed_code(tmp_path / "fleet.toml")


async def test_an_agent_of_another_protocol_is_named_as_such():
    async def status(_):
        return web.Response(body=msgspec.json.encode({"protocol": 2, "workers": "in another shape"}))

    app = web.Application()
    app.router.add_get("/v1/status", status)
    with listen("127.0.0.1") as listener:
        async with serving(app, listener), fleet_session(TOKEN) as session:
            link = AgentLink("a", f"http://127.0.0.1:{listener.getsockname()[1]}", session)
            await link.refresh()
    assert "version 2 of the agents' protocol" in link.error and "upgrade this Stoker" in link.error


@pytest.mark.full
def test_apply_reaches_each_host_and_names_those_that_it_cannot(tmp_path):
    with Rack(tmp_path, ["a", "b", "lost"]) as rack:
        rack.start("a", "b")
        first_text = rack.file.read_text()

        rack.settings["webhooks"] = [{"format": "slack", "url_file": "only-on-b"}]
        (tmp_path / "b" / "only-on-b").write_text("http://127.0.0.1:9/hook")
        refused = rack.run("apply", "--yes")
        assert refused.returncode == 1 and "nothing was changed: a: cannot read" in refused.stderr
        assert (tmp_path / "b" / "fleet.toml").read_text() == first_text

        del rack.settings["webhooks"]
        rack.settings["name"] = "renamed"
        (obstacle := tmp_path / "b" / "fleet.toml.previous").mkdir()
        stopped = rack.run("apply", "--yes")
        assert stopped.returncode == 1 and "b: cannot write" in stopped.stderr and "Not touched: a" in stopped.stderr
        assert {(tmp_path / node / "fleet.toml").read_text() for node in "ab"} == {first_text}
        obstacle.rmdir()
        result = rack.run("apply", "--yes", "--json")
        report = json.loads(result.stdout)
        assert result.returncode == 1 and [*report["unreachable"]] == ["lost"]
        assert report["changes"] == ['~ name: "fleet" -> "renamed"']
        assert [step["node"] for step in report["steps"]] == ["b", "a"]
        for node in "ab":
            assert (tmp_path / node / "fleet.toml").read_text() == rack.file.read_text()
            assert (tmp_path / node / "fleet.toml.previous").read_text() == first_text
            assert any("renamed" in event.text and event.actor for event in rack.status(node).events)

        (tmp_path / "lost").mkdir()
        (tmp_path / "lost" / "token").write_text(rack.folder.joinpath("token").read_text())
        (missed := tmp_path / "lost" / "fleet.toml").write_text(first_text)
        os.utime(missed, (0, (tmp_path / "a" / "fleet.toml.previous").stat().st_mtime - 60))
        assert "older fleet file" not in rack.run("status").stdout
        rack.start("lost")
        assert "! lost runs an older fleet file than a: run `stoker apply`" in rack.run("status").stdout
        rack.agents["lost"].send_signal(signal.SIGINT)
        rack.agents["lost"].wait(DEADLINE_S)

        del rack.nodes["b"], rack.nodes["lost"]
        assert "b: drained and stopped" in rack.run("apply", "--dry-run").stdout
        assert rack.agents["b"].poll() is None
        assert "lost: does not answer, and is forgotten" in rack.change("apply").stdout
        assert rack.agents["b"].wait(DEADLINE_S) == 0
        assert "runs this file" in rack.run("apply").stdout
        rack.agents["a"].send_signal(signal.SIGINT)  # it is still the process that was started
        assert rack.agents["a"].wait(DEADLINE_S) == 0
