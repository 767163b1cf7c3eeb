"""Real workers and two gateways behind assets/haproxy.cfg, while the fleet is changed and upgraded."""

import re
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest

from support.fleet import DEADLINE_S, eventually
from support.rack import Rack

pytestmark = pytest.mark.full

ASSETS = Path(__file__).parents[2] / "assets"
SETTLE = ("--settle", 1)


@contextmanager
def load_balancer(rack):
    url, text = rack.new_url(), (ASSETS / "haproxy.cfg").read_text()
    text = text.replace(":8080", url.removeprefix("http://")).replace("inter 1s", "inter 100ms")
    for name, node in zip(("gpu-1", "gpu-2"), rack.nodes.values(), strict=True):
        text = text.replace(f"{name}.example:8000", node["gateway"]["url"].removeprefix("http://"))
    (config := rack.folder / "haproxy.cfg").write_text(text.replace("maxconn 20000", "maxconn 100"))
    subprocess.run(["/usr/sbin/haproxy", "-c", "-f", config], check=True)
    with subprocess.Popen(["/usr/sbin/haproxy", "-db", "-f", config]) as process:
        try:
            eventually(lambda: any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()))
            yield url
        finally:
            process.terminate()


@contextmanager
def traffic(url):
    """One stream after another, with no retries. Yields each one's count of tokens and its decode worker."""
    stop, answers = threading.Event(), []

    def ask():
        with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=DEADLINE_S) as client:
            while not stop.wait(0.1):
                response = client.completions.with_raw_response.create(
                    model="model",
                    prompt="Once",
                    max_tokens=24,
                    stream=True,
                    stream_options={"include_usage": True},
                    extra_body={"ignore_eos": True},
                )
                answers.append(([*response.parse()][-1].usage.completion_tokens, response.headers["x-stoker-decode"]))

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield answers
        finally:
            stop.set()
            asking.result()


def pids(rack):
    statuses = [rack.status(node) for node in rack.nodes]
    gateways = {status.id: status.gateway.pid for status in statuses if status.gateway}
    return gateways | {worker.id: worker.pid for status in statuses for worker in status.workers}


def replaced(rack, *command):
    before = pids(rack)
    rack.change(*command, *SETTLE)
    after = pids(rack)
    assert not any(psutil.pid_exists(before[name]) for name in after if before[name] != after[name])  # no zombie
    return {name for name in after if before[name] != after[name]}


def worker(name):
    return [{"id": name, "device": "cpu", "threads": 1, "kv_device": "8MiB"}]


def test_no_request_is_dropped(tmp_path, tiny_model):
    with Rack(tmp_path, ["a", "b"], tiny_model) as rack:
        for node in rack.nodes.values():
            node["gateway"] = {"url": rack.new_url()}
        rack.nodes["a"]["workers"] = worker("wa")
        rack.start("a", "b")
        eventually(lambda: rack.is_healthy("a") and rack.is_healthy("b"), "both gateways")
        with load_balancer(rack) as url, traffic(url) as answers:
            rack.add("c")
            rack.nodes["c"]["workers"] = worker("wc")
            rack.start("c")
            eventually(lambda: rack.status("c").workers[0].state == "ready", "the new node's worker")
            assert replaced(rack, "apply") == set()
            eventually(lambda: all("wc" in rack.status(node).gateway.report.workers for node in "ab"), "routes to it")

            rack.nodes["a"]["workers"][0]["kv_device"] = "9MiB"
            assert replaced(rack, "apply") == {"wa"}
            assert "wc" in {name for _, name in answers} and rack.status("a").workers[0].state == "ready"

            del rack.nodes["c"]
            assert replaced(rack, "apply") == set()
            assert rack.agents["c"].wait(DEADLINE_S) == 0

            assert replaced(rack, "upgrade", "--keep-workers") == {"a", "b"}

            rack.change("gateway", "drain", "a", *SETTLE)
            assert not rack.is_healthy("a") and rack.is_healthy("b")
            rack.change("gateway", "resume", "a")
            eventually(lambda: rack.is_healthy("a"), "the gateway to resume")
        assert {tokens for tokens, _ in answers} == {24}

        with urllib.request.urlopen(f"{rack.nodes['a']['gateway']['url']}/metrics") as response:
            exported = set(re.findall(r"^stoker_\w+", response.read().decode(), re.MULTILINE))
        assert set(re.findall(r"stoker_\w+", (ASSETS / "alerts.yml").read_text())) <= exported
