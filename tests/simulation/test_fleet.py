"""`stoker up --simulate` and `stoker fault`, as an operator and a client see them."""

import asyncio
import json
import os
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event

import pytest
from typer.testing import CliRunner

from stoker_console.cli import build_app
from stoker_console.load.closed_loop import clients_for
from stoker_console.load.profiles import Profile
from stoker_fleet.client.fleet_client import read_fleet
from stoker_fleet.fleet_file.files import load_fleet
from stoker_fleet.view import Targets
from support.fleet import DEADLINE_S, eventually, simulated_fleet

# Long enough for several KV blocks, and for two chunks of a transfer.
PROMPTS = [f"Note {number}. " + "the river and the road " * (4 + 120 * (number == 0)) for number in range(12)]
TOKENS = 200
KV_BYTES_PER_TOKEN = 320 * 1024


def ask(fleet, prompt, on_text=lambda headers: None, **settings):
    settings = {"temperature": 0, "max_tokens": TOKENS} | settings
    response = fleet.client.chat.completions.with_raw_response.create(
        model="model", messages=[{"role": "user", "content": prompt}], stream=True, **settings
    )
    pieces = []
    for chunk in response.parse():
        pieces += [choice.delta.content for choice in chunk.choices if choice.delta.content]
        if len(pieces) > 1:  # the decode worker has taken over
            on_text(response.headers)
    return "".join(pieces)


def ask_all(fleet, prompts=PROMPTS):
    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(lambda prompt: ask(fleet, prompt), prompts))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The answers of one worker, with no hand-off."""
    with simulated_fleet(tmp_path_factory.mktemp("one"), 1, slowdown=0.05) as fleet:
        return ask_all(fleet)


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    flags = ("--gpus", "h100,A100", "--autopilot", "off", "--ttft-ms", 900)
    with simulated_fleet(tmp_path_factory.mktemp("sixteen"), 16, *flags) as fleet:
        yield fleet


@pytest.fixture
def fleet(sixteen):
    yield sixteen
    sixteen.fault("clear")
    eventually(lambda: [worker["state"] for worker in workers(sixteen).values()] == ["ready"] * 16, "recovery")
    sixteen.wait_until_routed(16)


def node(fleet, node_id):
    """None while its agent does not answer."""
    with suppress(OSError):
        return fleet.ask_agent(node_id, "/v1/status")


def workers(fleet):
    nodes = filter(None, (node(fleet, node_id) for node_id in ("node-0", "node-1")))
    return {worker["id"]: worker for status in nodes for worker in status["workers"]}


def journal(fleet, subject):
    events = [event for node_id in ("node-0", "node-1") for event in (node(fleet, node_id) or {}).get("events", [])]
    return "\n".join(event["text"] for event in events if event["subject"] == subject)


def total(fleet, figure):
    return sum(figure(worker["report"]) for worker in workers(fleet).values())


@contextmanager
def streams(fleet, undisturbed):
    """Gives the decode worker of a stream that has begun. All of them must end with the undisturbed text."""
    begun, decoders = Event(), []

    def on_text(headers):
        decoders.append(headers["x-stoker-decode"])
        begun.set()

    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        answers = [threads.submit(ask, fleet, prompt, on_text) for prompt in PROMPTS]
        assert begun.wait(DEADLINE_S)
        yield decoders[0]
        assert [answer.result() for answer in answers] == undisturbed


@pytest.mark.full
def test_sixteen_workers_hand_off_and_give_one_workers_text(fleet, undisturbed):
    status = fleet.status()
    assert [worker["role"] for worker in status["workers"]] == ["prefill"] * 4 + ["decode"] * 12
    assert len(status["nodes"]) == 2
    assert len({each["pid"] for each in status["nodes"]}) == 1
    assert "SIMULATED" in fleet.run("console", "--once").stdout
    for node_id, gpu in (("node-0", "H100"), ("node-1", "A100")):
        assert [gpu in each["name"] for each in node(fleet, node_id)["host"]["gpus"]] == [True] * 8

    assert ask_all(fleet) == undisturbed
    assert len(set(undisturbed)) == len(PROMPTS)
    assert not any(
        worker["report"]["prefilled_tokens"] for worker in workers(fleet).values() if worker["role"] == "decode"
    )
    assert total(fleet, lambda report: report["kv"]["received_bytes"]) > 600 * KV_BYTES_PER_TOKEN
    assert "which is simulated" in fleet.log("node-1", "worker-15")
    fleet.wait_until_nothing_is_held()


def test_a_seed_chooses_the_text_and_an_answer_ends_by_itself(fleet):
    first, again, other = (ask(fleet, "Hi", temperature=1, seed=seed, max_tokens=20) for seed in (1, 1, 2))
    assert first == again != other
    answer = fleet.client.completions.create(model="model", prompt="Hi", temperature=0, max_tokens=2000, logprobs=2)
    (choice,) = answer.choices
    assert choice.finish_reason == "stop"
    assert choice.text.endswith(".")
    assert choice.logprobs.token_logprobs[0] < 0


def test_crash(fleet, undisturbed):
    with streams(fleet, undisturbed) as victim:
        pid = workers(fleet)[victim]["pid"]
        fleet.fault("crash", victim)
    eventually(lambda: workers(fleet)[victim]["pid"] not in (None, pid))
    assert "simulated crash injected by a test" in journal(fleet, victim)
    assert "killed by signal 9" in journal(fleet, victim)


def test_crash_loop(fleet, undisturbed):
    with streams(fleet, undisturbed) as victim:
        fleet.fault("crash-loop", victim)
        eventually(lambda: journal(fleet, victim).count("launch failure") >= 2)


def test_gpu_error(fleet, undisturbed):
    with streams(fleet, undisturbed) as victim:
        before = workers(fleet)[victim]
        fleet.fault("gpu-error", victim)
        eventually(lambda: workers(fleet)[victim]["halted"])
    broken = [f"cuda:{gpu['index']}" for gpu in node(fleet, before["node"])["host"]["gpus"] if gpu["error"]]
    assert broken == [before["report"]["device"]]
    fleet.fault("clear")
    assert fleet.run("uncordon", victim, "--yes").returncode == 0


def test_failing_transfers(fleet, undisturbed):
    fleet.fault("failing-transfers", "node-0")  # which has every prefill worker
    assert ask_all(fleet, [f"Fresh. {PROMPTS[1]}", PROMPTS[0]])[1] == undisturbed[0]
    assert total(fleet, lambda report: report["kv"]["failed_transfers"]) > 0


def test_slow_steps_and_slow_transfers_show_in_the_workers_own_figures(fleet, undisturbed):
    """Only floors, which a sleep cannot beat, from a step of 17 ms and a link of 40 GB/s at a slowdown of 0.3."""
    for node_id in ("node-0", "node-1"):
        fleet.fault("slow", node_id)
    fleet.fault("slow-transfers", "node-0")

    def figures():
        fetch_s = total(fleet, lambda report: report["step_totals"][-1])
        return total(fleet, lambda report: report["busy_s"]), fetch_s

    before = figures()
    ask(fleet, f"Slowly. {PROMPTS[0]}", max_tokens=30)
    busy_s, fetch_s = (now - then for now, then in zip(figures(), before, strict=True))
    assert busy_s > 4 * 0.3 * (29 * 0.016 + 600 * 0.00035)
    assert fetch_s > 100 * 0.3 * 600 * KV_BYTES_PER_TOKEN / 40e9
    assert undisturbed[1].startswith(ask(fleet, PROMPTS[1], max_tokens=10))


def test_lost_node(fleet, undisturbed):
    with streams(fleet, undisturbed):
        fleet.fault("lost-node", "node-1")
        fleet.wait_until_routed(8)
    assert node(fleet, "node-1") is None
    refused = fleet.run("fault", "lost-node", "node-0", "--yes")
    assert (refused.returncode, "last node" in refused.stderr) == (1, True)
    assert fleet.run("fault", "clear", "node-1", "--yes").returncode == 0
    eventually(lambda: "cleared" in journal(fleet, "node-1"))
    assert "simulated lost-node injected" in journal(fleet, "node-1")


@pytest.mark.full
def test_stall(fleet, undisturbed):
    with streams(fleet, undisturbed) as victim:
        fleet.fault("stall", victim)
    # On a slow host its stream may have ended before the fault came, and an idle worker does not stall.
    eventually(lambda: "stalled: " in journal(fleet, victim) or ask_all(fleet) != undisturbed)
    assert workers(fleet)[victim]["state"] == "stalled"
    assert "in execute" in Path(eventually(lambda: workers(fleet)[victim]["stacks_file"])).read_text()


@pytest.mark.full
def test_the_leads_agent_crashes_and_the_next_adopts_its_workers(fleet, undisturbed):
    pids = [worker["pid"] for worker in workers(fleet).values()]
    with streams(fleet, undisturbed):
        assert fleet.run("fault", "agent-crash", "node-0", "--yes").returncode == 0
    eventually(lambda: "adopted" in journal(fleet, "gateway"))
    assert [worker["pid"] for worker in workers(fleet).values()] == pids


def test_a_fault_that_is_wrong_or_not_confirmed_changes_nothing(fleet):
    pids = [worker["pid"] for worker in workers(fleet).values()]
    unknown, unconfirmed = fleet.run("fault", "crash", "worker-99", "--yes"), fleet.run("fault", "crash", "worker-1")
    assert (unknown.returncode, unconfirmed.returncode) == (1, 1)
    assert "no worker or node 'worker-99'" in unknown.stderr
    assert json.loads(fleet.run("fault", "crash", "node-0", "--dry-run", "--json").stdout)["dry_run"]
    for kind, target, status in (("melt", "node-0", 400), ("crash", None, 409), ("lost-node", "worker-9", 409)):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            fleet.fault(kind, target)
        assert refusal.value.code == status
    assert [worker["pid"] for worker in workers(fleet).values()] == pids


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--simulate", 8, "--prefill", 2], "they add up to 2, and --simulate is 8"),
        (["--simulate", 8, "--gpus", "v100"], "h100 and a100"),
        (["--simulate", 8, "--slowdown", "nan"], "from 0.05 to 100"),
        (["--slowdown", 1], "needs --simulate"),
        (["--ttft-ms", 0], "above 0"),
    ],
)
def test_flags_that_make_no_sense_are_bad_usage(tmp_path, flags, words):
    result = CliRunner().invoke(build_app(), ["up", "--state-dir", str(tmp_path), *map(str, flags)])
    assert (result.exit_code, words in result.output) == (2, True)


def test_a_real_fleet_takes_no_fault():
    example = Path(__file__).parents[2] / "assets" / "fleet.example.toml"
    result = CliRunner().invoke(build_app(), ["fault", "crash", "gpu-1", "--yes", "--fleet", str(example)])
    assert "rack-1 is a real fleet" in str(result.exception)


def test_the_fleet_file_has_what_the_flags_asked_for(fleet):
    config = load_fleet(fleet.file)
    assert (config.targets, config.autopilot.mode) == (Targets(900, 10.5), "off")


def test_built_in_traffic_follows_the_fleets_size(fleet):
    view = asyncio.run(read_fleet(load_fleet(fleet.file)))
    assert clients_for(view, Profile.SHIFT) == {Profile.SUMMARIZE: 24, Profile.WRITE: 192}
    assert clients_for(replace(view, nodes=view.nodes[:1]), Profile.WRITE) == {Profile.WRITE: 96}


def test_a_version_can_be_pulled_and_removed_by_hand(fleet):
    def stored():
        return {
            each["version"]["source"]: each for each in fleet.ask_agent("node-1", "/v1/models/list", {})["versions"]
        }

    def remove(source):
        request = {"version_id": stored()[source]["version"]["id"], "actor": "a test", "fleet_nodes": []}
        fleet.ask_agent("node-1", "/v1/models/remove", request)

    fleet.ask_agent("node-1", "/v1/models/pull", {"source": "v2", "actor": "a test"})
    eventually(lambda: stored().keys() == {"v1", "v2"})
    remove("v2")
    with pytest.raises(urllib.error.HTTPError, match="409"):
        remove("v1")
    assert stored().keys() == {"v1"}


@pytest.mark.full
def test_sixty_four_workers_serve_through_a_lost_node_and_a_restart_of_the_simulation(tmp_path, undisturbed):
    with simulated_fleet(tmp_path, 64, "--autopilot", "off", slowdown=1) as fleet:
        with streams(fleet, undisturbed) as victim:
            fleet.fault("lost-node", f"node-{int(victim.removeprefix('worker-')) // 8}")
            fleet.wait_until_routed(56)
        before = fleet.status()
        os.kill(before["nodes"][0]["pid"], signal.SIGKILL)
        fleet.wait_until_routed(64)
        assert ask_all(fleet, PROMPTS * 8) == undisturbed * 8
        after = fleet.status()
        assert after["gateways"][0]["pid"] == before["gateways"][0]["pid"]
        assert sum(worker["generated_tokens"] > 0 for worker in after["workers"]) > 32
        fleet.wait_until_nothing_is_held()
        assert fleet.run("down", "--yes").returncode == 0
        assert fleet.process.wait(DEADLINE_S) == 0
        assert fleet.family.members() == []


@pytest.mark.full
def test_each_bad_version_is_turned_back_and_a_good_one_changes_the_text(tmp_path, undisturbed):
    flags = ("--kv-device", "4GiB", "--traffic", "agent", "--autopilot", "off")
    with simulated_fleet(tmp_path, 6, *flags, slowdown=0.5) as fleet:
        for defect, cause in (("corrupt", "checksum"), ("nan", "NaN"), ("crash", "crashed")):
            result = fleet.run("reload", f"v2-{defect}", "--canary", "30%", "--canary-for", 20, "--yes")
            assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
        assert ask(fleet, PROMPTS[1]) == undisturbed[1]
        assert fleet.run("reload", "v2", "--yes").returncode == 0
        assert ask(fleet, PROMPTS[1]) != undisturbed[1]
        assert fleet.run("scale", 8, "--yes").returncode == 0
        assert fleet.run("scale", 9, "--yes").returncode == 1
