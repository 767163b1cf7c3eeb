"""One real fleet on a tiny model, with KV pools small enough to recycle constantly."""

import json
import os
import random
import signal
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from support.fleet import DEADLINE_S, eventually, fleet_up, is_running, stoker
from support.oracle import oracle_for

POOL_TOKENS = 3072


@pytest.fixture(scope="module")
def running_fleet(tiny_model, tmp_path_factory):
    flags = ("--kv-device", "1.5MiB", "--kv-host", 0, "--max-wait", 120)  # so that what is evicted is handed off again
    with fleet_up(tmp_path_factory.mktemp("fleet"), tiny_model, *flags) as fleet:
        yield fleet


@pytest.fixture
def fleet(running_fleet):
    running_fleet.wait_until_routed(2)
    yield running_fleet
    running_fleet.wait_until_nothing_is_held()


def prompt_of(length, seed):
    return random.Random(seed).choices(range(256), k=length)


def complete(fleet, prompt, max_tokens=12, **options):
    options = {"temperature": 0, "extra_body": {"ignore_eos": True}} | options
    return fleet.client.completions.create(model="model", prompt=prompt, max_tokens=max_tokens, **options)


def reference_text(model, prompt, max_tokens=12):
    oracle = oracle_for(model)
    return oracle.text(oracle.greedy(tuple(prompt), max_tokens, stop_at_end=False))


def http(url, body=None, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


def placement(fleet, seed):
    raw = fleet.client.completions.with_raw_response.create(
        model="model", prompt=prompt_of(20, seed), max_tokens=4, extra_body={"ignore_eos": True}
    )
    return raw.headers["x-stoker-prefill"], raw.headers["x-stoker-decode"]


def test_status_has_the_documented_shape(fleet):
    status = json.loads(fleet.run("status", "--json").stdout)
    assert [(node["id"], node["state"]) for node in status["nodes"]] == [("node-0", "ready"), ("node-1", "ready")]
    assert [gateway["url"] for gateway in status["gateways"]] == [fleet.url]
    pids = [each["pid"] for kind in ("nodes", "gateways", "workers") for each in status[kind]]
    assert sorted([*pids, fleet.process.pid]) == sorted(process.pid for process in fleet.family.members())
    for worker, role in zip(status["workers"], ("prefill", "decode"), strict=True):
        assert {"role": role, "state": "ready", "model": "model", "transport": "tcp"}.items() <= worker.items()
        assert {"id", "node", "running", "queued", "prefilled_tokens", "generated_tokens"} <= worker.keys()
        assert worker["kv"]["tiers"].keys() == {"device", "host", "disk", "cluster"}
        assert worker["kv"]["tiers"]["device"]["capacity_bytes"] == 1.5 * 2**20
        assert worker["speculation"] == {"drafted_tokens": 0, "accepted_tokens": 0}


def test_the_fleet_is_found_by_flag_or_variable_and_shown_as_text(fleet):
    for result in (stoker("--fleet", fleet.file, "status"), stoker("status", env={"STOKER_FLEET": str(fleet.file)})):
        assert result.returncode == 0
        assert ["worker-1", "node-1", "decode", "ready"] in [line.split()[:4] for line in result.stdout.splitlines()]
    complete(fleet, prompt_of(40, 0))
    screen = fleet.run("console", "--once").stdout
    assert all(text in screen for text in ("TTFT", "worker-0", "worker-1", fleet.url.removeprefix("http://")))


def test_every_listener_is_on_loopback_and_all_but_the_gateway_need_the_token(fleet):
    sockets = [each for process in fleet.family.members() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert (fleet.file.parent / "local.token").stat().st_mode & 0o077 == 0
    agent = fleet.status()["nodes"][0]["url"]
    token = (fleet.file.parent / "local.token").read_text().strip()
    worker = json.loads(http(f"{agent}/v1/status", Authorization=f"Bearer {token}")[1])["workers"][0]["url"]
    calls = [(f"{agent}/v1/{path}", None) for path in ("status", "stream")]
    calls += [(f"{agent}/v1/{path}", b'{"role": "mixed"}') for path in ("stop", "actions", "workers/worker-0/role")]
    calls += [(f"{worker}/v1/{path}", None) for path in ("report", "duty", "text-files", "requests")]
    for url, body in [*calls, (f"{fleet.url}/stoker/v1/report", None)]:
        assert http(url, body)[0] == http(url, body, Authorization="Bearer wrong")[0] == 401, url


@pytest.mark.parametrize(
    ("body", "status", "param"),
    [
        (b"{model: 1}", 400, None),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"model": "another"}, 404, "model"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [999_999]}, 400, "prompt"),
        ({"prompt": "x" * 5000}, 400, "prompt"),
        ({"prompt": "x" * 5_000_000}, 400, "prompt"),
        ({"prompt": "x" * POOL_TOKENS}, 400, "prompt"),
        ({"prompt": [[]] * 600_000}, 413, None),
        ({"max_tokens": POOL_TOKENS}, 400, "max_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_4xx_that_names_the_field_and_harms_no_stream(fleet, tiny_model, body, status, param):
    prompt = prompt_of(30, 1)
    stream = complete(fleet, prompt, 60, stream=True)
    if isinstance(body, dict):
        body = json.dumps({"model": "model", "prompt": "hello"} | body).encode()
    answer = http(f"{fleet.url}/v1/completions", body)
    assert (answer[0], json.loads(answer[1])["error"]["param"]) == (status, param)
    assert "".join(chunk.choices[0].text for chunk in stream) == reference_text(tiny_model, prompt, 60)


def test_a_request_may_fill_the_whole_pool(fleet):
    assert complete(fleet, prompt_of(POOL_TOKENS - 5, 2), 5).usage.total_tokens == POOL_TOKENS


def test_answers_do_not_decay_as_blocks_recycle(fleet, tiny_model):
    prompts = [prompt_of(100, seed % 3) + prompt_of(20 + 17 * seed, seed) for seed in range(30)]
    order = random.Random(0).choices(range(len(prompts)), k=300)
    before = fleet.workers()["worker-1"]
    with ThreadPoolExecutor(12) as pool:
        texts = list(pool.map(lambda index: complete(fleet, prompts[index]).choices[0].text, order))
    assert texts == [reference_text(tiny_model, prompts[index]) for index in order]
    after = fleet.workers()["worker-1"]
    assert after["kv"]["received_bytes"] - before["kv"]["received_bytes"] > 10 * 1.5 * 2**20
    assert after["prefilled_tokens"] == before["prefilled_tokens"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_disconnect_stops_the_work_and_is_logged(fleet, stream, phase):
    def disconnects():
        return fleet.log("node-0", "gateway").count("the client disconnected")

    workers, logged = fleet.workers(), disconnects()
    worker = workers["worker-0" if phase == "prefill" else "worker-1"]
    body = json.dumps({"model": "model", "prompt": "hi", "max_tokens": 3000, "ignore_eos": True, "stream": stream})
    os.kill(worker["pid"], signal.SIGSTOP)  # holds the request in that phase
    try:
        with socket.create_connection(("127.0.0.1", urlsplit(fleet.url).port)) as connection:
            connection.sendall(
                f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            prefilling = int(phase == "prefill")
            eventually(
                lambda: (
                    fleet.metric("stoker_requests_active")
                    and bool(fleet.metric("stoker_tokens_in_flight", phase="prefill")) == prefilling
                )
            )
        eventually(lambda: disconnects() == logged + 1)
    finally:
        os.kill(worker["pid"], signal.SIGCONT)
    fleet.wait_until_nothing_is_held()
    assert fleet.workers()["worker-1"]["generated_tokens"] - workers["worker-1"]["generated_tokens"] < 100


def test_a_role_changes_with_the_process_and_cache_kept(fleet):
    before = fleet.workers()["worker-0"]
    assert "prefill pool will be empty" in fleet.run("role", "worker-0", "decode", "--dry-run").stdout
    unconfirmed = fleet.run("role", "worker-0", "decode")
    assert (unconfirmed.returncode, "--yes" in unconfirmed.stderr) == (1, True)
    assert "did you mean worker-0" in fleet.run("role", "worker0", "decode", "--yes").stderr
    assert fleet.run("role", "worker-0", "stoker", "--yes").returncode == 2
    assert placement(fleet, 3) == ("worker-0", "worker-1")
    cached_bytes = fleet.workers()["worker-0"]["kv"]["tiers"]["device"]["used_bytes"]

    assert fleet.run("role", "worker-0", "decode", "--yes").returncode == 0
    after = fleet.workers()["worker-0"]
    assert (after["role"], after["pid"]) == ("decode", before["pid"])
    assert after["kv"]["tiers"]["device"]["used_bytes"] == cached_bytes > 0
    assert len(set(placement(fleet, 4))) == 1, "the decode pool does both jobs"
    fleet.run("role", "worker-1", "prefill", "--yes")
    assert placement(fleet, 5) == ("worker-1", "worker-0")
    fleet.run("role", "worker-0", "prefill", "--yes")
    fleet.run("role", "worker-1", "decode", "--yes")


def test_a_stream_outlives_its_decode_worker_which_is_restarted(fleet):
    prompt, victim = prompt_of(50, 6), fleet.workers()["worker-1"]
    undisturbed = complete(fleet, prompt, 2000).choices[0].text
    pieces = []
    for chunk in complete(fleet, prompt, 2000, stream=True):
        pieces.append(chunk.choices[0].text)
        if len(pieces) == 5:
            os.kill(victim["pid"], signal.SIGKILL)
    assert "".join(pieces)[:200] == undisturbed[:200]
    assert chunk.choices[0].finish_reason == "length"
    assert "worker-1 was lost" in fleet.log("node-0", "gateway")
    fleet.wait_until_routed(2)
    reborn = fleet.workers()["worker-1"]
    assert (reborn["state"], reborn["role"], reborn["restarts"]) == ("ready", "decode", victim["restarts"] + 1)


def test_requests_flow_while_the_agents_are_dead_and_the_next_ones_adopt_everything(fleet, tiny_model):
    fleet.run("role", "worker-1", "mixed", "--yes")
    before, prompt = fleet.status(), prompt_of(30, 7)
    fleet.process.send_signal(signal.SIGSTOP)  # or it would bring them back at once
    try:
        for node in before["nodes"]:
            os.kill(node["pid"], signal.SIGKILL)
        eventually(lambda: not any(is_running(node["pid"]) for node in before["nodes"]))
        assert complete(fleet, prompt).choices[0].text == reference_text(tiny_model, prompt)
        down = fleet.run("status")
        assert (down.returncode, "no node agent answers" in down.stderr) == (1, True)
    finally:
        fleet.process.send_signal(signal.SIGCONT)
    # A worker that the gateway routes to is ready even while its agent is away. Only the agent knows its pid.
    eventually(lambda: all(worker["state"] == "ready" and worker["pid"] for worker in fleet.workers().values()))
    after = fleet.status()
    assert [(w["pid"], w["role"]) for w in after["workers"]] == [(w["pid"], w["role"]) for w in before["workers"]]
    assert after["gateways"][0]["pid"] == before["gateways"][0]["pid"]
    fleet.run("role", "worker-1", "decode", "--yes")


def test_a_killed_gateway_comes_back_and_its_requests_are_dropped_by_the_workers(fleet):
    stream = complete(fleet, prompt_of(30, 8), 3000, stream=True)
    next(stream)
    os.kill(fleet.status()["gateways"][0]["pid"], signal.SIGKILL)
    stream.close()
    deadline_s, answer = time.monotonic() + DEADLINE_S, None
    while not answer:  # with no pause: the first request that reaches the new gateway must not get a 503
        assert time.monotonic() < deadline_s
        with suppress(openai.APIConnectionError):
            answer = complete(fleet, prompt_of(30, 8))
    fleet.wait_until_routed(2)
    assert placement(fleet, 9) == ("worker-0", "worker-1")


def test_idle_workers_take_no_steps(fleet):
    steps = [worker["steps"] for worker in fleet.workers().values()]
    time.sleep(0.5)
    assert [worker["steps"] for worker in fleet.workers().values()] == steps


@pytest.mark.full
def test_overload_is_a_429_with_retry_after_and_the_fleet_recovers(tiny_model, tmp_path):
    with fleet_up(tmp_path, tiny_model, "--kv-device", "256KiB", "--max-wait", 0.2) as fleet:
        prompt, decode_pid = prompt_of(300, 0), fleet.workers()["worker-1"]["pid"]
        os.kill(decode_pid, signal.SIGSTOP)
        admitted = complete(fleet, prompt, stream=True)
        with pytest.raises(openai.RateLimitError) as refusal:
            complete(fleet, prompt_of(300, 1))
        os.kill(decode_pid, signal.SIGCONT)
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert "".join(chunk.choices[0].text for chunk in admitted) == reference_text(tiny_model, prompt)
        assert complete(fleet, prompt_of(300, 1)).usage.completion_tokens == 12
        assert fleet.metric("stoker_requests_total", outcome="rejected") == 1
        fleet.wait_until_nothing_is_held()
