"""A simulated fleet in a real process, with no console open, pages a webhook on loopback; commands do the rest."""

import json
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from support.fleet import DEADLINE_S, Family, Fleet, eventually
from support.webhook_receiver import receiver

pytestmark = pytest.mark.full

TOKEN = "the-fleets-own-token"
SURFACE = {"id", "kind", "subject", "summary", "opened_at", "closed_at", "remedy"}


@contextmanager
def paging_fleet(directory, hook):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(4)]
    text = 'version = 1\nname = "night"\nstate_dir = "."\n[simulation]\nslowdown = 0.3\n[[models]]\nsource = "v1"\n'
    text += '[[webhooks]]\nurl_file = "hook"\n'
    for number in range(3):
        text += f'[[nodes]]\nid = "node-{number}"\nurl = "http://127.0.0.1:{ports[number]}"\n'
        text += f'[nodes.gateway]\nurl = "http://127.0.0.1:{ports[3]}"\n' * (number == 1)
        text += f'[[nodes.workers]]\nid = "w-{number}"\n'
    (directory / "fleet.toml").write_text(text)
    (directory / "token").write_text(TOKEN)
    (directory / "hook").write_text(hook.url)
    with Family() as family:
        process = family.start("agent", "--fleet", directory / "fleet.toml")
        fleet = Fleet(directory / "fleet.toml", family, f"http://127.0.0.1:{ports[3]}", process)
        with fleet.client:
            fleet.wait_until_routed(3)
            yield fleet
        process.send_signal(signal.SIGTERM)
        assert process.wait(DEADLINE_S) == 0


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    with receiver() as hook, paging_fleet(tmp_path_factory.mktemp("night"), hook) as fleet:
        yield fleet, hook
    assert TOKEN not in "".join(f"{each.headers}{each.body}" for each in hook.received)
    assert not any("s3cr3t" in path.read_text() for path in fleet.file.parent.rglob("*.log"))


def paged(hook, event, kind):
    def found():
        return [each for each in hook.taken if (each["event"], each["incident"]["kind"]) == (event, kind)]

    return eventually(found, f"the {event} of {kind}")[0]


def answer(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_stall_is_paged_then_triaged_and_fixed_from_the_command_line(night):
    fleet, hook = night
    assert answer(fleet.run("incidents", "--json"))["incidents"] == hook.taken == []
    fleet.fault("crash-loop", "w-2")
    opening = paged(hook, "open", "crash_loop")
    name = opening["incident"]["id"]
    assert (
        opening["simulated"] and opening["text"].startswith("[SIMULATED ") and opening["incident"]["subject"] == "w-2"
    )

    refused = fleet.run("incidents", "ack", name)
    assert refused.returncode == 1 and "add --yes" in refused.stderr
    answer(fleet.run("incidents", "ack", name, "--yes", "--json"))
    answer(fleet.run("incidents", "note", name, " -v looks [/red]", "--yes", "--json"))
    (listed,) = answer(fleet.run("incidents", "--json"))["incidents"]
    assert listed.keys() >= SURFACE and isinstance(listed["remedy"], str) and listed["closed_at"] is None
    assert listed["acknowledged_by"] and [note["text"] for note in listed["notes"]] == ["-v looks [/red]"]
    assert "-v looks [/red]" in fleet.run("incidents", name).stdout
    said = answer(fleet.run("logs", "w-2", "--grep", "DOWN, restarting", "-n", 2, "--json"))["lines"]
    assert [(line["node"], line["source"]) for line in said] == [("node-2", "agent")] * 2

    fleet.fault("clear", "w-2")
    answer(fleet.run("incidents", "fix", name, "--yes", "--json"))  # it skips the pause before the next try
    assert paged(hook, "resolve", "crash_loop")["key"] == opening["key"]


def test_a_dead_lead_is_paged_by_another_agent_and_commands_work_without_it(night):
    fleet, hook = night
    follower = fleet.family.start("logs", "node-1", "-f", "--json", "--fleet", fleet.file, stdout=subprocess.PIPE)
    with follower.stdout:
        assert json.loads(follower.stdout.readline())["node"] == "node-1"
        answer(fleet.run("fault", "lost-node", "node-0", "--yes", "--json"))
        incident = paged(hook, "open", "lead_down")["incident"]
        assert incident["subject"] == "node-0" and incident["reported_by"] in ("node-1", "node-2")
        fleet.ask_agent("node-1", "/v1/actions", {"verb": "pin", "node": "node-1", "worker": "w-1"})
        assert any("pin asked for" in json.loads(line)["text"] for line in follower.stdout)
        follower.send_signal(signal.SIGINT)
        assert follower.wait(DEADLINE_S) == 0

    listing = fleet.run("incidents", "--open")
    assert incident["id"] in listing.stdout and "did not answer" in listing.stderr and listing.returncode == 0
    answer(fleet.run("incidents", "test-page", "--yes", "--json"))
    paged(hook, "test", "test")
    answer(fleet.run("fault", "clear", "--yes", "--json"))
    paged(hook, "resolve", "lead_down")
    assert [each["event"] for each in hook.taken if each["incident"]["kind"] == "lead_down"] == ["open", "resolve"]
