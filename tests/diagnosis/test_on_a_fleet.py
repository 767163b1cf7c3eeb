"""Faults of a SIMULATED fleet, found by its real lead with no console open, and mended by `stoker incidents fix`."""

import json
import random

import pytest

from support.arrivals import repeating
from support.fleet import eventually, simulated_fleet
from support.streams import do

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    flags = ("--kv-disk", "64GiB", "--kv-device", "4GiB", "--autopilot", "off", "--ttft-ms", 9e4, "--max-wait", 120)
    with simulated_fleet(tmp_path_factory.mktemp("fleet"), 24, *flags) as fleet:
        yield fleet


def clients(fleet, count, prompt_tokens):
    def ask(_):
        fleet.client.completions.create(
            model="model", prompt=random.choices(range(300, 900), k=prompt_tokens), max_tokens=4
        )

    return repeating(ask, count, 0.1)


def still_open(fleet):
    return [each for each in fleet.ask_agent("node-0", "/v1/status")["incidents"] if each["closed_at"] is None]


def opened(fleet, kind, subject):
    def found():
        return [each for each in still_open(fleet) if (each["kind"], each["subject"]) == (kind, subject)]

    (incident,) = eventually(found, f"{kind} of {subject}")
    assert incident["evidence"] and incident["cause"] and incident["impact"] and incident["remedy"]["text"]
    assert any("injected" in event["text"] for event in incident["changed_before"])
    return incident


def test_unrelated_faults_are_an_incident_each_and_each_fix_closes_its_own(fleet):
    with clients(fleet, 4, 300):
        eventually(lambda: fleet.metric("stoker_requests_total") > 40)
        fleet.fault("leak", "worker-20")
        fleet.fault("full-disk", "worker-2")
        fleet.fault("stall", "worker-1")
        found = [
            opened(fleet, "stalled_worker", "worker-1"),
            opened(fleet, "leaked_leases", "worker-20"),
            opened(fleet, "full_disk", "node-0"),
        ]
        assert len(still_open(fleet)) == len(found)
        assert "Nothing was changed" in fleet.run("incidents", "fix", found[0]["id"], "--dry-run").stdout
        for incident in found:
            assert incident["subject"] in do(fleet, "incidents", "fix", incident["id"])
        eventually(lambda: not still_open(fleet), "them to close")
    late = fleet.run("incidents", "fix", found[0]["id"], "--yes")
    assert late.returncode == 1 and "has closed" in late.stderr


def test_a_lost_node_is_one_incident_that_takes_a_person(fleet):
    fleet.fault("stall", "worker-23")
    fleet.fault("lost-node", "node-2")
    incident = opened(fleet, "lost_node", "node-2")
    assert (incident["severity"], len(incident["workers"]), len(still_open(fleet))) == ("critical", 8, 1)
    refused = fleet.run("incidents", "fix", incident["id"], "--yes")
    assert refused.returncode == 1 and "stoker agent --node node-2" in refused.stderr
    fleet.fault("clear", "node-2")
    eventually(lambda: not still_open(fleet), "it to close")
    (listed, *_) = json.loads(fleet.run("incidents", "--json").stdout)["incidents"]
    assert listed["id"] == incident["id"] and listed["closed_at"] > listed["opened_at"]


def test_a_slow_path_is_blamed_on_its_node_and_a_cordon_closes_it(fleet):
    fleet.wait_until_routed(24)
    fleet.fault("slow-transfers", "node-1")
    with clients(fleet, 6, 2000):
        incident = opened(fleet, "slow_transfer", "node-1")
        assert "Cordon node-1" in do(fleet, "incidents", "fix", incident["id"])
        eventually(lambda: not still_open(fleet), "it to close")
