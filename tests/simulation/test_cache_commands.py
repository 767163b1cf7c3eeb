"""`stoker cache` and `stoker routes`, as an operator uses them."""

import json
from contextlib import suppress

import pytest

from stoker_agent.store import NodeBusyError, Resized, open_store
from stoker_core.cache_report import TierName
from support.fleet import eventually, simulated_fleet

pytestmark = pytest.mark.full

GIB = 2**30
PROMPT = "the river and the road " * 120


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """node-0 has worker-0 to worker-7, and node-1 has worker-8 and worker-9."""
    flags = ("--mixed", 10, "--kv-device", "4GiB", "--kv-host", "8GiB", "--kv-disk", "240GiB", "--autopilot", "off")
    with simulated_fleet(tmp_path_factory.mktemp("cache"), 10, *flags, slowdown=0.05) as fleet:
        yield fleet


def ask(fleet, prompt):
    reply = fleet.client.completions.with_raw_response.create(model="model", prompt=prompt, max_tokens=2)
    return reply.headers, reply.parse().usage.prompt_tokens_details.cached_tokens


def run(fleet, *arguments):
    result = fleet.run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def sizes(fleet, node_id, tier, figure="capacity_bytes"):
    """Of the workers that are ready; None while the agent is down."""
    with suppress(OSError):
        ready = [each for each in fleet.ask_agent(node_id, "/v1/status")["workers"] if each["state"] == "ready"]
        return [worker["report"]["kv"]["tiers"][tier][figure] for worker in ready]


def journal(fleet):
    events = [event for node_id in ("node-0", "node-1") for event in fleet.ask_agent(node_id, "/v1/status")["events"]]
    return [f"{event['subject']}: {event['text']}" for event in sorted(events, key=lambda event: event["at"])]


def order(fleet, node_id, key, size_bytes):
    """Past the preview, which would refuse what cannot fit."""
    change = {"verb": "resize", "tier": "device", "size_bytes": size_bytes, "target": node_id}
    fleet.ask_agent(node_id, "/v1/cache", {"change": change, "key": key})


def test_hits_are_shown_and_explained_and_a_flush_ends_them(fleet):
    def used(tier):
        return sum(sizes(fleet, "node-0", tier, "used_bytes") + sizes(fleet, "node-1", tier, "used_bytes"))

    ask(fleet, PROMPT)
    eventually(lambda: used("disk") == used("device") > 0, "the blocks to reach the disk")
    headers, cached = ask(fleet, PROMPT)
    (route,) = run(fleet, "routes", headers["x-request-id"])["routes"]
    assert cached and (route["cached_tokens"], route["chosen"]["worker"]) == (cached, headers["x-stoker-prefill"])
    assert f"Sent to {route['chosen']['worker']} because it held more" in fleet.run("routes", "--count", 1).stdout
    total = run(fleet, "cache")["total"]
    assert total["hit_rate"] == cached / total["prompt_tokens"] and total["misses"]["new"]

    before = used("host")
    run(fleet, "cache", "flush", "--dry-run")
    run(fleet, "cache", "trim", "--tier", "host", "--keep", "25%", "--yes")
    assert 0 < used("host") <= before / 4 and used("disk") == used("device") == before
    run(fleet, "cache", "flush", "--yes")
    assert ask(fleet, PROMPT)[1] == 0
    assert any(line.startswith("node-1: flush of the cache asked for by ") for line in journal(fleet))


def test_a_live_resize_outlasts_its_worker_and_its_agent_and_follows_the_shares(fleet):
    pids = [worker["pid"] for worker in fleet.workers().values()]
    run(fleet, "cache", "resize", "node-1", "--tier", "disk", "--size", "30GiB", "--yes")
    run(fleet, "cache", "resize", "worker-9", "--tier", "host", "--size", "0", "--yes")
    assert (sizes(fleet, "node-0", "disk"), sizes(fleet, "node-1", "disk")) == ([30 * GIB] * 8, [15 * GIB] * 2)
    fleet.fault("agent-crash", "node-1")
    eventually(lambda: fleet.log("node-1", "agent").count("adopted process") == 2, "the next agent")
    eventually(lambda: sizes(fleet, "node-1", "disk") == [15 * GIB] * 2, "the agent to be back")
    assert [worker["pid"] for worker in fleet.workers().values()] == pids
    fleet.fault("crash", "worker-9")
    eventually(lambda: fleet.workers()["worker-9"]["restarts"] == 1, "the next process")
    eventually(lambda: len(sizes(fleet, "node-1", "host")) == 2, "it to be ready")
    assert sizes(fleet, "node-1", "host")[1] == 0

    run(fleet, "scale", 11, "--yes")
    eventually(lambda: sizes(fleet, "node-1", "disk") == [10 * GIB] * 3, "three shares")


def test_device_tiers_are_resized_one_at_a_time_across_nodes(fleet):
    run(fleet, "cache", "resize", "--tier", "device", "--size", "5GiB", "--yes")
    assert set(sizes(fleet, "node-0", "device") + sizes(fleet, "node-1", "device")) == {5 * GIB}
    steps = [line for line in journal(fleet) if "restarting as asked" in line or "tier is now" in line][-10:]
    workers = [line.partition(":")[0] for line in steps]
    assert workers[::2] == workers[1::2] and {"worker-7", "worker-8"} <= set(workers)
    assert all("restarting" in line for line in steps[::2])


def test_a_size_that_does_not_fit_gets_one_try(fleet):
    before = sizes(fleet, "node-1", "device")
    refused = fleet.run("cache", "resize", "node-1", "--tier", "device", "--size", "1TiB", "--yes")
    assert refused.returncode == 1 and "does not fit" in refused.stderr
    order(fleet, "node-1", "too large", 2**40)
    eventually(lambda: any("worker-8 failed first" in line for line in journal(fleet)), "the rest to be called off")
    eventually(lambda: sizes(fleet, "node-1", "device") == before, "the old sizes")
    failures = [line for line in journal(fleet) if "a KV pool of" in line]
    assert [line.split()[:2] for line in failures] == [["worker-8:", "down,"], ["worker-8:", "the"]]


def test_a_node_that_cannot_be_reached_is_named_and_the_rest_are_changed(fleet):
    fleet.fault("lost-node", "node-1")
    result = fleet.run("cache", "resize", "--tier", "host", "--size", "10GiB", "--yes")
    assert result.returncode == 1 and "cannot reach node-1" in result.stderr
    assert sizes(fleet, "node-0", "host") == [10 * GIB] * 8
    fleet.fault("clear")


def test_a_size_that_no_longer_fits_gives_way_to_the_fleet_files(fleet):
    def store_too_large_a_size():
        with suppress(NodeBusyError), open_store(fleet.file.parent / "nodes" / "node-1") as store:
            store.set_size("worker-9", TierName.DEVICE, Resized(4 * GIB, 2**40))
            return True

    fleet.fault("lost-node", "node-1")
    eventually(store_too_large_a_size, "the agent to go")
    fleet.fault("clear")
    eventually(lambda: "worker-9: the device tier goes back" in fleet.log("node-1", "agent"), "the size to be dropped")
    eventually(lambda: fleet.workers()["worker-9"]["state"] == "ready", "worker-9 to serve")
    assert 3.9 * GIB < fleet.workers()["worker-9"]["kv"]["tiers"]["device"]["capacity_bytes"] <= 4 * GIB
