"""Runs the real `stoker` command, and only ever signals the processes that it started."""

import asyncio
import json
import os
import select
import signal
import subprocess
import sys
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import msgspec
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from stoker_agent.simulation.faults import FAULTS_PATH
from stoker_console.cli.read import status_json
from stoker_core.auth import bearer
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.fleet_file.files import load_fleet, read_token

STOKER = [sys.executable, "-m", "stoker_console"]
DEADLINE_S = 90
_OWNER_VARIABLE = "STOKER_TEST_OWNER"


def stoker(*arguments, env=None):
    return subprocess.run(
        [*STOKER, *map(str, arguments)],
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=DEADLINE_S,
    )


def eventually(probe, what="the condition"):
    deadline_s = time.monotonic() + DEADLINE_S
    while not (result := probe()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.1)
    return result


def on_its_own_loop(coroutine):
    with ThreadPoolExecutor(1) as thread:  # the caller may be an async test
        return thread.submit(asyncio.run, coroutine).result()


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Family:
    """Every process that descends from what a test starts with `env`, however it was orphaned."""

    def __init__(self, env=None):
        self.env = {_OWNER_VARIABLE: uuid.uuid4().hex, **(env or {})}

    def start(self, *arguments, **options):
        command = [*STOKER, *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | self.env, stdin=subprocess.DEVNULL, text=True, **options)

    def members(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_OWNER_VARIABLE) == self.env[_OWNER_VARIABLE]:
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.members():
            with suppress(psutil.Error):
                process.kill()


class Fleet:
    def __init__(self, file, family, url, process=None, api_key="unused"):
        self.file, self.family, self.url, self.process = file, family, url, process
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key, max_retries=0, timeout=DEADLINE_S)

    def run(self, *arguments):
        return stoker(*arguments, "--fleet", self.file)

    def ask_agent(self, node_id, path, body=None):
        """For where the second that a command takes to start is too long."""
        config = load_fleet(self.file)
        url = next(node.url for node in config.nodes if node.id == node_id)
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url + path, data, bearer(read_token(config)))
        with urllib.request.urlopen(request, timeout=DEADLINE_S) as response:
            return json.load(response)

    def fault(self, kind, target=None):
        """`stoker fault`, at once, through the first node's agent."""
        self.ask_agent("node-0", FAULTS_PATH, {"kind": kind, "target": target, "actor": "a test"})

    def status(self):
        """What `stoker status --json` prints. Polling the command itself would take a core from the fleet."""
        view = on_its_own_loop(read_fleet(load_fleet(self.file)))
        return json.loads(msgspec.json.encode(status_json(view)))

    def workers(self):
        return {worker["id"]: worker for worker in self.status()["workers"]}

    def log(self, node, name):
        return (self.file.parent / "nodes" / node / f"{name}.log").read_text()

    def metric(self, name, **labels):
        request = urllib.request.Request(f"{self.url}/metrics", headers=bearer(self.client.api_key))
        with urllib.request.urlopen(request) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_routed(self, count):
        def routed():
            with suppress(OSError), urllib.request.urlopen(f"{self.url}/health") as response:
                return json.load(response)["workers"] == count

        eventually(routed, f"{count} workers at the gateway")

    def wait_until_nothing_is_held(self):
        def idle():
            workers = self.workers().values()
            held = sum(worker["kv"]["held_blocks"] + worker["running"] + worker["queued"] for worker in workers)
            return not held and not self.metric("stoker_tokens_in_flight") and not self.metric("stoker_requests_active")

        eventually(idle, "every block and load count to be released")
        assert not any(worker["kv"]["expired_leases"] for worker in self.workers().values())


@contextmanager
def fleet_up(state_dir, model, *flags, env=None):
    """`stoker up --headless`, serving `model` as "model". It must stop cleanly and leave nothing behind."""
    with Family(env) as family:
        command = ["up", "--headless", "--model", model, "--name", "model", "--port", 0, "--state-dir", state_dir]
        process = family.start(*command, *flags, stdout=subprocess.PIPE)
        with process.stdout:
            assert select.select([process.stdout], [], [], 2 * DEADLINE_S)[0], "the fleet never became ready"
            word, _, url = process.stdout.readline().strip().partition(" ")
            assert word == "ready"
            fleet = Fleet(state_dir / "fleet.toml", family, url, process)
            with fleet.client:
                yield fleet
            if process.poll() is None:
                process.send_signal(signal.SIGTERM)
                assert process.wait(DEADLINE_S) == 0
                assert family.members() == []


def simulated_fleet(state_dir, workers, *flags, slowdown=0.3):
    """`fleet_up` over simulated workers, ten times as quick as by default. Its source is "v1"."""
    return fleet_up(state_dir, "v1", "--simulate", workers, "--slowdown", slowdown, *flags)
