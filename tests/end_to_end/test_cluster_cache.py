"""A real fleet whose only tier below the device is Mooncake Store."""

import os
import random
import signal
from contextlib import suppress

import pytest

from support.fleet import eventually, fleet_up, is_running

pytestmark = pytest.mark.full

PROMPT = [(7 * index) % 251 for index in range(200)]
CACHED_TOKENS = 192
FLAGS = ("--mixed", 1, "--kv-host", 0, "--kv-cluster", "16MiB", "--kv-cluster-ssd", "64MiB")


def ask(fleet, prompt=PROMPT):
    answer = fleet.client.completions.create(model="model", prompt=prompt, max_tokens=6, temperature=0)
    return answer.choices[0].text, answer.usage.prompt_tokens_details.cached_tokens


def node(fleet):
    return fleet.ask_agent("node-0", "/v1/status")


def tier(fleet):
    report = node(fleet)["workers"][0]["report"]
    return report["kv"]["tiers"]["cluster"] if report and not report["loading"] else {}


def parts(fleet):
    return {part["id"]: part for part in node(fleet)["cluster_cache"]}


def wait_for_the_store(fleet):
    def joined():
        ready = all(part["state"] == "ready" for part in parts(fleet).values())
        report = tier(fleet)
        return ready and report.get("capacity_bytes") == 80 * 2**20 and not report["warning"]

    eventually(joined, "the worker to join the store")
    fleet.wait_until_routed(1)


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_running, pids)))


def restart_worker(fleet, *others):
    pid = node(fleet)["workers"][0]["pid"]
    kill(pid, *others)
    eventually(lambda: node(fleet)["workers"][0]["pid"] not in (pid, None))
    wait_for_the_store(fleet)


def test_a_prefix_outlives_its_worker_in_memory_and_on_ssd_and_a_dead_master_fails_no_request(tmp_path, tiny_model):
    with fleet_up(tmp_path, tiny_model, *FLAGS) as fleet:
        wait_for_the_store(fleet)
        text, cached_tokens = ask(fleet)
        assert cached_tokens == 0
        ssd = tmp_path / "nodes" / "node-0" / "cluster-cache"
        block_bytes = node(fleet)["workers"][0]["report"]["kv"]["token_bytes"] * 16
        eventually(lambda: sum(file.stat().st_size > block_bytes for file in ssd.rglob("*.bucket")) >= 12)

        restart_worker(fleet)
        assert ask(fleet) == (text, CACHED_TOKENS)
        eventually(lambda: tier(fleet)["hit_tokens"] == CACHED_TOKENS)

        restart_worker(fleet, parts(fleet)["cache-storage"]["pid"])  # only the SSD has it now
        assert ask(fleet) == (text, CACHED_TOKENS)

        def warned_while_the_master_is_kept_dead():
            with suppress(ProcessLookupError):
                if pid := parts(fleet)["cache-master"]["pid"]:
                    kill(pid)
            assert ask(fleet, [random.randrange(250) for _ in range(40)])[1] == 0
            return "the cluster cache is not in use" in fleet.run("status").stdout

        eventually(warned_while_the_master_is_kept_dead)
        wait_for_the_store(fleet)

        before, agent = parts(fleet), node(fleet)["pid"]
        kill(agent)

        def adopted():
            with suppress(OSError):
                return node(fleet)["pid"] != agent and parts(fleet) == before

        eventually(adopted, "the next agent to adopt the store's processes")
